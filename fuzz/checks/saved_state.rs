//! Any saved sequence is refused and changes nothing, or is restored and can be used.
//!
//! An input is a byte that picks the model and cache types, four bytes to repeat, and the start of
//! the file. The repeated bytes make the file as long as its header requires, and its checksum is
//! made right, so that mutations reach what lies behind those two checks.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use kvern::CacheType::{F16, Kv2, Kv4, Q8_0, Tbq4_0};
use kvern::{CacheType, Device, DeviceChoice, Error, Model, ModelFiles, Session, SessionOptions};

/// Between them: sealed, block and dense pages, a window, and both kinds of recurrent state.
const CASES: [(&str, CacheType, CacheType); 5] = [
    ("tiny-llama/hf", Kv4, Kv2),
    ("tiny-llama/hf", Tbq4_0, F16),
    ("families/gemma3/model.gguf", Kv4, Q8_0),
    ("families/qwen35/model.gguf", Kv4, Kv4),
    ("families/rwkv6qwen2-16/model.gguf", Kv4, Kv4),
];
/// More than the header of any seed.
const SEED_BYTES: usize = 1400;

fn session(testdata: &Path, case: usize) -> Session {
    static LOADED: OnceLock<(Device, [Model; CASES.len()])> = OnceLock::new();
    let (device, models) = LOADED.get_or_init(|| {
        let load = |(path, _, _)| ModelFiles::open(testdata.join(path)).unwrap().model().unwrap();
        (Device::open(&DeviceChoice::Cpu, Some(1)).unwrap(), CASES.map(load))
    });
    let mut options = SessionOptions::default();
    (_, options.key_type, options.value_type) = CASES[case];
    (options.context, options.step_tokens) = (Some(512), 16);
    Session::new(&models[case], device, &options).unwrap()
}

/// Whether the file was restored.
pub fn check(testdata: &Path, input: &[u8]) -> bool {
    let &[case, a, b, c, d, ref start @ ..] = input else {
        return false;
    };
    let mut session = session(testdata, usize::from(case) % CASES.len());
    let sequence = session.add_sequence().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut restore = |body: &[u8]| {
        fs::write(&file, [body, &crc32fast::hash(body).to_le_bytes()].concat()).unwrap();
        session.restore(sequence, &file).map_err(|error| match error {
            Error::SavedState { cause, .. } => cause,
            other => panic!("{other}"),
        })
    };
    let outcome = restore(start).or_else(|cause| {
        let Some((_, bytes)) = cause.split_once("its tokens take ") else { return Err(cause) };
        let len = bytes.parse::<usize>().map_err(|_| cause)? - 4;
        restore(&[start, &[a, b, c, d].repeat(len / 4)].concat()[..len])
    });
    let length = session.tokens(sequence).unwrap().len();
    let saved = match outcome {
        Ok(saved) => saved,
        Err(cause) => {
            assert!(length == 0 && !cause.contains(char::is_control), "{cause}");
            return false;
        }
    };
    assert_eq!(length, saved.tokens);
    assert_eq!(session.save(sequence, &file).unwrap(), saved);

    // Go on from the end, and then from as far back as the checkpoints allow.
    let mut prompt = session.tokens(sequence).unwrap().to_vec();
    for _ in 0..2 {
        match session.feed(sequence, &[1]) {
            Ok(_) | Err(Error::NonFiniteLogits | Error::ContextFull { .. }) => {}
            Err(other) => panic!("{other}"),
        }
        prompt.truncate(prompt.len() * 3 / 4);
        prompt.push(2);
        session.reuse_prefix(sequence, &prompt).unwrap();
    }
    true
}

/// The start of what each case saves: within the first page, and past a checkpoint.
pub fn seeds(testdata: &Path) -> Vec<Vec<u8>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut seeds = Vec::new();
    for case in 0..CASES.len() {
        let mut session = session(testdata, case);
        let sequence = session.add_sequence().unwrap();
        for tokens in [&[7; 3][..], &[8; 140]] {
            session.feed(sequence, tokens).unwrap();
            session.save(sequence, &file).unwrap();
            let saved = fs::read(&file).unwrap();
            seeds.push([&[case as u8, 0, 0, 0, 0], &saved[..SEED_BYTES]].concat());
        }
    }
    seeds
}
