//! Encoding and decoding, on vocabularies small enough to work out by eye.

use std::sync::LazyLock;

use kvern_model::ErrorKind::{Invalid, Unsupported};
use kvern_model::{EncodeOptions, StreamDecoder, Tokenizer, TooLong};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::gguf_writer::GgufWriter;
use crate::support::{HfCopy, assert_refused, both_formats, parsed, plain};

static TINY: LazyLock<[Tokenizer; 2]> =
    LazyLock::new(|| both_formats().map(|files| files.tokenizer().unwrap()));

/// Control tokens, then merged tokens from the highest score down, then characters and bytes.
const PIECES: [&str; 15] = [
    "<unk>", "<s>", "</s>", "bc", "ab", "▁a", "▁▁", "c▁", "<tool>", "▁", "a", "b", "c", "<0xC3>",
    "<0xA9>",
];

fn sentencepiece_gguf() -> GgufWriter {
    GgufWriter::default()
        .set("general.architecture", "anything")
        .set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.tokens", PIECES.to_vec())
        .set("tokenizer.ggml.scores", (0..PIECES.len()).map(|id| -(id as f32)).collect::<Vec<_>>())
        .set("tokenizer.ggml.token_type", vec![2, 3, 3, 1, 1, 1, 1, 1, 4, 1, 1, 1, 1, 6, 6])
}

/// The same vocabulary as a `tokenizer.json`, with `pipeline` saying how it marks spaces.
fn sentencepiece_json(pipeline: Value) -> Tokenizer {
    let added =
        [0, 1, 2, 8].map(|id| json!({ "id": id, "content": PIECES[id], "special": id < 3 }));
    let vocab: Value = PIECES.iter().zip(0..).map(|(&piece, id)| (piece, id)).collect();
    let merges = ["b c", "a b", "▁ a", "▁ ▁", "c ▁"];
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "<unk>", "byte_fallback": true });
    let file = json!({ "model": model, "added_tokens": added }).to_string();
    HfCopy::new()
        .write("tokenizer.json", file)
        .set("tokenizer.json", pipeline)
        .open()
        .tokenizer()
        .unwrap()
}

fn pieces(ids: Vec<u32>) -> String {
    ids.into_iter().map(|id| PIECES[id as usize]).collect::<Vec<_>>().join(" ")
}

#[test]
fn sentencepiece_merges_by_score_in_both_formats() {
    let normalizers = json!([
        { "type": "Prepend", "prepend": "▁" },
        { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ]);
    let from_json = sentencepiece_json(
        json!({ "normalizer": { "type": "Sequence", "normalizers": normalizers } }),
    );
    for tokenizer in [sentencepiece_gguf().tokenizer().unwrap(), from_json] {
        assert_eq!(pieces(plain(&tokenizer, "abc")), "▁a bc");
        assert_eq!(pieces(plain(&tokenizer, "ab c b   ")), "▁ ab ▁ c▁ b ▁▁ ▁");
        assert_eq!(pieces(plain(&tokenizer, "éz")), "▁ <0xC3> <0xA9> <unk>");
        assert_eq!(pieces(plain(&tokenizer, "<tool></s>")), "<tool> ▁ <unk> <unk> <unk> <unk>");
        assert_eq!(pieces(parsed(&tokenizer, "a</s>a")), "▁a </s> ▁a");
        assert_eq!(plain(&tokenizer, ""), [0; 0]);
        assert_eq!(tokenizer.decode(&plain(&tokenizer, " a é")), " a é");
    }
}

#[test]
fn metaspace_prepends_as_its_scheme_says() {
    for (scheme, expected) in
        [("always", "▁a </s> ▁a"), ("first", "▁a </s> a"), ("never", "a </s> a")]
    {
        let metaspace = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
        let tokenizer = sentencepiece_json(json!({ "pre_tokenizer": metaspace }));
        assert_eq!(pieces(parsed(&tokenizer, "a</s>a")), expected);
        assert_eq!(pieces(parsed(&tokenizer, " a")), "▁a");
    }
}

#[test]
fn added_tokens_honour_their_edges() {
    let tokenizer = sentencepiece_json(json!({
        "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "never" },
        "added_tokens": [
            { "id": 1, "content": "<s>", "lstrip": true },
            { "id": 2, "content": "</s>", "rstrip": true },
            { "id": 7, "content": "c▁", "single_word": true },
        ],
    }));
    assert_eq!(pieces(plain(&tokenizer, "b  <s> b </s>\n b")), "b <s> ▁ b ▁ </s> b");
    assert_eq!(pieces(plain(&tokenizer, "ac▁ c▁")), "a c ▁ ▁ c▁");
}

#[test]
fn special_tokens_are_added_and_parsed_only_on_request() {
    for tokenizer in &*TINY {
        assert_eq!(parsed(tokenizer, "<|turn|><|over|>"), [2, 3]);
        let as_text = plain(tokenizer, "<|turn|><|over|>");
        assert!(as_text.iter().all(|&id| !tokenizer.is_control(id)));
        assert_eq!(tokenizer.decode(&as_text), "<|turn|><|over|>");
        assert_eq!(
            (tokenizer.token_bytes(3), tokenizer.decode(&[3]).as_str()),
            (&b"<|over|>"[..], "")
        );
        assert_eq!(
            (tokenizer.token_bytes(320), tokenizer.token_bytes(u32::MAX)),
            (&[][..], &[][..])
        );
    }
    let wrap = |writer: GgufWriter| {
        pieces(writer.tokenizer().unwrap().encode("a", EncodeOptions::default().add_special(true)))
    };
    assert_eq!(wrap(sentencepiece_gguf()), "<s> ▁a");
    let flipped = sentencepiece_gguf()
        .set("tokenizer.ggml.add_bos_token", false)
        .set("tokenizer.ggml.add_eos_token", true);
    assert_eq!(wrap(flipped.set("tokenizer.ggml.add_space_prefix", false)), "a </s>");
}

#[test]
fn a_stream_holds_back_incomplete_characters_and_replaces_invalid_bytes() {
    let tokenizer = sentencepiece_gguf().tokenizer().unwrap();
    let (space_a, lead, trail) = (5, 13, 14);
    let mut stream = StreamDecoder::new(&tokenizer);
    let chunks = [1, space_a, space_a, lead, trail, trail, lead, space_a, lead]
        .map(|id| stream.push(id).to_owned());
    assert_eq!(chunks, ["", "a", " a", "", "é", "\u{fffd}", "", "\u{fffd} a", ""]);
    assert_eq!([stream.finish(), stream.finish()], ["\u{fffd}", ""]);
    assert_eq!(StreamDecoder::continuing(&tokenizer).push(space_a), " a");
}

/// Backtracking regex engines give up near a million steps, and split the rest wrongly.
#[test]
fn very_long_runs_are_split_as_short_ones_are() {
    const RUN: usize = 1_200_000;
    let tokenizer = GgufWriter::default()
        .set("tokenizer.ggml.model", "gpt2")
        .set("tokenizer.ggml.pre", "qwen2")
        .set("tokenizer.ggml.tokens", vec!["Ġ", "Ċ", "a", "ĠĠ", "ĊĊ", "aa", "Ġa"])
        .set("tokenizer.ggml.merges", vec!["Ġ Ġ", "Ċ Ċ", "a a", "Ġ a"])
        .tokenizer()
        .unwrap();
    let assert_ids = |text: String, repeated, ending: &[u32]| {
        let ids = plain(&tokenizer, &text);
        assert_eq!(&ids[RUN / 2 - 1..], ending);
        assert!(ids[..RUN / 2 - 1].iter().all(|&id| id == repeated));
    };
    assert_ids(" ".repeat(RUN) + "a", 3, &[0, 6]);
    assert_ids("\n".repeat(RUN) + " a", 4, &[4, 6]);
    assert_ids("a".repeat(RUN) + " a", 5, &[5, 6]);
    assert_ids(" a".repeat(RUN / 2), 6, &[6]);
}

#[test]
fn a_long_text_is_cut_only_where_no_token_spans() {
    let tokenizer = sentencepiece_gguf().tokenizer().unwrap();
    // No token holds "ca", so each "abc" merges by itself wherever the cuts fall.
    let expected = format!("▁a bc{}", " a bc".repeat(99));
    assert_eq!(pieces(plain(&tokenizer, &"abc".repeat(100))), expected);
    // This is one piece, and far longer than a word may be.
    let long = tokenizer.encode_within(&"abc".repeat(200_000), Default::default(), usize::MAX);
    assert_eq!(long.unwrap().len(), 400_000);
}

#[test]
fn encoding_within_a_limit_stops_at_the_first_that_is_passed() {
    let tokenizer = sentencepiece_gguf().tokenizer().unwrap();
    let options = EncodeOptions::default().add_special(true).parse_special(true);
    let text = "abc</s> ab c".repeat(20);
    let ids = tokenizer.encode(&text, options);
    assert_eq!(tokenizer.encode_within(&text, options, ids.len()).as_ref(), Ok(&ids));
    assert_eq!(tokenizer.encode_within(&text, options, ids.len() - 1), Err(TooLong::Tokens));

    // The word at the end is reached only if the tokens before it fit.
    let text = text + &" ".repeat(300_000);
    assert_eq!(tokenizer.encode_within(&text, options, 50), Err(TooLong::Tokens));
    assert_eq!(tokenizer.encode_within(&text, options, usize::MAX), Err(TooLong::Word));
}

#[test]
fn unsupported_and_broken_tokenizers_are_refused_by_name() {
    let gguf = |key, value: &str| sentencepiece_gguf().set(key, value);
    assert_refused(gguf("tokenizer.ggml.model", "bert").tokenizer(), Unsupported, &["bert"]);
    let unknown_pre = gguf("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", "novel");
    assert_refused(unknown_pre.tokenizer(), Unsupported, &["novel", "llama-bpe"]);
    assert_refused(
        sentencepiece_gguf().set("tokenizer.ggml.bos_token_id", 99).tokenizer(),
        Invalid,
        &["99"],
    );
    assert_refused(
        sentencepiece_gguf().set("tokenizer.ggml.scores", vec![0.0]).tokenizer(),
        Invalid,
        &["scores"],
    );

    let split =
        |regex| json!({ "pre_tokenizer": { "type": "Split", "pattern": { "Regex": regex } } });
    let cases = [
        (json!({ "model": { "type": "Unigram", "vocab": [] } }), Unsupported, "Unigram"),
        (
            json!({ "normalizer": { "type": "Lowercase" } }),
            Unsupported,
            "normalizer.type = Lowercase",
        ),
        (json!({ "post_processor": { "type": "BertProcessing" } }), Unsupported, "BertProcessing"),
        (split(r"\d(?=\d)"), Unsupported, "look-around"),
        (split(r" ?+\w"), Unsupported, "possessive"),
        (
            json!({ "added_tokens": [{ "id": 4_000_000_000u32, "content": "x" }] }),
            Invalid,
            "4000000000",
        ),
        (json!({ "model": { "vocab": { "a": 0 }, "merges": ["a q"] } }), Invalid, "\"q\""),
    ];
    for (fields, kind, name) in cases {
        let copy = HfCopy::new().set("tokenizer.json", fields);
        assert_refused(copy.open().tokenizer(), kind, &["tokenizer.json", name]);
    }
}

proptest! {
    #[test]
    fn any_text_round_trips_alike_in_both_formats(text in r"(\PC|\s|the|stone| ){0,40}") {
        let [gguf, hf] = &*TINY;
        let ids = plain(gguf, &text);
        prop_assert_eq!(&ids, &plain(hf, &text));
        prop_assert_eq!(gguf.decode(&ids), text);
    }

    #[test]
    fn any_tokens_decode_as_their_bytes_do(ids in prop::collection::vec(4..260u32, 0..40)) {
        let bytes: Vec<_> = ids.iter().flat_map(|&id| TINY[0].token_bytes(id)).copied().collect();
        prop_assert_eq!(TINY[0].decode(&ids), String::from_utf8_lossy(&bytes));
    }
}
