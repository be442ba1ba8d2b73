//! GGUF files that are unusual, unsupported or damaged.

use std::fs;

use kvern_formats::WeightType;
use kvern_model::ErrorKind::{Invalid, Io, NoVocabulary, Unsupported};
use kvern_model::ModelFiles;
use tempfile::TempDir;

use crate::fuzz_check;
use crate::gguf_writer::{Field, GgufWriter, WIDTH, open_bytes};
use crate::support::{GGUF_PARTS, assert_refused, attention, load, tiny_llama};

const KEY: &str = "blk.0.attn_k.weight";

#[test]
fn a_model_with_no_vocabulary_loads_and_says_why_it_cannot_tokenize() {
    let files = open_bytes(&GgufWriter::llama().bytes()).unwrap();
    let model = files.model().unwrap();
    assert_eq!((model.name.as_str(), model.vocab_size, model.tied_output), ("test", 10, true));
    assert_eq!(model.output.data().as_ptr(), model.embedding.data().as_ptr());
    assert_eq!(model.parameters(), WIDTH * (10 + 7 * WIDTH + 3));
    assert_refused(files.tokenizer(), NoVocabulary, &["test.gguf", "no vocabulary"]);
    assert!(files.chat_template().unwrap().is_none());
}

#[test]
fn every_weight_type_stays_as_stored() {
    for &weight_type in WeightType::ALL {
        let len = WIDTH as usize * weight_type.row_bytes(256).unwrap();
        let writer = GgufWriter::llama()
            .set("llama.feed_forward_length", 256)
            .f32_tensor("blk.0.ffn_gate.weight", &[256, WIDTH])
            .f32_tensor("blk.0.ffn_up.weight", &[256, WIDTH])
            .tensor("blk.0.ffn_down.weight", &[WIDTH, 256], weight_type.ggml_id(), len);
        let down = &writer.model().unwrap().layers[0].feed_forward.down;
        assert_eq!((down.ty(), down.data().len()), (weight_type, len));
    }
}

#[test]
fn linear_rope_scaling_divides_the_frequencies() {
    let fastest = |writer: GgufWriter| {
        attention(&writer.model().unwrap().layers[0]).rope.inverse_frequencies()[0]
    };
    let scaled = || GgufWriter::llama().set("llama.rope.scaling.factor", 4.0);
    assert_eq!(fastest(scaled().set("llama.rope.scaling.type", "linear")), 0.25);
    assert_eq!(fastest(scaled().set("llama.rope.scaling.type", "none")), 1.0);
    assert_eq!(fastest(GgufWriter::llama().set("llama.rope.scale_linear", 2.0)), 0.5);
}

#[test]
fn settings_that_would_change_the_maths_are_refused_by_name() {
    let cases: [(_, Field); 6] = [
        ("llama.rope.scaling.type", "longrope".into()),
        ("llama.rope.dimension_count", 16.into()),
        ("llama.rope.scaling.yarn_log_multiplier", 0.1.into()),
        ("llama.attention.value_length", 16.into()),
        ("llama.final_logit_softcapping", 30.0.into()),
        ("llama.attention.causal", false.into()),
    ];
    for (key, value) in cases {
        assert_refused(GgufWriter::llama().set(key, value).model(), Unsupported, &[key]);
    }
    let other = GgufWriter::llama().set("general.architecture", "mamba\n2");
    assert_refused(other.model(), Unsupported, &["architecture mamba 2", "llama"]);
}

#[test]
fn impossible_settings_are_refused_by_name() {
    let cases: [(_, Field); 6] = [
        ("llama.attention.head_count", 0.into()),
        ("llama.attention.head_count_kv", 3.into()),
        ("llama.embedding_length", "wide".into()),
        ("llama.rope.freq_base", f32::NAN.into()),
        ("llama.block_count", u32::MAX.into()),
        ("general.alignment", 24.into()),
    ];
    for (key, value) in cases {
        assert_refused(GgufWriter::llama().set(key, value).model(), Invalid, &[key]);
    }
    let without_count = GgufWriter::llama().without("llama.block_count");
    assert_refused(without_count.model(), Invalid, &["llama.block_count is missing"]);
}

#[test]
fn missing_misshapen_and_leftover_tensors_are_named() {
    assert_refused(GgufWriter::llama().without(KEY).model(), Invalid, &[KEY, "missing"]);
    let narrow = GgufWriter::llama().f32_tensor(KEY, &[32, WIDTH]);
    assert_refused(narrow.model(), Invalid, &[KEY, "[32, 64]", "[64, 64]"]);
    let biased = GgufWriter::llama().f32_tensor("blk.0.attn_k.bias", &[WIDTH]);
    assert_refused(biased.model(), Unsupported, &["blk.0.attn_k.bias"]);
    let endless = GgufWriter::llama().set("llama.block_count", 2_000_000_000);
    assert_refused(endless.model(), Invalid, &["blk.1.attn_norm.weight"]);
    let overflowing = GgufWriter::llama().tensor(KEY, &[1 << 62, WIDTH], 0, 32);
    assert_refused(overflowing.model(), Invalid, &[KEY, "shape"]);
}

#[test]
fn a_forks_type_id_is_blamed_on_the_tensor_that_has_it() {
    let with = |name, type_id, len| {
        GgufWriter::llama().tensor(name, &[WIDTH, WIDTH], type_id, len).model()
    };
    assert_refused(with(KEY, 200, 2048), Unsupported, &[KEY, "type id 200", "Q4_K"]);
    assert_refused(with(KEY, 35, 2048), Unsupported, &[KEY, "type id 35 (TQ2_0)"]);
    // A known id, Q4_0, whose data should be 2,304 bytes.
    assert!(with(KEY, 2, 2304).is_ok());
    for len in [2048, 2560] {
        assert_refused(with(KEY, 2, len), Invalid, &[KEY, "type id 2 ", "fork"]);
        assert_refused(
            with("zzz.last.weight", 2, len),
            Invalid,
            &["zzz.last.weight", "type id 2 "],
        );
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let bytes = GgufWriter::llama().bytes();
    for len in [0]
        .into_iter()
        .chain(4..1200)
        .chain((1200..bytes.len()).step_by(4999))
        .chain([bytes.len() - 1])
    {
        let result = open_bytes(&bytes[..len]).and_then(|files| files.model());
        assert_refused(result, Invalid, &["test.gguf", "truncated"]);
    }
}

#[test]
fn huge_counts_are_refused_before_allocating() {
    // The tensor count, the metadata count and the first key's length.
    for position in [8, 16, 24] {
        let mut bytes = GgufWriter::llama().bytes();
        bytes[position..position + 8].copy_from_slice(&(1u64 << 60).to_le_bytes());
        assert_refused(open_bytes(&bytes[..1024]), Invalid, &["1152921504606846976"]);
    }
}

#[test]
fn counts_that_the_file_bears_out_have_limits_too() {
    let keys = (0..1 << 16).fold(GgufWriter::llama(), |file, key| file.set(&key.to_string(), true));
    assert_refused(keys.model(), Unsupported, &["metadata entries", "65536"]);

    let mut bytes = GgufWriter::default().set("flags", vec![true]).bytes();
    bytes[45..53].copy_from_slice(&(1u64 << 23).to_le_bytes());
    bytes.resize(1 << 24, 0);
    assert_refused(open_bytes(&bytes), Unsupported, &["8388608 values for flags", "4194304"]);

    let long_token = GgufWriter::default()
        .set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.tokens", vec!["<unk>", "<s>", &"a".repeat(4097)])
        .set("tokenizer.ggml.scores", vec![0.0; 3]);
    assert_refused(long_token.tokenizer(), Unsupported, &["token 2", "4096"]);
}

#[test]
fn a_models_name_cannot_drive_the_terminal() {
    let model = GgufWriter::llama().set("general.name", "a\x1b[2J\nb").model().unwrap();
    assert_eq!(model.name, "a [2J b");
}

#[test]
fn the_fuzz_targets_seeds_load_in_full() {
    let seeds = fuzz_check::seeds(&tiny_llama(".."));
    assert!(seeds.len() > 10);
    for seed in seeds {
        fuzz_check::check(&seed).unwrap();
    }
}

#[test]
fn no_corrupt_header_byte_causes_a_panic() {
    let writer = GgufWriter::llama()
        .set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.tokens", vec!["<unk>", "<s>", "</s>", "a", "aa"])
        .set("tokenizer.ggml.scores", vec![0.0; 5]);
    let mut bytes = writer.bytes();
    let header_len = bytes.iter().rposition(|&byte| byte != 0).unwrap() + 8;
    let mut refusals = 0;
    for position in 0..header_len {
        for flip in [0x01, 0x80] {
            bytes[position] ^= flip;
            let errors = match open_bytes(&bytes) {
                Ok(files) => vec![files.model().err(), files.tokenizer().err()],
                Err(error) => vec![Some(error)],
            };
            for error in errors.into_iter().flatten() {
                assert!(!error.to_string().contains('\n'), "{error}");
                refusals += 1;
            }
            bytes[position] ^= flip;
        }
    }
    assert!(refusals > header_len);
}

#[test]
fn things_that_are_not_models_are_recognised() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n";
    assert_refused(open_bytes(pointer), Invalid, &["Git LFS", "git lfs pull"]);
    for (saved, words) in [
        (&b"\n<!DOCTYPE html>\n"[..], ["web page", "/resolve/"]),
        (b"Found. Redirecting to https://", ["redirection", "-L"]),
        (b"Access to model mill/quern is restricted.", ["gated", "token"]),
        (b"PK\x03\x04", ["not a GGUF", "PK\\x03"]),
    ] {
        assert_refused(open_bytes(saved), Invalid, &words);
    }
    assert_refused(open_bytes(b"GGUF\0\0\0\x03"), Unsupported, &["big-endian"]);
    assert_refused(open_bytes(b"GGUF\x01\0\0\0"), Unsupported, &["version 1"]);
    assert_refused(ModelFiles::open("no/such.gguf"), Io, &["no/such.gguf", "no such file"]);
    assert_refused(ModelFiles::open(TempDir::new().unwrap()), Io, &["holds no model"]);
}

#[test]
fn an_unfinished_download_is_named() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("quern.gguf.part"), "GGUF").unwrap();
    assert_refused(ModelFiles::open(&folder), Io, &["quern.gguf.part has not finished"]);
    #[cfg(unix)]
    {
        let link = folder.path().join("quern.gguf");
        std::os::unix::fs::symlink("blobs/0", &link).unwrap();
        assert_refused(ModelFiles::open(link), Io, &["quern.gguf", "links to a missing file"]);
    }
}

#[test]
fn a_split_model_needs_every_part_under_its_own_name() {
    let folder = TempDir::new().unwrap();
    let copy = |part: usize, name| {
        let path = folder.path().join(name);
        fs::write(&path, fs::read(tiny_llama(GGUF_PARTS[part])).unwrap()).unwrap();
        path
    };
    let first = copy(0, GGUF_PARTS[0]);
    assert_refused(load(&first), Io, &[GGUF_PARTS[1], "part 2 of 2", "missing"]);
    copy(0, GGUF_PARTS[1]);
    assert_refused(load(&first), Invalid, &[GGUF_PARTS[1], "part 2 of 2"]);
    assert_refused(load(copy(0, "renamed.gguf")), Invalid, &["renamed.gguf", "one of 2 parts"]);
    assert_refused(load(folder.path()), Io, &["several models", "renamed.gguf", GGUF_PARTS[0]]);
}
