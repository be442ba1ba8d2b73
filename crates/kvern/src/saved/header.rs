//! The start of a saved sequence: what it is for, its tokens and its checkpoints.

use std::io::{self, Read};

use kvern_formats::PAGE_TOKENS;

use super::origin::Identity;
use super::refusal;
use crate::Session;
use crate::options::MAX_CHECKPOINTS;

const MAGIC: [u8; 8] = *b"KVERNSEQ";
const VERSION: u32 = 1;
const MAX_STRING_BYTES: usize = 1024;

pub(super) struct Header {
    pub identity: Identity,
    pub tokens: Vec<u32>,
    /// Each one's position, in ascending order, and whether it is pinned.
    pub checkpoints: Vec<(usize, bool)>,
}

impl Header {
    pub fn to_bytes(&self) -> Vec<u8> {
        let Identity { name, matrices, vectors, settings, key_type, value_type } = &self.identity;
        let word = |number: usize| (number as u32).to_le_bytes();
        let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        for text in [name, key_type, value_type] {
            bytes.extend(word(text.len()).into_iter().chain(text.bytes()));
        }
        let numbers = [*matrices, vectors.to_bits(), settings.to_bits()];
        bytes.extend(numbers.into_iter().flat_map(u64::to_le_bytes));
        bytes.extend(word(self.tokens.len()));
        bytes.extend(self.tokens.iter().flat_map(|token| token.to_le_bytes()));
        bytes.extend(word(self.checkpoints.len()));
        for &(position, is_pinned) in &self.checkpoints {
            bytes.extend([word(position), word(is_pinned.into())].as_flattened());
        }
        bytes
    }

    /// Reads what says how the rest is to be read.
    pub fn check_version(reader: &mut impl Read) -> io::Result<()> {
        let mut magic = Vec::new();
        reader.take(MAGIC.len() as u64).read_to_end(&mut magic)?;
        if magic != MAGIC {
            return Err(refusal("it is not a sequence that kvern saved"));
        }
        match u32::from_le_bytes(array(reader)?) {
            VERSION => Ok(()),
            other => Err(refusal(format!(
                "it has format version {other}, and this kvern reads version {VERSION}"
            ))),
        }
    }

    pub fn read(reader: &mut impl Read) -> io::Result<Self> {
        Self::check_version(reader)?;
        let [name, key_type, value_type] = [string(reader)?, string(reader)?, string(reader)?];
        let matrices = u64::from_le_bytes(array(reader)?);
        let [vectors, settings] = [array(reader)?, array(reader)?].map(f64::from_le_bytes);
        let identity = Identity { name, matrices, vectors, settings, key_type, value_type };
        // Lists grow as they are read, so a count beyond the file's size allocates nothing.
        let mut tokens = Vec::new();
        for _ in 0..count(reader, usize::MAX, "tokens")? {
            tokens.push(u32::from_le_bytes(array(reader)?));
        }
        let mut checkpoints = Vec::new();
        for _ in 0..count(reader, MAX_CHECKPOINTS, "checkpoints")? {
            let [position, pinned] = [array(reader)?, array(reader)?].map(u32::from_le_bytes);
            checkpoints.push((position as usize, pinned != 0));
        }
        Ok(Self { identity, tokens, checkpoints })
    }

    /// Checks that a sequence of this session could have been saved so.
    pub fn check(&self, session: &Session) -> io::Result<()> {
        if let Some(mismatch) = self.identity.mismatch(session.origin.identity()) {
            return Err(refusal(mismatch));
        }
        let (length, context) = (self.tokens.len(), session.context());
        if length > context {
            return Err(refusal(format!("its {length} tokens do not fit a context of {context}")));
        }
        session.check_vocabulary(&self.tokens).map_err(|error| refusal(error.to_string()))?;
        let mut last = 0;
        for &(position, _) in &self.checkpoints {
            let is_in_place = (last + 1..=length).contains(&position);
            if !(session.retention.forgets() && is_in_place && position.is_multiple_of(PAGE_TOKENS))
            {
                return Err(refusal(format!("it cannot have a checkpoint at position {position}")));
            }
            last = position;
        }
        Ok(())
    }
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
