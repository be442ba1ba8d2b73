//! GGUF, versions 2 and 3: one file, or a set named `NAME-00001-of-0000N.gguf`.

mod header;
mod layout;
mod metadata;
mod pre_tokenizers;
mod text;

use std::path::{Path, PathBuf};

use self::header::Part;
pub(crate) use self::metadata::{Metadata, Section};
pub(crate) use self::text::{chat_template, compile_template, named_template, tokenizer};
use crate::disk;
use crate::error::{Error, ErrorKind, Result, one_line};
use crate::settings::Settings;
use crate::tensors::Tensors;

#[derive(Debug)]
pub(crate) struct Gguf {
    /// In order, and never empty. The first has the model's metadata.
    parts: Vec<Part>,
}

impl Gguf {
    /// Reads the header of `path`, and of its siblings if it is one part of a set.
    pub fn open(path: &Path) -> Result<Self> {
        let given = Part::parse(path, disk::map(path)?)?;
        let count = given.metadata.integer("split.count")?.unwrap_or(1);
        if count <= 1 {
            return Ok(Self { parts: vec![given] });
        }
        let Some(name) = SplitName::parse(path).filter(|name| name.count as u64 == count) else {
            let cause =
                format!("this is one of {count} parts, but its name does not lead to the others");
            let advice = format!("name the parts NAME-00001-of-{count:05}.gguf and so on");
            return Err(Error::new(ErrorKind::Invalid, path, cause, advice));
        };
        let parts = (0..name.count).map(|index| {
            let path = name.part(index);
            let part = Part::parse(&path, disk::map_shard(&path, index, name.count)?)?;
            if part.metadata.integer("split.no")? != Some(index as u64) {
                let cause =
                    format!("its header does not say that it is part {} of {count}", index + 1);
                return Err(Error::invalid(&path, cause));
            }
            Ok(part)
        });
        Ok(Self { parts: parts.collect::<Result<_>>()? })
    }

    pub fn path(&self) -> &Path {
        self.metadata().path()
    }

    pub fn metadata(&self) -> &Metadata {
        &self.parts[0].metadata
    }

    /// The name in the metadata, or else the file's.
    pub fn name(&self) -> Result<String> {
        Ok(match self.metadata().text("general.name")? {
            Some(name) => one_line(name),
            None => disk::file_name(&self.path().with_extension("")),
        })
    }

    /// The tensors of every part, with their types and extents checked.
    pub fn tensors(&self) -> Result<Tensors> {
        if self.parts.iter().all(|part| part.tensors.is_empty()) {
            let advice = "a vocabulary-only file can tokenize, but running needs the whole model";
            return Err(Error::new(
                ErrorKind::Invalid,
                self.path(),
                "the file has no weights",
                advice,
            ));
        }
        let mut tensors = Tensors::new(self.path());
        for part in &self.parts {
            layout::collect_tensors(part, &mut tensors)?;
        }
        Ok(tensors)
    }
}

/// The first part of the set that `path` is named as a part of, or else `path`.
pub(crate) fn first_part(path: &Path) -> PathBuf {
    SplitName::parse(path).map_or_else(|| path.to_owned(), |name| name.part(0))
}

struct SplitName<'a> {
    path: &'a Path,
    stem: &'a str,
    count: usize,
}

impl<'a> SplitName<'a> {
    fn parse(path: &'a Path) -> Option<Self> {
        let (rest, count) =
            path.file_name()?.to_str()?.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        number.parse::<u16>().ok()?;
        Some(Self { path, stem, count: count.parse::<u16>().ok()?.into() })
    }

    fn part(&self, index: usize) -> PathBuf {
        self.path.with_file_name(format!(
            "{}-{:05}-of-{:05}.gguf",
            self.stem,
            index + 1,
            self.count
        ))
    }
}
