//! Saving, restoring and erasing slots.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Reply, Server, command, roomy, tiny};

fn start(model: &Path, folder: &Path, flags: &str) -> Server {
    Server::start(command(model, flags).arg("--slot-save-path").arg(folder))
}

fn file(name: &str) -> Value {
    json!({ "filename": name })
}

#[test]
fn a_restored_slot_goes_on_where_it_was_saved() {
    let (model, folder) = (roomy(None), TempDir::new().unwrap());
    let prompt: Vec<u32> = (0..4000).map(|i| 10 + i * i % 307).collect();
    let body = json!({ "prompt": prompt, "n_predict": 8, "temperature": 0, "id_slot": 1, "ignore_eos": true });
    let server = start(model.path(), folder.path(), "");
    let first = server.ask("/completion", &body);
    let saved = server.ask("/slots/1?action=save", &file("é 1.bin"));
    assert_eq!(saved["n_saved"], server.get("/slots")[1]["n_past"]);
    assert_eq!(saved["n_written"], fs::metadata(folder.path().join("é 1.bin")).unwrap().len());

    let server = start(model.path(), folder.path(), "");
    let restored = server.ask("/slots/1?action=restore", &file("é 1.bin"));
    assert!(
        restored["n_restored"] == saved["n_saved"] && restored["timings"]["restore_ms"].is_f64()
    );
    let second = server.ask("/completion", &body);
    assert!(second["timings"]["prompt_n"].as_u64().unwrap() <= 128, "{}", second["timings"]);
    assert_eq!(second["content"], first["content"]);
    assert_eq!(
        server.send("POST /slots/1?action=erase", &[], "").json()["n_erased"],
        saved["n_saved"]
    );
    assert_eq!(server.get("/slots")[1]["n_past"], 0);

    let other = start(model.path(), folder.path(), "-ctv q8_0");
    other.post("/slots/0?action=restore", &file("é 1.bin")).refuses(400, "q8_0");
}

#[test]
fn a_file_name_cannot_leave_the_folder() {
    let outer = TempDir::new().unwrap();
    let folder = outer.path().join("slots");
    fs::create_dir_all(folder.join("folder")).unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink(outer.path().join("outside"), folder.join("link")).unwrap();
    let server = start(&tiny(), &folder, "");
    let (absolute, long) = (outer.path().join("a").display().to_string(), "a".repeat(300));
    let names =
        ["", ".", "..", "../a", "..\\a", "c:a", "a\0", "nul.bin", "folder", &absolute, &long];
    for name in names.into_iter().chain(cfg!(unix).then_some("link")) {
        for action in ["save", "restore"] {
            server
                .post(&format!("/slots/0?action={action}"), &file(name))
                .refuses(400, "`filename`");
        }
    }
    assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 1);

    fs::write(folder.join("junk"), "junk").unwrap();
    for name in ["junk", "absent"] {
        server.post("/slots/0?action=restore", &file(name)).refuses(400, name);
    }
    server.post("/slots/4?action=save", &file("a")).refuses(400, "`id_slot`");
    server.post("/slots/0?action=burn", &file("a")).refuses(400, "`action`");
    Server::tiny("").post("/slots/0?action=save", &file("a")).refuses(501, "--slot-save-path");
}

#[test]
fn an_action_on_a_busy_slot_waits_for_it() {
    let (model, folder) = (roomy(None), TempDir::new().unwrap());
    let server = start(model.path(), folder.path(), "-np 2");
    let running = server.occupy(json!({ "id_slot": 0 }));
    server.await_load(1, 0);
    let saving = server.open("POST /slots/0?action=save", &[], &file("a").to_string());
    assert_eq!(server.ask("/completion", &json!({ "prompt": "b", "n_predict": 1 }))["id_slot"], 1);
    assert!(server.get("/slots")[0]["is_processing"] == true && !folder.path().join("a").exists());
    drop(running);
    assert!(Reply::read(saving).json()["n_saved"].as_u64() > Some(0));
}
