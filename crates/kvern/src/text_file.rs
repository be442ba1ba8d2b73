//! Prompt files, in the encodings that editors and shells write.

use std::io;
use std::path::Path;

use crate::{Error, Result};

/// Reads UTF-8, with or without a byte-order mark, or UTF-16 with one. Line ends stay as they are.
pub fn read_text_file(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let text = std::fs::read(path).and_then(|bytes| decode_text(&bytes));
    text.map_err(|cause| Error::File { path: path.to_owned(), cause })
}

/// The same for bytes from elsewhere.
#[doc(hidden)]
pub fn decode_text(bytes: &[u8]) -> io::Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') {
        let message = format!(
            "it is not text in {}: save it as UTF-8, or as UTF-16 with a byte-order mark",
            encoding.name()
        );
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(text.into_owned())
}
