//! `-hf`: models from Hugging Face, kept in the cache that its own tools use.

mod cache;
mod client;
mod select;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, anyhow, bail};

use self::cache::Cache;
use self::client::{Client, Listing};
pub use self::select::Wanted;
use crate::output::note;

/// `OWNER/NAME[:QUANT]`
#[derive(Debug, Clone)]
pub struct Repository {
    id: String,
    quant: Option<String>,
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
        Ok(Self { id: id.to_owned(), quant: quant.map(str::to_owned) })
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
    let cached = || cache.find(repository.quant.as_deref(), wanted);
    if offline || is_set("HF_HUB_OFFLINE") {
        return cached().ok_or_else(|| {
            anyhow!(
                "{repository} is not in {}, and downloads are off: run once without --offline \
                 and HF_HUB_OFFLINE",
                cache.folder().display()
            )
        });
    }
    let client = Client::new(&repository.id);
    // A newer revision that cannot be had, as after a token is lost, leaves the older one usable.
    let newest =
        client.list().and_then(|listing| download(repository, wanted, &listing, &client, &cache));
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
    let fetch_file = |name: &str| {
        let Some(file) = files.iter().find(|file| file.path == name) else {
            bail!("{} lacks {name}, so its model is incomplete", repository.id);
        };
        cache.obtain(commit, file, |partial| client.download(commit, file, partial))
    };
    let names: Vec<_> = files.iter().map(|file| file.path.as_str()).collect();
    let selection = select::files(&names, repository.quant.as_deref(), wanted)
        .map_err(|reason| anyhow!("{} {reason}", repository.id))?;
    selection.files.iter().try_for_each(|name| fetch_file(name))?;
    let snapshot = cache.snapshot(commit);
    selection.shards(&snapshot)?.iter().try_for_each(|name| fetch_file(name))?;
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
