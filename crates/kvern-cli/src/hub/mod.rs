//! `-hf`: models from Hugging Face, kept in the cache that its own tools use.

mod cache;
mod client;
mod preview;
mod retry;
mod select;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, anyhow};

use self::cache::Cache;
use self::client::{Client, Listing};
use self::select::Selection;
pub use self::select::Wanted;
use crate::output::note;

/// `OWNER/NAME[:QUANT]`
#[derive(Clone)]
pub struct Repository {
    id: String,
    quant: Option<String>,
    /// The model's file, in place of a quant.
    file: Option<String>,
    token: Option<String>,
}

impl Repository {
    pub fn with_file(&self, file: Option<String>) -> Self {
        Self { file, ..self.clone() }
    }

    pub fn with_token(&self, token: Option<String>) -> Self {
        Self { token, ..self.clone() }
    }

    /// The error continues a sentence about the repository.
    fn select(&self, names: &[&str], wanted: Wanted) -> Result<Selection, String> {
        match &self.file {
            Some(file) => select::named(names, file, wanted),
            None => select::files(names, self.quant.as_deref(), wanted),
        }
    }
}

impl FromStr for Repository {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (id, quant) = text.split_once(':').map_or((text, None), |(id, q)| (id, Some(q)));
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_valid = id.split('/').count() == 2 && id.split('/').chain(quant).all(is_name);
        if !is_valid {
            return Err("expected OWNER/NAME or OWNER/NAME:QUANT (a local path takes -m)".into());
        }
        // llama.cpp's name for the default choice.
        let quant = quant.filter(|quant| *quant != "latest");
        Ok(Self { id: id.to_owned(), quant: quant.map(str::to_owned), file: None, token: None })
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id)?;
        self.quant.iter().try_for_each(|quant| write!(f, ":{quant}"))
    }
}

/// The path of a repository's model, after downloading what the cache lacks.
pub fn fetch(repository: &Repository, wanted: Wanted, offline: bool) -> Result<PathBuf> {
    let cache = Cache::of(&repository.id)?;
    let cached = || cache.find(repository, wanted);
    if offline || is_set("HF_HUB_OFFLINE") {
        return cached().ok_or_else(|| {
            anyhow!(
                "{repository} is not in {}, and downloads are off: run once without --offline \
                 and HF_HUB_OFFLINE",
                cache.folder().display()
            )
        });
    }
    let mut client = Client::new(repository);
    // Nobody should wait to learn whether a model that is here already has changed.
    client.retries = cached().is_none();
    let listing = client.list();
    client.retries = true;
    // A newer revision that cannot be had, as after a token is lost, leaves the older one usable.
    let newest =
        listing.and_then(|listing| download(repository, wanted, &listing, &client, &cache));
    newest.or_else(|error| {
        let Some(path) = cached() else { return Err(error) };
        note!("hub: using the cached {repository}, since {error}");
        Ok(path)
    })
}

fn download(
    repository: &Repository,
    wanted: Wanted,
    listing: &Listing,
    client: &Client,
    cache: &Cache,
) -> Result<PathBuf> {
    let Listing { commit, files } = listing;
    let find = |name: &String| {
        let file = files.iter().find(|file| file.path == *name);
        file.ok_or_else(|| anyhow!("{} lacks {name}, so its model is incomplete", repository.id))
    };
    let obtain =
        |file| cache.obtain(commit, file, |partial| client.download(commit, file, partial));
    let names: Vec<_> = files.iter().map(|file| file.path.as_str()).collect();
    let selection = repository
        .select(&names, wanted)
        .map_err(|reason| anyhow!("{} {reason}", repository.id))?;
    let chosen = selection.files.iter().map(find).collect::<Result<Vec<_>>>()?;
    let snapshot = cache.snapshot(commit);

    let (weights, settings): (Vec<_>, Vec<_>) =
        chosen.into_iter().partition(|it| select::is_weights(&it.path));
    settings.iter().copied().try_for_each(obtain)?;
    if !matches!(wanted, Wanted::Vocabulary) && !cache.has_begun(commit, weights[0]) {
        match settings.is_empty() {
            true => preview::check_gguf(client, commit, &weights, cache.folder())?,
            false => preview::check_folder(&snapshot)?,
        }
    }
    weights.into_iter().try_for_each(obtain)?;
    selection.shards(&snapshot)?.iter().try_for_each(|name| obtain(find(name)?))?;
    cache.set_main(commit)?;
    Ok(selection.path(&snapshot))
}

/// An environment variable, unless it is empty.
fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
