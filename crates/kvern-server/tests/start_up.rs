//! What clients and the caller see while the engine loads.
//!
//! A signal reaches every server in the process, so the cases run in turn, as one test.

#![cfg(unix)]

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;
use std::thread;

use kvern::{Device, DeviceChoice, Engine, Error, ModelFiles};
use kvern_server::{Server, ServerOptions};

fn files() -> ModelFiles {
    ModelFiles::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/tiny-llama/hf")).unwrap()
}

fn engine() -> kvern::Result<Engine> {
    let files = files();
    let device = Device::open(&DeviceChoice::Cpu, None)?;
    Engine::new(
        &files.model()?,
        files.tokenizer()?,
        &device,
        &Default::default(),
        &Default::default(),
    )
}

fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// A server whose loading ends with what is sent to it.
fn loading() -> (Server, SocketAddr, mpsc::Sender<kvern::Result<Engine>>) {
    let (listener, address) = listen();
    let (sender, receiver) = mpsc::channel();
    let load = move || receiver.recv().unwrap_or_else(|_| Err(Error::PoolFull));
    let files = files();
    let model = files.model().unwrap();
    let tokenizer = files.tokenizer().unwrap();
    let server =
        Server::loading(listener, load, &files, &model, tokenizer, ServerOptions::default());
    (server.unwrap(), address, sender)
}

fn send(address: SocketAddr, line: &str) -> TcpStream {
    let body = r#"{"prompt": "a", "n_predict": 1}"#;
    let head = format!("{line} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}", body.len());
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
    stream
}

fn read(mut stream: TcpStream) -> String {
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn terminate() {
    let kill = format!("kill -TERM {}", std::process::id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

#[test]
fn a_server_starts_in_each_way() {
    clients_get_503_until_the_engine_is_ready();
    a_failure_to_load_is_returned();
    a_signal_does_not_wait_for_the_loading();
    the_first_client_of_a_loaded_engine_gets_no_503();
}

fn clients_get_503_until_the_engine_is_ready() {
    let (mut server, address, loaded) = loading();
    let waiting = thread::spawn(move || (server.wait_until_ready().unwrap(), server));
    for line in ["GET /health", "GET /props", "POST /completion"] {
        let response = read(send(address, line));
        let error = r#"{"error":{"code":503,"message":"Loading model","type":"unavailable_error""#;
        assert!(response.starts_with("HTTP/1.1 503") && response.contains(error), "{response}");
    }
    loaded.send(engine()).unwrap();
    let (is_ready, server) = waiting.join().unwrap();
    assert!(is_ready);
    let running = thread::spawn(|| server.run());
    for line in ["GET /health", "POST /completion"] {
        assert!(read(send(address, line)).starts_with("HTTP/1.1 200"));
    }
    terminate();
    running.join().unwrap().unwrap();
}

fn a_failure_to_load_is_returned() {
    let (server, _, loaded) = loading();
    loaded.send(Err(Error::NonFiniteLogits)).unwrap();
    let error = server.run().unwrap_err().downcast::<Error>();
    assert!(matches!(error, Ok(Error::NonFiniteLogits)), "{error:?}");
}

fn a_signal_does_not_wait_for_the_loading() {
    let (mut server, _, _never_loaded) = loading();
    terminate();
    assert!(!server.wait_until_ready().unwrap());
    server.run().unwrap();
}

fn the_first_client_of_a_loaded_engine_gets_no_503() {
    let (listener, address) = listen();
    let early = send(address, "POST /completion");
    let files = files();
    let model = files.model().unwrap();
    let tokenizer = files.tokenizer().unwrap();
    let options = ServerOptions::default();
    let server =
        Server::new(listener, engine().unwrap(), &files, &model, tokenizer, options).unwrap();
    let running = thread::spawn(|| server.run());
    assert!(read(early).starts_with("HTTP/1.1 200"));
    terminate();
    running.join().unwrap().unwrap();
}
