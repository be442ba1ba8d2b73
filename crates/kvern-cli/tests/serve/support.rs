//! Starting a server, and a plain HTTP client that can also misbehave.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

pub const CHAT: &str = "/v1/chat/completions";
/// Only a server that hangs takes this long.
const TIMEOUT: Duration = Duration::from_secs(120);

pub fn tiny() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/tiny-llama/hf")
}

/// The tiny model with a context that no test can fill, and perhaps another chat template.
pub fn roomy(template: Option<&str>) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(tiny()).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let path = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["max_position_embeddings"] = 262_144.into();
    fs::write(path, config.to_string()).unwrap();
    if let Some(template) = template {
        fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    }
    folder
}

pub fn command(model: &Path, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvern"));
    command.args("serve --port 0 --device cpu -t 1 -m".split(' ')).arg(model);
    command.args(flags.split_whitespace()).env_remove("LLAMA_API_KEY");
    command.stdin(Stdio::null()).stderr(Stdio::piped());
    command
}

/// `base` with the members of `more`.
pub fn with(base: &Value, more: Value) -> Value {
    let members = base.as_object().unwrap().iter().chain(more.as_object().unwrap());
    members.map(|(name, value)| (name.clone(), value.clone())).collect()
}

pub fn hello() -> Value {
    json!({ "messages": [{ "role": "user", "content": "Hi" }], "temperature": 0, "max_tokens": 8 })
}

/// The strings at `pointer` in each chunk, joined.
pub fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

pub struct Server {
    pub process: Child,
    pub address: String,
}

impl Server {
    pub fn tiny(flags: &str) -> Self {
        Self::start(&mut command(&tiny(), flags))
    }

    pub fn start(command: &mut Command) -> Self {
        let mut process = command.spawn().unwrap();
        let mut log = String::new();
        for line in BufReader::new(process.stderr.as_mut().unwrap()).lines().map(Result::unwrap) {
            if let Some(address) = line.strip_prefix("listening on http://") {
                return Self { address: address.into(), process };
            }
            log += &line;
        }
        panic!("{:?}: {log}", process.wait());
    }

    /// Waits for the next line of the log, and reads no further.
    pub fn log_line(&mut self) -> String {
        let mut line = String::new();
        let log = self.process.stderr.as_mut().unwrap();
        BufReader::with_capacity(1, log).read_line(&mut line).unwrap();
        line.trim().into()
    }

    /// The most resident memory that the server has had. It is 0 except on Linux.
    pub fn peak_mebibytes(&self) -> usize {
        if !cfg!(target_os = "linux") {
            return 0;
        }
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() >> 10
    }

    /// Sends a request, and leaves the response unread. `line` is a method and a path.
    pub fn open(&self, line: &str, headers: &[&str], body: &str) -> TcpStream {
        let mut head = format!("{line} HTTP/1.1\r\nConnection: close\r\n");
        if !headers.iter().any(|header| header.starts_with("Host:")) {
            head += &format!("Host: {}\r\n", self.address);
        }
        head.extend(headers.iter().flat_map(|header| [header, "\r\n"]));
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        write!(stream, "{head}Content-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream
    }

    pub fn send(&self, line: &str, headers: &[&str], body: &str) -> Reply {
        Reply::read(self.open(line, headers, body))
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.send(&format!("POST {path}"), &[], &body.to_string())
    }

    #[track_caller]
    pub fn ask(&self, path: &str, body: &Value) -> Value {
        self.post(path, body).json()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.send(&format!("GET {path}"), &[], "").json()
    }

    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let reply = self.post(path, &with(body, json!({ "stream": true })));
        assert_eq!(reply.body.ends_with("data: [DONE]\n\n"), path.starts_with("/v1"), "{reply:?}");
        reply.events()
    }

    /// Starts a request that runs until its client leaves.
    pub fn occupy(&self, more: Value) -> TcpStream {
        let body = with(&json!({ "prompt": "a", "ignore_eos": true }), more);
        self.open("POST /completion", &[], &body.to_string())
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = self.send("GET /metrics", &[], "").body;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn await_load(&self, running: usize, waiting: usize) {
        let started = Instant::now();
        let names = ["processing", "deferred"];
        let load = || names.map(|name| self.metric(&format!("llamacpp:requests_{name}")) as usize);
        while load() != [running, waiting] {
            assert!(started.elapsed() < TIMEOUT, "the load stays at {:?}", load());
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, mut rest) = text.split_once("\r\n\r\n").unwrap();
        let head = head.to_lowercase();
        let mut body = String::new();
        while head.contains("transfer-encoding: chunked") && !rest.is_empty() {
            let (size, tail) = rest.split_once("\r\n").unwrap();
            let (chunk, tail) = tail.split_at(usize::from_str_radix(size, 16).unwrap());
            body += chunk;
            rest = &tail[2..];
        }
        Self { status: head[9..12].parse().unwrap(), head, body: body + rest }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert!(self.status == 200 && self.head.contains("application/json"), "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert!(self.status == 200 && self.head.contains("text/event-stream"), "{self:?}");
        let data = self.body.split("\n\n").filter_map(|event| event.strip_prefix("data: "));
        data.filter(|&data| data != "[DONE]")
            .map(|data| serde_json::from_str(data).unwrap())
            .collect()
    }

    /// Checks the error's shape, and that its message has `words`.
    #[track_caller]
    pub fn refuses(&self, status: u16, words: &str) -> Value {
        assert_eq!(self.status, status, "{words}: {self:?}");
        let error = serde_json::from_str::<Value>(&self.body).unwrap()["error"].take();
        assert!(error["code"] == status && error["type"].is_string(), "{error}");
        assert!(error["message"].as_str().unwrap().contains(words), "not {words:?}: {error}");
        error
    }
}
