//! Any GGUF file loads, or is refused in one line.
//!
//! An input is a byte that picks what to load, the file's length in three bytes, and the start of
//! the file. The rest is zeros, so that mutations fall on the header and not on the weights.

use std::fs;
use std::io::Write;
use std::path::Path;

use kvern_model::{EncodeOptions, Message, ModelFiles, Result};

const TEXT: &str = "The 12 stones  didn't\r\n turn: 石臼 🌾<|turn|><s>\0";
const PARTS: [fn(&ModelFiles) -> Result<()>; 3] = [model, tokenizer, chat_template];

pub fn check(input: &[u8]) -> Result<()> {
    let &[part, low, middle, high, ref start @ ..] = input else {
        return Ok(());
    };
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(start).unwrap();
    file.as_file().set_len(u64::from_le_bytes([low, middle, high, 0, 0, 0, 0, 0])).unwrap();
    let load = PARTS[usize::from(part) % PARTS.len()];
    let outcome = ModelFiles::open(file.path()).and_then(|files| load(&files));
    outcome.inspect_err(|error| assert!(!error.to_string().contains(char::is_control), "{error}"))
}

fn model(files: &ModelFiles) -> Result<()> {
    let model = files.model()?;
    // A vector of Q2_K grows the most, by 12 times, when it is expanded.
    assert!(model.weight_bytes() <= 13 * files.path().metadata().unwrap().len());
    assert!(model.parameters() > 0 && !model.name.contains(char::is_control));
    Ok(())
}

fn tokenizer(files: &ModelFiles) -> Result<()> {
    let tokenizer = files.tokenizer()?;
    let ids =
        tokenizer.encode(TEXT, EncodeOptions::default().add_special(true).parse_special(true));
    assert!(ids.iter().all(|&id| (id as usize) < tokenizer.vocab_size()));
    tokenizer.decode(&ids);
    tokenizer.decode(&Vec::from_iter(0..=tokenizer.vocab_size() as u32));
    Ok(())
}

fn chat_template(files: &ModelFiles) -> Result<()> {
    let messages = [Message::new("user", TEXT)];
    files.chat_template()?.map(|template| template.render(&messages, true)).transpose().map(drop)
}

/// The header of each family's test model, once for each part that it has.
pub fn seeds(testdata: &Path) -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for family in fs::read_dir(testdata.join("families")).unwrap() {
        let path = family.unwrap().path().join("model.gguf");
        let (bytes, files) = (fs::read(&path).unwrap(), ModelFiles::open(&path).unwrap());
        // No tensor's record goes on for longer than this after the start of its suffix.
        let last_name = bytes.windows(4).rposition(|word| word == b".wei" || word == b".bia");
        // RoPE's divisors may not be zeros. They are the first tensor, of up to 256 floats.
        let has_divisors = bytes.windows(10).any(|word| word == b"rope_freqs");
        let header = &bytes[..last_name.unwrap() + 64 + if has_divisors { 1024 + 32 } else { 0 }];
        for (part, _) in (0..).zip(PARTS).filter(|(_, load)| load(&files).is_ok()) {
            seeds.push([&[part], &bytes.len().to_le_bytes()[..3], header].concat());
        }
    }
    seeds
}
