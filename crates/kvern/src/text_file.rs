//! Prompt files, in the encodings that editors and shells write.

use std::io;
use std::path::Path;

use crate::{Error, Result};

/// Reads UTF-8, with or without a byte-order mark, or UTF-16 with one. Line ends stay as they are.
pub fn read_text_file(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let text = std::fs::read(path).and_then(|bytes| {
        decode(bytes).map_err(|reason| {
            let advice = "save it as UTF-8, or as UTF-16 with a byte-order mark";
            io::Error::new(io::ErrorKind::InvalidData, format!("{reason}: {advice}"))
        })
    });
    text.map_err(|cause| Error::File { path: path.to_owned(), cause })
}

fn decode(bytes: Vec<u8>) -> Result<String, String> {
    match bytes.as_slice() {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Err("it is UTF-32".into()),
        [0xff, 0xfe, units @ ..] => decode_utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => decode_utf16(units, u16::from_be_bytes),
        _ => {
            // ASCII in UTF-16 is valid UTF-8 too, and would reach the model as nonsense.
            if let Some(index) = bytes.iter().position(|&byte| byte == 0) {
                return Err(format!("byte {index} is zero, as in UTF-16 with no byte-order mark"));
            }
            let mut text = String::from_utf8(bytes).map_err(|error| {
                format!("byte {} is not UTF-8", error.utf8_error().valid_up_to())
            })?;
            if text.starts_with('\u{feff}') {
                text.remove(0);
            }
            Ok(text)
        }
    }
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, []) = bytes.as_chunks() else {
        return Err("its UTF-16 ends in half a character".into());
    };
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<Result<_, _>>()
        .map_err(|error| format!("its UTF-16 has an {error}"))
}
