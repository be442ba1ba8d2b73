//! Parses the header of one GGUF file. Every count is checked against the bytes that are left
//! before anything is allocated for it, and strings and arrays stay in the file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use kvern_formats::SharedBytes;

use super::metadata::{Metadata, Scalar, Value, ValueType};
use crate::error::{Error, ErrorKind, Result};
use crate::settings::Settings;

/// The most metadata entries, and the most tensors, in one file. The largest real models have a
/// few thousand tensors.
const MAX_ENTRIES: u64 = 1 << 16;
/// The format's limit on a key, applied to tensor names too.
const MAX_NAME_BYTES: usize = u16::MAX as usize;
/// The most items in an array. The largest vocabularies have 262,144 tokens, and a few times as
/// many merges.
const MAX_ITEMS: usize = 1 << 22;
const MAX_DIMENSIONS: u32 = 4;
const DEFAULT_ALIGNMENT: usize = 32;

/// One file's header.
#[derive(Debug)]
pub(super) struct Part {
    pub metadata: Metadata,
    pub tensors: Vec<TensorRecord>,
    pub alignment: usize,
    /// Where tensor offsets count from.
    pub data_start: usize,
}

/// A tensor as the header describes it, with nothing checked.
#[derive(Debug)]
pub(super) struct TensorRecord {
    pub name: String,
    /// Outermost dimension first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub type_id: u32,
    pub offset: usize,
}

impl Part {
    pub fn parse(path: &Path, bytes: SharedBytes) -> Result<Self> {
        let mut reader = Reader { path, bytes: &bytes, position: 0 };
        reader.magic_and_version()?;
        // The smallest tensor record has an empty name and no dimensions, and the smallest entry
        // has an empty key and a one-byte value.
        let tensor_count = reader.count(24, "tensors")?;
        let entry_count = reader.count(13, "metadata entries")?;
        if tensor_count.max(entry_count) as u64 > MAX_ENTRIES {
            let what =
                format!("a header with {tensor_count} tensors and {entry_count} metadata entries");
            return Err(Error::unsupported(path, what, format!("at most {MAX_ENTRIES} of each")));
        }

        let mut entries = BTreeMap::new();
        for _ in 0..entry_count {
            let key = reader.name()?;
            if entries.insert(key.to_owned(), reader.value(key)?).is_some() {
                return Err(Error::invalid(path, format!("metadata key {key} appears twice")));
            }
        }
        let tensors = (0..tensor_count).map(|_| reader.tensor_record()).collect::<Result<_>>()?;
        let header_end = reader.position;

        let metadata = Metadata::new(path, bytes, entries);
        let alignment = metadata.size("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(metadata.bad_value("general.alignment", alignment, "a power of two"));
        }
        Ok(Self {
            metadata,
            tensors,
            alignment,
            data_start: header_end.next_multiple_of(alignment),
        })
    }
}

struct Reader<'a> {
    path: &'a Path,
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    fn magic_and_version(&mut self) -> Result<()> {
        if !self.bytes.starts_with(b"GGUF") {
            let start = self.bytes[..self.bytes.len().min(12)].escape_ascii();
            let cause = format!("this is not a GGUF file: it starts with \"{start}\"");
            let advice = "give a .gguf file, or a folder with config.json and .safetensors files";
            return Err(Error::new(ErrorKind::Invalid, self.path, cause, advice));
        }
        self.skip(4)?;
        let what = match self.u32()? {
            2 | 3 => return Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => "big-endian GGUF".to_owned(),
            version => format!("GGUF version {version}"),
        };
        Err(Error::unsupported(self.path, what, "little-endian GGUF, version 2 or 3"))
    }

    fn left(&self) -> usize {
        self.bytes.len() - self.position
    }

    fn skip(&mut self, len: usize) -> Result<Range<usize>> {
        if len > self.left() {
            let detail = format!("it ends inside its header, after {} bytes", self.bytes.len());
            return Err(Error::truncated(self.path, detail));
        }
        self.position += len;
        Ok(self.position - len..self.position)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let start = self.skip(N)?.start;
        Ok(std::array::from_fn(|i| self.bytes[start + i]))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// A 64-bit size. One too large for this machine saturates, and so fails its later check.
    fn size(&mut self) -> Result<usize> {
        Ok(usize::try_from(u64::from_le_bytes(self.array()?)).unwrap_or(usize::MAX))
    }

    /// A count of things that take at least `min_bytes` each.
    fn count(&mut self, min_bytes: usize, things: &str) -> Result<usize> {
        let count = self.size()?;
        if count > self.left() / min_bytes {
            let detail =
                format!("its header lists {count} {things}, but only {} bytes follow", self.left());
            return Err(Error::truncated(self.path, detail));
        }
        Ok(count)
    }

    /// The length of an array.
    fn items(&mut self, min_bytes: usize, things: &str) -> Result<usize> {
        let len = self.count(min_bytes, things)?;
        if len > MAX_ITEMS {
            let what = format!("an array of {len} {things}");
            return Err(Error::unsupported(self.path, what, format!("at most {MAX_ITEMS}")));
        }
        Ok(len)
    }

    fn string(&mut self) -> Result<Range<usize>> {
        let len = self.count(1, "bytes of text")?;
        self.skip(len)
    }

    fn name(&mut self) -> Result<&'a str> {
        let range = self.string()?;
        let cause = format!("the name at byte {} is not short UTF-8 text", range.start);
        let name = Some(&self.bytes[range]).filter(|name| name.len() <= MAX_NAME_BYTES);
        name.and_then(|name| str::from_utf8(name).ok())
            .ok_or_else(|| Error::invalid(self.path, cause))
    }

    fn value_type(&mut self, key: &str) -> Result<ValueType> {
        let id = self.u32()?;
        ValueType::from_id(id).ok_or_else(|| {
            Error::invalid(self.path, format!("metadata key {key} has unknown value type {id}"))
        })
    }

    fn value(&mut self, key: &str) -> Result<Value> {
        match self.value_type(key)? {
            ValueType::Scalar(scalar) => Ok(scalar.decode(&self.bytes[self.skip(scalar.bytes())?])),
            ValueType::String => self.string().map(Value::String),
            ValueType::Array => match self.value_type(key)? {
                ValueType::Scalar(scalar) => self.scalars(scalar, key),
                ValueType::String => self.strings(key),
                ValueType::Array => Err(Error::invalid(
                    self.path,
                    format!("metadata key {key} is an array of arrays"),
                )),
            },
        }
    }

    fn scalars(&mut self, scalar: Scalar, key: &str) -> Result<Value> {
        let len = self.items(scalar.bytes(), &format!("values for {key}"))?;
        Ok(Value::Scalars(scalar, self.skip(len * scalar.bytes())?))
    }

    fn strings(&mut self, key: &str) -> Result<Value> {
        let len = self.items(8, &format!("strings for {key}"))?;
        let start = self.position;
        for _ in 0..len {
            self.string()?;
        }
        Ok(Value::Strings(start..self.position))
    }

    fn tensor_record(&mut self) -> Result<TensorRecord> {
        let name = self.name()?.to_owned();
        let dimensions = self.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(Error::invalid(
                self.path,
                format!("tensor {name} has {dimensions} dimensions"),
            ));
        }
        let mut shape = (0..dimensions).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(TensorRecord { name, shape, type_id: self.u32()?, offset: self.size()? })
    }
}
