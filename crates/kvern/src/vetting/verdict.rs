//! What a check of kernels found, and the file that remembers it.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::path::PathBuf;

use etcetera::base_strategy::{BaseStrategy, choose_native_strategy};
use kvern_ops::Backend;
use kvern_ops::model_check::Mismatch;

/// The first line of a file. Each other is `mended` or `wrong`, an op, and what was wrong with it.
const HEADING: &str = "kvern has checked a model's kernels on this machine";

#[derive(Debug, Default, PartialEq)]
pub(super) struct Verdict {
    /// What the usual kernels get wrong, and the plainest ones right.
    pub mended: Vec<Mismatch>,
    pub wrong: Vec<Mismatch>,
}

/// Where the verdict on some kernels is kept, if the user has a folder for caches.
pub(super) struct Record(Option<PathBuf>);

impl Record {
    pub fn of(gpu: &dyn Backend, kernels: &BTreeSet<String>) -> Self {
        // Another build of the program may have other kernels.
        let program = std::env::current_exe().and_then(std::fs::metadata).ok();
        let build = (env!("CARGO_PKG_VERSION"), program.map(|it| (it.len(), it.modified().ok())));
        let identity = (build, &gpu.info().description, gpu.driver().description, kernels);
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(identity);
        let usual = || Some(choose_native_strategy().ok()?.cache_dir().join("kvern"));
        let folder = std::env::var_os("KVERN_CACHE_DIR").map(PathBuf::from).or_else(usual);
        Self(folder.map(|folder| folder.join(format!("checked-kernels/{hash:016x}.txt"))))
    }

    /// `None` too for a file that is damaged, so that the check is made again.
    pub fn recall(&self) -> Option<Verdict> {
        let text = std::fs::read_to_string(self.0.as_ref()?).ok()?;
        let mut verdict = Verdict::default();
        for line in text.strip_prefix(HEADING)?.lines().skip(1) {
            let (list, rest) = line.split_once(' ')?;
            let (op, detail) = rest.split_once(' ')?;
            let list = if list == "mended" { &mut verdict.mended } else { &mut verdict.wrong };
            list.push(Mismatch { op: op.parse().ok()?, detail: detail.to_owned() });
        }
        Some(verdict)
    }

    pub fn keep(&self, verdict: &Verdict) {
        if let Err(error) = self.write(verdict) {
            tracing::warn!(
                "the check will be made again, since it could not be recorded: {error}; set KVERN_CACHE_DIR"
            );
        }
    }

    fn write(&self, verdict: &Verdict) -> io::Result<()> {
        let path = self.0.as_ref().ok_or(io::Error::other("there is no home folder"))?;
        let folder = path.parent().expect("it has a folder");
        std::fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(draft, "{HEADING}")?;
        for (name, list) in [("mended", &verdict.mended), ("wrong", &verdict.wrong)] {
            for Mismatch { op, detail } in list {
                writeln!(draft, "{name} {op} {detail}")?;
            }
        }
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    }
}
