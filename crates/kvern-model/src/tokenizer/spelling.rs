//! The two ways in which vocabularies write bytes as printable text.

/// SentencePiece's stand-in for a space.
pub(crate) const SPACE_MARK: &str = "\u{2581}";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spelling {
    /// GPT-2's: one character for each byte.
    ByteLevel,
    /// Text with [`SPACE_MARK`] for a space, or `<0xNN>` for a lone byte.
    SentencePiece,
}

/// Bytes that are visible in Latin-1 stand for themselves, and the other 68 count up from U+0100.
const CHAR_OF_BYTE: [char; 256] = {
    let mut chars = ['\0'; 256];
    let (mut byte, mut stand_in) = (0, 0x100);
    while byte < 256 {
        chars[byte] = byte as u8 as char;
        if matches!(byte, 0..=0x20 | 0x7f..=0xa0 | 0xad) {
            chars[byte] = char::from_u32(stand_in).unwrap();
            stand_in += 1;
        }
        byte += 1;
    }
    chars
};

const BYTE_OF_CHAR: [Option<u8>; 0x100 + 68] = {
    let mut bytes = [None; 0x100 + 68];
    let mut byte = 0;
    while byte < 256 {
        bytes[CHAR_OF_BYTE[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

/// `text` as a byte-level vocabulary writes it.
pub(super) fn spell_bytes(text: &str) -> String {
    text.bytes().map(|byte| CHAR_OF_BYTE[usize::from(byte)]).collect()
}

/// The byte that a token spelled `<0xNN>` stands for.
pub(super) fn lone_byte(spelling: &str) -> Option<u8> {
    let digits = spelling.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2)
}

impl Spelling {
    /// Appends the bytes that a merged token stands for.
    pub(super) fn read(self, spelling: &str, bytes: &mut Vec<u8>) {
        match self {
            Self::ByteLevel => {
                for c in spelling.chars() {
                    match BYTE_OF_CHAR.get(c as usize) {
                        Some(&Some(byte)) => bytes.push(byte),
                        _ => bytes.extend(c.encode_utf8(&mut [0; 4]).bytes()),
                    }
                }
            }
            Self::SentencePiece => match lone_byte(spelling) {
                Some(byte) => bytes.push(byte),
                None => bytes.extend(spelling.replace(SPACE_MARK, " ").bytes()),
            },
        }
    }
}
