//! As much of the Hub as a download needs, on the loopback interface, with faults to order.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;

pub const REPOSITORY: &str = "mill/quern";
pub const COMMIT: &str = "c0ffee";
/// Small, so that a listing has several pages.
const FILES_ON_A_PAGE: usize = 4;

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// Makes the repository private.
    pub token: Option<&'static str>,
    /// With a token, leaves the listing public, as that of a gated repository is.
    pub is_gated: bool,
    /// Closes every connection unanswered.
    pub is_down: bool,
    /// No byte of a file past this one is sent.
    pub breaks_at: Option<usize>,
    /// The statuses of the next answers, from the last. For 0 the connection is closed unanswered.
    pub failures: Vec<u16>,
    pub ignores_ranges: bool,
    /// Lists the files under the branch's name alone, as a mirror may.
    pub lists_only_main: bool,
    pub corrupts_weights: bool,
    /// The name and the first byte of each download that was asked for.
    pub downloads: Vec<(String, usize)>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = Arc::clone(&state);
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| shared.lock().unwrap().answer(stream));
        });
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".gguf") || name.ends_with(".safetensors")
}

impl State {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        match self.failures.pop() {
            _ if self.is_down => return,
            Some(0) => return,
            Some(status) => {
                return drop(write!(
                    stream,
                    "HTTP/1.1 {status} -\r\nRetry-After: 0\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
                ));
            }
            None => {}
        }
        let header = |name| request.iter().find_map(|line| line.strip_prefix(name));
        let path = request[0].split(' ').nth(1).unwrap();
        let after = |prefix: &str| path.strip_prefix(prefix);
        let api = format!("/api/models/{REPOSITORY}");

        let listed = if self.lists_only_main { "main" } else { COMMIT };
        let is_public = self.is_gated && after(&api).is_some();
        let (status, headers, body) =
            if !is_public && header("authorization: Bearer ") != self.token {
                (401, String::new(), Vec::new())
            } else if after(&api) == Some("/revision/main") {
                (200, String::new(), json!({ "sha": COMMIT }).to_string().into())
            } else if let Some(cursor) = after(&format!("{api}/tree/{listed}?recursive=true")) {
                self.list(cursor.strip_prefix("&cursor=").map_or(0, |first| first.parse().unwrap()))
            } else if let Some(name) = after(&format!("/{REPOSITORY}/resolve/{COMMIT}/")) {
                (302, format!("Location: /storage/{name}\r\n"), Vec::new())
            } else if let Some(name) = after("/storage/") {
                let range = header("range: bytes=").filter(|_| !self.ignores_ranges);
                let first = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
                self.download(&name.replace("%20", " "), first)
            } else {
                (404, String::new(), Vec::new())
            };
        let length = body.len();
        let skipped = self.downloads.last().map_or(0, |(_, first)| *first);
        let limit = self.breaks_at.filter(|_| path.starts_with("/storage/"));
        let sent = limit.map_or(length, |end| end.saturating_sub(skipped).min(length));
        let head =
            format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n");
        let _ = stream
            .write_all(&[head.as_bytes(), headers.as_bytes(), b"\r\n", &body[..sent]].concat());
    }

    fn list(&self, first: usize) -> (u16, String, Vec<u8>) {
        let entries = self.files.iter().skip(first).take(FILES_ON_A_PAGE).map(|(name, bytes)| {
            let (hash, size) = (sha256(bytes), bytes.len());
            let lfs = is_weights(name).then(|| json!({ "oid": hash }));
            json!({ "type": "file", "path": name, "size": size, "oid": hash[..40], "lfs": lfs })
        });
        let next = first + FILES_ON_A_PAGE;
        let link = format!("Link: <?recursive=true&cursor={next}>; rel=\"next\"\r\n");
        let headers = if next < self.files.len() { link } else { String::new() };
        (200, headers, json!(Vec::from_iter(entries)).to_string().into())
    }

    fn download(&mut self, name: &str, first: usize) -> (u16, String, Vec<u8>) {
        self.downloads.push((name.to_owned(), first));
        let mut body = self.files[name][first..].to_vec();
        if self.corrupts_weights && is_weights(name) {
            *body.last_mut().unwrap() ^= 1;
        }
        (if first == 0 { 200 } else { 206 }, String::new(), body)
    }
}
