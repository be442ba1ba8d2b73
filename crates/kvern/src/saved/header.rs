//! The start of a saved sequence: what it is for, its tokens and its checkpoints.

use std::io::{self, Read};

use super::identity::{Difference, Fingerprint, Identity, Origin};
use super::version_1::Sums;
use super::{Target, refusal};
use crate::cache::Outline;
use crate::options::MAX_CHECKPOINTS;
use crate::session::check_vocabulary;

pub(super) const MAGIC: [u8; 8] = *b"KVERNSEQ";
/// What is written. Every earlier one is read too.
const VERSION: u32 = 2;
const MAX_STRING_BYTES: usize = 1024;

pub(super) struct Header {
    model_name: String,
    /// Those of the keys and of the values.
    type_names: [String; 2],
    identity: Identity,
    pub outline: Outline,
}

pub(super) fn to_bytes(origin: &Origin, outline: &Outline) -> Vec<u8> {
    let word = |number: usize| (number as u32).to_le_bytes();
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    let [key_type, value_type] = origin.type_names();
    for text in [&origin.name(), key_type, value_type] {
        bytes.extend(word(text.len()).into_iter().chain(text.bytes()));
    }
    let Fingerprint { weights, settings, sums } = origin.fingerprint();
    bytes.extend([weights.to_le_bytes(), settings.to_le_bytes(), word(sums.len())].as_flattened());
    bytes.extend(sums.iter().flat_map(|sum| sum.to_le_bytes()));
    bytes.extend(word(outline.tokens.len()));
    bytes.extend(outline.tokens.iter().flat_map(|token| token.to_le_bytes()));
    bytes.extend(word(outline.checkpoints.len()));
    for &(position, is_pinned) in &outline.checkpoints {
        bytes.extend([word(position), word(is_pinned.into())].as_flattened());
    }
    bytes
}

impl Header {
    /// Reads the file's first bytes, and returns the version of its format.
    pub fn read_version(reader: &mut impl Read) -> io::Result<u32> {
        let mut magic = Vec::new();
        reader.take(MAGIC.len() as u64).read_to_end(&mut magic)?;
        if magic != MAGIC {
            return Err(refusal("it is not a sequence that kvern saved"));
        }
        match u32::from_le_bytes(array(reader)?) {
            version @ 1..=VERSION => Ok(version),
            other => Err(refusal(format!(
                "it has format version {other}, and this kvern reads 1 to {VERSION}"
            ))),
        }
    }

    pub fn read(reader: &mut impl Read) -> io::Result<Self> {
        let version = Self::read_version(reader)?;
        let model_name = string(reader)?;
        let type_names = [string(reader)?, string(reader)?];
        let identity = if version == 1 {
            let matrices = u64::from_le_bytes(array(reader)?);
            let [vectors, settings] = [array(reader)?, array(reader)?].map(f64::from_le_bytes);
            Identity::Version1(Sums { matrices, vectors, settings })
        } else {
            let [weights, settings] = [array(reader)?, array(reader)?].map(u32::from_le_bytes);
            let sums = list(reader, f64::from_le_bytes)?;
            Identity::Version2(Fingerprint { weights, settings, sums })
        };
        let tokens = list(reader, u32::from_le_bytes)?;
        let mut checkpoints = Vec::new();
        for _ in 0..count(reader, MAX_CHECKPOINTS, "checkpoints")? {
            let [position, pinned] = [array(reader)?, array(reader)?].map(u32::from_le_bytes);
            checkpoints.push((position as usize, pinned != 0));
        }
        Ok(Self { model_name, type_names, identity, outline: Outline { tokens, checkpoints } })
    }

    /// Checks that a sequence of that session could have been saved so.
    pub fn check(&self, target: &Target) -> io::Result<()> {
        self.check_origin(&target.origin).map_err(refusal)?;
        let length = self.outline.tokens.len();
        let context = target.context;
        if length > context {
            return Err(refusal(format!("its {length} tokens do not fit a context of {context}")));
        }
        check_vocabulary(&self.outline.tokens, target.vocab_size)
            .map_err(|error| refusal(error.to_string()))?;
        match target.layout.impossible_checkpoint(&self.outline) {
            Some(position) => {
                Err(refusal(format!("it cannot have a checkpoint at position {position}")))
            }
            None => Ok(()),
        }
    }

    fn check_origin(&self, origin: &Origin) -> Result<(), String> {
        let [keys, values] = self.type_names.each_ref().map(|name| name.escape_debug());
        let [own_keys, own_values] = origin.type_names();
        match origin.difference(&self.identity) {
            Some(Difference::Weights) => Err(format!(
                "it was saved under another model, {:?}, whose weights are not those of this one, {:?}",
                self.model_name,
                origin.name()
            )),
            Some(Difference::Setting(what)) => {
                Err(format!("it was saved under a model with other {what}"))
            }
            None if self.type_names != origin.type_names() => Err(format!(
                "it was saved with the cache types {keys} (keys) and {values} (values), not {own_keys} and {own_values}"
            )),
            None => Ok(()),
        }
    }
}

/// A count, and so many items. It grows as it is read, so a count beyond the file's size allocates
/// nothing.
fn list<T, const N: usize>(reader: &mut impl Read, decode: fn([u8; N]) -> T) -> io::Result<Vec<T>> {
    let mut items = Vec::new();
    for _ in 0..u32::from_le_bytes(array(reader)?) {
        items.push(decode(array(reader)?));
    }
    Ok(items)
}

fn array<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

fn count(reader: &mut impl Read, most: usize, what: &str) -> io::Result<usize> {
    match u32::from_le_bytes(array(reader)?) as usize {
        count if count <= most => Ok(count),
        count => Err(refusal(format!("it claims {count} {what}, and the limit is {most}"))),
    }
}

fn string(reader: &mut impl Read) -> io::Result<String> {
    let mut bytes = vec![0; count(reader, MAX_STRING_BYTES, "bytes in a name")?];
    reader.read_exact(&mut bytes)?;
    String::from_utf8(bytes).map_err(|_| refusal("a name in it is not UTF-8"))
}
