//! GGUF stores only the name of a byte-level vocabulary's pre-tokenizer. This is what each means.

use crate::tokenizer::GPT2_PATTERN;

pub(super) struct PreTokenizer {
    /// Values of `tokenizer.ggml.pre`.
    pub names: &'static [&'static str],
    /// Each pattern splits the pieces that the one before it made.
    pub patterns: &'static [&'static str],
    /// A piece that is in the vocabulary becomes that token, whatever the merges would give.
    pub whole_words: bool,
    /// The default for `tokenizer.ggml.add_bos_token`.
    pub add_bos: bool,
}

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// The cased letters of Unicode 13, less a few ranges such as lower-case Armenian and Georgian.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[\p{LC}&&\p{Age=13.0}&&[^\x{0560}-\x{0588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C88}",
    r"\x{2D00}-\x{2D2D}\x{A790}-\x{AB6F}\x{16E40}-\x{1DFFF}]]+",
);
const DEEPSEEK_PUNCTUATION: &str =
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+";
const DEEPSEEK_CJK: &str = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}]+";
const DEEPSEEK3_CJK: &str = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+";
const DEEPSEEK3: &str = r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const SPARK: &str = r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+";

const fn plain(names: &'static [&'static str], patterns: &'static [&'static str]) -> PreTokenizer {
    PreTokenizer { names, patterns, whole_words: false, add_bos: false }
}

const fn like_llama3(
    names: &'static [&'static str],
    patterns: &'static [&'static str],
) -> PreTokenizer {
    PreTokenizer { names, patterns, whole_words: true, add_bos: true }
}

pub(super) const PRE_TOKENIZERS: &[PreTokenizer] = &[
    like_llama3(
        &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"],
        &[LLAMA3],
    ),
    PreTokenizer {
        names: &["glm4", "glm5"],
        patterns: &[LLAMA3],
        whole_words: true,
        add_bos: false,
    },
    like_llama3(&["tekken"], &[TEKKEN]),
    plain(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    plain(
        &[
            "qwen2",
            "deepseek-r1-qwen",
            "stablelm2",
            "megrez",
            "kormo",
            "f2llmv2",
            "hunyuan",
            "solar-open",
            "grok-2",
        ],
        &[QWEN2],
    ),
    plain(&["qwen35"], &[QWEN35]),
    plain(&["gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"], &[GPT4O]),
    plain(
        &[
            "gpt-2",
            "phi-2",
            "mpt",
            "olmo",
            "gigachat",
            "a.x-4.0",
            "mellum",
            "exaone4",
            "jais",
            "trillion",
            "granite-docling",
        ],
        &[GPT2_PATTERN],
    ),
    plain(
        &[
            "smollm",
            "starcoder",
            "refact",
            "command-r",
            "exaone",
            "minerva-7b",
            "codeshell",
            "mellum2",
        ],
        &[r"\p{N}", GPT2_PATTERN],
    ),
    plain(
        &["deepseek-llm"],
        &[r"[\r\n]", DEEPSEEK_LETTERS, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, r"\p{N}+"],
    ),
    plain(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, r"\p{N}"]),
    plain(
        &["deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"],
        &[r"\p{N}{1,3}", DEEPSEEK3_CJK, DEEPSEEK3],
    ),
    plain(&["spark2_5"], &[r"\p{N}{1,3}", DEEPSEEK3_CJK, SPARK, r"\p{N}"]),
    plain(&["falcon"], &[r"[\p{P}$+<=>^~|`]+", GPT2_PATTERN, "[0-9]{3}"]),
    plain(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2_PATTERN, r"\p{N}+", "[0-9]{3}"]),
];

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Path;

    use proptest::prelude::*;

    use super::PRE_TOKENIZERS;
    use crate::tokenizer::Pattern;

    #[test]
    fn every_pattern_matches_as_it_does_with_real_lookahead() {
        let sources: BTreeSet<_> = PRE_TOKENIZERS.iter().flat_map(|known| known.patterns).collect();
        let engines: Vec<_> = sources
            .into_iter()
            .map(|source| {
                (
                    Pattern::new(Path::new("test"), source).unwrap(),
                    fancy_regex::Regex::new(source).unwrap(),
                )
            })
            .collect();
        proptest!(|(text in "([ \t\r\n\u{a0}\u{3000}]|[aB1'/.é石\u{301}]|'S|'ll|  ){0,30}")| {
            for (ours, backtracking) in &engines {
                let expected: Vec<_> = backtracking.find_iter(&text).map(|found| found.unwrap().range()).collect();
                prop_assert_eq!(ours.matches(&text).collect::<Vec<_>>(), expected, "{}", backtracking);
            }
        });
    }
}
