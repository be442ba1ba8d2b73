//! Prompt files in each encoding.

const TEXT: &str = "Sørlandet 石臼 🌾\r\n";

fn read(bytes: &[u8]) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    kvern::read_text_file(&file).map_err(|error| error.to_string())
}

#[test]
fn every_encoding_gives_the_same_text() {
    let marked = format!("\u{feff}{TEXT}");
    let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
    for bytes in
        [TEXT.into(), marked.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
    {
        let bytes: Vec<u8> = bytes;
        assert_eq!(read(&bytes).unwrap(), TEXT);
    }
    assert_eq!(read(b"").unwrap(), "");
}

#[test]
fn other_bytes_are_refused_with_the_cause() {
    for (bytes, cause) in [
        (&b"S\xf8r"[..], "not text in UTF-8"),
        (b"H\x00i\x00", "not text in UTF-8"),
        (b"\xff\xfea", "not text in UTF-16LE"),
        (b"\xff\xfe\x00\xd8a\x00", "not text in UTF-16LE"),
        (b"\xff\xfe\x00\x00a\x00\x00\x00", "not text in UTF-16LE"),
    ] {
        let error = read(bytes).unwrap_err();
        assert!(error.contains(cause) && error.contains("save it as UTF-8"), "{error}");
    }
}
