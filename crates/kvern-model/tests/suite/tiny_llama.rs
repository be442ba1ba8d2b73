//! The fixture that transformers made loads alike from both formats.

use std::fs;

use kvern_formats::{Matrix, RopePairing};
use kvern_model::EncodeOptions;
use safetensors::SafeTensors;

use crate::support::{GGUF_PARTS, attention, both_formats, load, tiny_llama};

fn assert_same(gguf: &Matrix, hf: &Matrix, hf_row: impl Fn(usize) -> usize) {
    assert_eq!((gguf.ty(), gguf.rows(), gguf.cols()), (hf.ty(), hf.rows(), hf.cols()));
    assert!((0..gguf.rows()).all(|row| gguf.row(row) == hf.row(hf_row(row))));
}

#[test]
fn both_formats_describe_the_same_network() {
    let [gguf, hf] = both_formats().map(|files| files.model().unwrap());
    for model in [&gguf, &hf] {
        assert_eq!(
            (model.width, model.vocab_size, model.trained_context, model.layers.len()),
            (96, 320, 1024, 2)
        );
        assert_eq!((model.architecture.as_str(), model.tied_output), ("llama", false));
        let matrices = 96 * (2 * 320 + 2 * (2 * 256 + 2 * 128 + 3 * 128));
        assert_eq!(model.parameters(), matrices + 5 * 96);
        assert_eq!(model.weight_bytes(), 2 * matrices + 4 * 5 * 96);
    }
    let same_row = |row| row;
    assert_same(&gguf.embedding, &hf.embedding, same_row);
    assert_same(&gguf.output, &hf.output, same_row);
    assert_eq!(gguf.output_norm.weight, hf.output_norm.weight);

    for (gguf, hf) in gguf.layers.iter().zip(&hf.layers) {
        let (a, b) = (attention(gguf), attention(hf));
        for attention in [a, b] {
            assert_eq!((attention.heads, attention.kv_heads, attention.head_size), (4, 2, 64));
            assert_eq!((attention.scale, attention.norm.epsilon), (0.125, 1e-5));
        }
        assert_eq!(
            (a.rope.pairing(), b.rope.pairing()),
            (RopePairing::Adjacent, RopePairing::Halves)
        );
        let paired_row = |row: usize| row / 64 * 64 + row % 2 * 32 + row % 64 / 2;
        assert_same(&a.query.matrix, &b.query.matrix, paired_row);
        assert_same(&a.key.matrix, &b.key.matrix, paired_row);
        assert_same(&a.value.matrix, &b.value.matrix, same_row);
        assert_same(&a.output, &b.output, same_row);
        assert_eq!(a.norm.weight, b.norm.weight);

        let (a, b) = (&gguf.feed_forward, &hf.feed_forward);
        assert_same(&a.gate, &b.gate, same_row);
        assert_same(&a.up, &b.up, same_row);
        assert_same(&a.down, &b.down, same_row);
        assert_eq!(a.norm.weight, b.norm.weight);
    }
}

/// The GGUF's divisors are transformers' own frequencies, so they check our scaling formula.
#[test]
fn llama3_rope_scaling_matches_transformers() {
    let [gguf, hf] =
        both_formats().map(|files| attention(&files.model().unwrap().layers[0]).rope.clone());
    assert_eq!((gguf.pairs(), hf.pairs()), (32, 32));
    for (theirs, ours) in gguf.inverse_frequencies().iter().zip(hf.inverse_frequencies()) {
        assert!((ours / theirs - 1.0).abs() < 1e-6, "{ours} and {theirs}");
    }
    let slowest = 10_000f64.powf(-31.0 / 32.0) / 8.0;
    assert!((hf.inverse_frequencies()[31] / slowest - 1.0).abs() < 1e-12);
}

#[test]
fn any_path_into_the_model_opens_it() {
    for name in [GGUF_PARTS[1], "", "hf/model-00002-of-00002.safetensors"] {
        assert_eq!(load(tiny_llama(name)).unwrap().layers.len(), 2, "{name}");
    }
}

#[test]
fn both_tokenizers_give_the_ids_of_the_tokenizers_library() {
    let file = fs::read(tiny_llama("expected.safetensors")).unwrap();
    let (_, header) = SafeTensors::read_metadata(&file).unwrap();
    let text = &header.metadata().as_ref().unwrap()["text"];
    let tokens = SafeTensors::deserialize(&file).unwrap().tensor("tokens").unwrap();
    let expected: Vec<_> =
        tokens.data().as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect();

    for files in both_formats() {
        let tokenizer = files.tokenizer().unwrap();
        assert_eq!(tokenizer.encode(text, EncodeOptions::default().add_special(true)), expected);
        assert_eq!(&tokenizer.decode(&expected), text);
        assert_eq!(
            (tokenizer.vocab_size(), tokenizer.bos(), tokenizer.adds_bos()),
            (320, Some(0), true)
        );
        let ends: Vec<_> = (0..400).filter(|&id| tokenizer.is_end_of_generation(id)).collect();
        assert_eq!(ends, [1, 3]);
    }
}
