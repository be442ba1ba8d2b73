//! The Hub's HTTP interface: listing a repository, and downloads that resume.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::retry::Backoff;
use super::{Repository, cache, setting};
use crate::output::note;

const COPY_BYTES: usize = 256 * 1024;

/// The files on a repository's main branch.
pub struct Listing {
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

#[derive(Deserialize)]
pub struct RemoteFile {
    #[serde(rename = "type")]
    kind: String,
    pub path: String,
    #[serde(default)]
    pub size: u64,
    /// Git's id for the contents.
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    /// The SHA-256 of the contents.
    oid: String,
}

impl RemoteFile {
    /// The name of the contents in the cache.
    pub fn hash(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |large| &large.oid)
    }

    /// Whether it is a file whose name cannot lead out of the snapshot's folder.
    fn is_plain(&self) -> bool {
        let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(['\\', ':']);
        self.kind == "file" && self.path.split('/').all(is_name)
    }
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    repository_id: String,
    token: Option<String>,
    /// Whether a failure that may pass is waited out.
    pub retries: bool,
}

impl Client {
    pub fn new(repository: &Repository) -> Self {
        let patience = setting("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
        let patience = Duration::from_secs(patience.unwrap_or(30).max(1).into());
        #[allow(deprecated, reason = "the provider with post-quantum keys takes minutes to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("kvern/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(Duration::from_secs(10)))
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(Some(patience));
        let endpoint = setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let saved_token = || std::fs::read_to_string(cache::home()?.join("token")).ok();
        let token = repository.token.clone().or_else(|| setting("HF_TOKEN")).or_else(saved_token);
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            repository_id: repository.id.clone(),
            retries: true,
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        }
    }

    pub fn list(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }

        let api = format!("{}/api/models/{}", self.endpoint, self.repository_id);
        let Revision { sha: commit } = self.json(self.get(&format!("{api}/revision/main"), 0)?)?;
        let is_hash = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_hexdigit());
        ensure!(is_hash(&commit), "{} named no commit: check HF_ENDPOINT", self.endpoint);

        let mut tree = format!("{api}/tree/{commit}");
        let mut response = self.request(&format!("{tree}?recursive=true"), 0)?;
        // A mirror may keep only the branch's listing. Files still come from the commit, and one
        // that differs from that listing in its size or its SHA-256 is refused.
        if response.status() == StatusCode::NOT_FOUND {
            note!(
                "hub: {} does not list commit {commit}, so its list of main is used",
                self.endpoint
            );
            tree = format!("{api}/tree/main");
            response = self.request(&format!("{tree}?recursive=true"), 0)?;
        }
        let mut response = self.accepted(response)?;
        let mut files = Vec::<RemoteFile>::new();
        let mut page = None;
        loop {
            page = next_page(&response).filter(|next| page.as_ref() != Some(next));
            files.append(&mut self.json(response)?);
            let Some(query) = &page else { break };
            response = self.get(&format!("{tree}?{query}"), 0)?;
        }
        files.retain(RemoteFile::is_plain);
        // The Hub masks the hashes of a gated repository's files from those who lack access.
        if !files.iter().all(|file| is_hash(file.hash())) {
            return Err(self.refusal(StatusCode::FORBIDDEN));
        }
        Ok(Listing { commit, files })
    }

    /// Completes `partial`, which may hold the start of the file from an earlier run.
    pub fn download(&self, commit: &str, file: &RemoteFile, partial: &mut File) -> Result<()> {
        let (name, size) = (&file.path, file.size);
        let url = self.url_of(commit, file);
        note!("hub: downloading {name} ({})", HumanBytes(size));
        let bar = progress_bar(size)?;
        let mut length = partial.seek(SeekFrom::End(0))?;
        let (mut furthest, mut backoff) = (length, Backoff::default());
        while length < size {
            let response = self.get(&url, length)?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                partial.set_len(0)?;
                length = partial.seek(SeekFrom::Start(0))?;
            }
            bar.set_position(length);
            bar.reset_eta();
            let body = response.into_body().into_reader().take(size - length);
            copy_until_broken(bar.wrap_read(body), partial).map_err(|error| {
                anyhow!("cannot save {name}: {error}; free some space, or move HF_HOME")
            })?;
            length = partial.stream_position()?;
            if length > furthest {
                (furthest, backoff) = (length, Backoff::default());
                continue;
            }
            ensure!(
                length == size || bar.suspend(|| backoff.wait("the connection broke", None)),
                "the download of {name} broke off after {length} of {size} bytes: run the \
                 command again to resume it"
            );
        }
        bar.finish_and_clear();
        let expected_hash = file.lfs.as_ref().map(|large| &large.oid);
        if length != size || expected_hash.is_some() && expected_hash != Some(&sha256(partial)?) {
            partial.set_len(0)?;
            bail!("the download of {name} does not match its checksum: run the command again");
        }
        Ok(partial.sync_all()?)
    }

    /// Up to so many of a file's first bytes.
    pub fn download_start(
        &self,
        commit: &str,
        file: &RemoteFile,
        len: u64,
        target: &mut File,
    ) -> Result<()> {
        let body = self.get(&self.url_of(commit, file), 0)?.into_body();
        Ok(copy_until_broken(body.into_reader().take(len), target)?)
    }

    fn url_of(&self, commit: &str, file: &RemoteFile) -> String {
        format!(
            "{}/{}/resolve/{commit}/{}",
            self.endpoint,
            self.repository_id,
            percent_encoded(&file.path)
        )
    }

    fn get(&self, url: &str, first_byte: u64) -> Result<Response<Body>> {
        self.accepted(self.request(url, first_byte)?)
    }

    /// Gives the response whatever its status.
    fn request(&self, url: &str, first_byte: u64) -> Result<Response<Body>> {
        let mut backoff = Backoff::default();
        loop {
            let outcome = self.request_once(url, first_byte);
            if !(self.retries && backoff.follows(&outcome)) {
                return outcome.map_err(|error| self.unreachable(error));
            }
        }
    }

    fn request_once(&self, url: &str, first_byte: u64) -> Result<Response<Body>, ureq::Error> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if first_byte > 0 {
            request = request.header("Range", format!("bytes={first_byte}-"));
        }
        request.call()
    }

    fn accepted(&self, response: Response<Body>) -> Result<Response<Body>> {
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(self.refusal(status)),
        }
    }

    fn json<T: DeserializeOwned>(&self, response: Response<Body>) -> Result<T> {
        let body = response.into_body().read_to_vec().map_err(|error| self.unreachable(error))?;
        serde_json::from_slice(&body).map_err(|error| {
            anyhow!("{} did not answer as the Hub does ({error}): check HF_ENDPOINT", self.endpoint)
        })
    }

    fn unreachable(&self, error: ureq::Error) -> anyhow::Error {
        anyhow!("{} cannot be reached ({error}): check the network and HF_ENDPOINT", self.endpoint)
    }

    fn refusal(&self, status: StatusCode) -> anyhow::Error {
        let advice = match status {
            StatusCode::NOT_FOUND => "check its spelling",
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                "check its spelling; if it is gated or private, get access on its page and set \
                 HF_TOKEN"
            }
            _ => "try again later",
        };
        anyhow!("{} answered {status} for {}: {advice}", self.endpoint, self.repository_id)
    }
}

/// The query of a listing's next page. The rest of the link is not used, so that the token goes
/// to the endpoint alone.
fn next_page(response: &Response<Body>) -> Option<String> {
    let links = response.headers().get("link")?.to_str().ok()?;
    let next = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('?')?.1.split_once('>')?.0.to_owned())
}

fn percent_encoded(path: &str) -> String {
    let encode = |byte: u8| match byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    path.bytes().map(encode).collect()
}

/// Draws itself only on a terminal.
fn progress_bar(size: u64) -> Result<ProgressBar> {
    let template = "{wide_bar} {bytes:>10} of {total_bytes:10} {bytes_per_sec:>12} {eta:>3}";
    Ok(ProgressBar::new(size).with_style(ProgressStyle::with_template(template)?))
}

/// Only a failure to write is an error: after a broken connection, the caller asks for the rest.
fn copy_until_broken(mut source: impl Read, target: &mut File) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BYTES];
    while let Ok(count @ 1..) = source.read(&mut buffer) {
        target.write_all(&buffer[..count])?;
    }
    Ok(())
}

fn sha256(file: &mut File) -> io::Result<String> {
    let mut context = ring::digest::Context::new(&ring::digest::SHA256);
    let mut buffer = vec![0; COPY_BYTES];
    file.rewind()?;
    while let count @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..count]);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
