//! Queues, clients that leave or lag, and the server's end.

use serde_json::json;

use crate::support::{Reply, Server, command, roomy, with};

fn short() -> serde_json::Value {
    json!({ "prompt": "b", "n_predict": 4, "ignore_eos": true })
}

#[test]
fn a_client_that_leaves_frees_its_place_in_a_slot_or_the_queue() {
    let model = roomy(None);
    let server = Server::start(&mut command(model.path(), "-np 1 --max-queue 1"));
    let in_prefill = json!({ "prompt": vec![9; 250_000] });
    for more in [json!({}), json!({ "stream": true }), in_prefill] {
        let running = server.occupy(more.clone());
        server.await_load(1, 0);
        let waiting = server.occupy(more);
        server.await_load(1, 1);
        server.post("/completion", &short()).refuses(503, "queue is full");
        server.send("GET /slots?fail_on_no_slot=1", &[], "").refuses(503, "no slot");
        drop(waiting);
        server.await_load(1, 0);

        let next = server.open("POST /completion", &[], &short().to_string());
        server.await_load(1, 1);
        drop(running);
        assert_eq!(Reply::read(next).json()["tokens_predicted"], 4);
    }
    assert_eq!(server.metric("kvern:requests_cancelled_total"), 6.0);
}

#[test]
fn a_client_that_does_not_read_holds_up_no_one() {
    let model = roomy(None);
    let server = Server::start(&mut command(model.path(), "-np 1"));
    // Some 15 MB, which is more than the sockets hold.
    let lagging = server.occupy(json!({ "stream": true, "n_probs": 100, "n_predict": 2000 }));
    lagging.peek(&mut [0]).unwrap();
    assert_eq!(server.ask("/completion", &short())["tokens_predicted"], 4);
    assert_eq!(Reply::read(lagging).events().last().unwrap()["tokens_predicted"], 2000);
}

#[test]
fn clients_that_overfill_the_pool_each_get_their_own_answer() {
    let server = Server::tiny("-np 4 -c 512 -ctk f16 -ctv f16");
    let bodies = (0..6).map(|client| {
        let prompt: Vec<u32> = (0..200).map(|i| 10 + (i * 7 + client * 31) % 300).collect();
        with(
            &short(),
            json!({ "prompt": prompt, "n_predict": 80, "logit_bias": [[70 + client, 1000]] }),
        )
    });
    let clients: Vec<_> = bodies
        .map(|body| (server.open("POST /completion", &[], &body.to_string()), body))
        .collect();
    for (stream, body) in clients {
        let text =
            server.ask("/detokenize", &json!({ "tokens": vec![&body["logit_bias"][0][0]; 80] }));
        assert_eq!(Reply::read(stream).json()["content"], text["content"]);
    }
}

#[cfg(unix)]
#[test]
fn a_signal_lets_requests_finish() {
    use std::net::TcpStream;
    use std::process::Command;

    let model = roomy(None);
    for signal in ["TERM", "INT"] {
        let mut server = Server::start(&mut command(model.path(), "-np 1"));
        let _idle = TcpStream::connect(&server.address).unwrap();
        let running = server.occupy(json!({}));
        server.await_load(1, 0);
        let waiting = server.occupy(json!({ "n_predict": 50, "stream": true }));
        server.await_load(1, 1);

        let kill = format!("kill -{signal} {}", server.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        while TcpStream::connect(&server.address).is_ok() {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        drop(running);
        assert_eq!(Reply::read(waiting).events().last().unwrap()["tokens_predicted"], 50);
        assert!(server.process.wait().unwrap().success());
    }
}
