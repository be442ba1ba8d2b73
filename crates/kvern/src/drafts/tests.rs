//! The MTP block's logits, against llama.cpp's for Qwen3.5 and transformers' for Qwen4.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;

use crate::{CacheType, Device, DeviceChoice, Model, ModelFiles, Session, SessionOptions};

/// The fixtures have so many of each position's logits. From that position on, they follow a draft.
const LOGITS: usize = 32;
const CHAIN_START: usize = 200;
const ERROR: f32 = 0.005;

fn fixture(family: &str, file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/families").join(family).join(file)
}

/// A family's safetensors, with the block among them.
fn from_folder(family: &str) -> Model {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(fixture(family, "hf/config.json"), folder.path().join("config.json")).unwrap();
    let files = ["hf/model.safetensors", "mtp/block.safetensors"];
    let bytes = files.map(|file| fs::read(fixture(family, file)).unwrap());
    let tensors = bytes.iter().flat_map(|bytes| SafeTensors::deserialize(bytes).unwrap().tensors());
    let joined = safetensors::serialize(tensors, None).unwrap();
    fs::write(folder.path().join("model.safetensors"), joined).unwrap();
    ModelFiles::open(folder.path()).unwrap().model().unwrap()
}

fn check(family: &str, model: &Model, device: &Device) {
    let bytes = fs::read(fixture(family, "mtp/expected.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let words = |name| file.tensor(name).unwrap().data().as_chunks().0.to_vec().into_iter();
    let tokens = Vec::from_iter(words("tokens").map(u32::from_le_bytes));
    let expected = Vec::from_iter(words("logits").map(f32::from_le_bytes));

    let ty = CacheType::F32;
    let options = SessionOptions { key_type: ty, value_type: ty, ..Default::default() };
    let mut session = Session::new(model, device, &options).unwrap();
    let sequence = session.add_sequence().unwrap();
    let slot = session.slot_of(sequence).unwrap();
    for start in [1, 2, 100, 127, 128, CHAIN_START] {
        let held = session.tokens(sequence).unwrap().len();
        session.feed(sequence, &tokens[held..start]).unwrap();
        let end = if start == CHAIN_START { tokens.len() } else { start + 1 };
        for (position, &token) in (start..).zip(&tokens[start..end]) {
            session.cache_mut().begin_step();
            session.cache_mut().push_ahead(slot, token).unwrap();
            session.submit_mtp(position == start).and_then(|()| session.collect()).unwrap();
            session.cache_mut().commit();
            let found = session.row(0).whole().unwrap().to_vec();
            let pairs = || expected[position * LOGITS..][..LOGITS].iter().zip(&found);
            let difference: f32 = pairs().map(|(wanted, found)| (wanted - found).powi(2)).sum();
            let error =
                (difference / pairs().map(|(wanted, _)| wanted * wanted).sum::<f32>()).sqrt();
            assert!(error < ERROR, "{family} on {} at {position}: {error}", device.info().name);
        }
        session.cache_mut().drop_ahead(slot);
    }
}

#[test]
fn each_familys_mtp_block_agrees_with_llama_cpp_or_transformers() {
    let cpu = Device::open(&DeviceChoice::Cpu, Some(2)).unwrap();
    for family in ["qwen35", "qwen35moe", "qwen4"] {
        check(family, &from_folder(family), &cpu);
    }
    let open = |path: PathBuf| ModelFiles::open(path).unwrap().model().unwrap();
    let with_own = open(fixture("qwen35", "mtp/model.gguf"));
    check("qwen35", &with_own, &cpu);
    if let Ok(gpu) = Device::open(&DeviceChoice::Gpu, Some(2)) {
        check("qwen35", &with_own, &gpu);
    }

    let folder = tempfile::tempdir().unwrap();
    for (file, name) in [("model.gguf", "a.gguf"), ("mtp/mtp-model.gguf", "mtp-b.gguf")] {
        fs::copy(fixture("qwen35moe", file), folder.path().join(name)).unwrap();
    }
    check("qwen35moe", &open(folder.path().into()), &cpu);
}
