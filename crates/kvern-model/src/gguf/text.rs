//! The tokenizer and chat template in a GGUF file's metadata.

use super::Metadata;
use super::pre_tokenizers::{PRE_TOKENIZERS, PreTokenizer};
use crate::error::{Error, ErrorKind, Result};
use crate::settings::Settings;
use crate::tokenizer::{Definition, Merges, Pattern, Prepend, Spelling, Step, Token, TokenKind};
use crate::{ChatTemplate, InfillTokens, Tokenizer};

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const MERGES: &str = "tokenizer.ggml.merges";
const SCORES: &str = "tokenizer.ggml.scores";

pub(crate) fn tokenizer(metadata: &Metadata) -> Result<Tokenizer> {
    let (mut definition, add_bos) = match metadata.text(MODEL)? {
        Some("gpt2") => {
            let pre_tokenizer = pre_tokenizer(metadata)?;
            (byte_level(metadata, pre_tokenizer)?, pre_tokenizer.add_bos)
        }
        Some("llama") => (sentencepiece(metadata)?, true),
        Some("gemma4") => (sentencepiece_with_merges(metadata)?, true),
        None | Some("none" | "no_vocab") => {
            let cause = "the model has no vocabulary, so it cannot read or write text";
            let advice = "use it for benchmarks only, or convert it again with its tokenizer";
            return Err(Error::new(ErrorKind::NoVocabulary, metadata.path(), cause, advice));
        }
        Some(other) => return Err(metadata.unsupported(MODEL, other, "gpt2, llama or gemma4")),
    };

    let eos = special_id(metadata, "eos")?;
    definition.eos = eos;
    definition.bos = special_id(metadata, "bos")?;
    // Older files have other keys for the first three.
    let infill_id =
        |role, old| Ok::<_, Error>(special_id(metadata, role)?.or(special_id(metadata, old)?));
    definition.infill = InfillTokens {
        prefix: infill_id("fim_pre", "prefix")?,
        suffix: infill_id("fim_suf", "suffix")?,
        middle: infill_id("fim_mid", "middle")?,
        padding: special_id(metadata, "fim_pad")?,
        repository: special_id(metadata, "fim_rep")?,
        file: special_id(metadata, "fim_sep")?,
    };
    definition.unknown = special_id(metadata, "unknown")?;
    definition.ends = [eos, special_id(metadata, "eot")?, special_id(metadata, "eom")?]
        .into_iter()
        .flatten()
        .collect();
    definition.suppressed = metadata.ids("tokenizer.ggml.suppress_tokens")?;
    // Gemma 4 needs its BOS token, though early files say otherwise.
    let needs_bos = metadata.text(MODEL)? == Some("gemma4");
    if needs_bos || metadata.flag("tokenizer.ggml.add_bos_token")?.unwrap_or(add_bos) {
        definition
            .prefix
            .push(definition.bos.ok_or_else(|| metadata.missing("tokenizer.ggml.bos_token_id"))?);
    }
    if metadata.flag("tokenizer.ggml.add_eos_token")? == Some(true) {
        definition.suffix.push(eos.ok_or_else(|| metadata.missing("tokenizer.ggml.eos_token_id"))?);
    }
    Tokenizer::new(metadata.path(), definition)
}

pub(crate) fn chat_template(metadata: &Metadata) -> Result<Option<ChatTemplate>> {
    let source = metadata.text("tokenizer.chat_template")?;
    source.map(|source| compile_template(metadata, source)).transpose()
}

pub(crate) fn named_template(metadata: &Metadata, name: &str) -> Result<Option<String>> {
    Ok(metadata.text(&format!("tokenizer.chat_template.{name}"))?.map(str::to_owned))
}

pub(crate) fn compile_template(metadata: &Metadata, source: &str) -> Result<ChatTemplate> {
    let spell = |role| -> Result<Option<String>> {
        let id = special_id(metadata, role)?;
        let token =
            metadata.strings(TOKENS)?.zip(id).and_then(|(mut tokens, id)| tokens.nth(id as usize));
        Ok(token.map(|token| String::from_utf8_lossy(token).into_owned()))
    };
    ChatTemplate::new(metadata.path(), source, spell("bos")?, spell("eos")?)
}

/// The id of the token with this role. SentencePiece has fixed defaults.
fn special_id(metadata: &Metadata, role: &str) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{role}_token_id");
    Ok(match metadata.integer(&key)? {
        // Converters write -1, as an unsigned number, for "none".
        Some(0xffff_ffff) => None,
        Some(id) => Some(id.try_into().map_err(|_| metadata.bad_value(&key, id, "a token id"))?),
        None if metadata.text(MODEL)? == Some("llama") => {
            ["unknown", "bos", "eos"].iter().position(|&name| name == role).map(|id| id as u32)
        }
        None => None,
    })
}

fn pre_tokenizer(metadata: &Metadata) -> Result<&'static PreTokenizer> {
    let name = metadata.text(PRE)?.filter(|name| !name.is_empty()).unwrap_or_else(|| {
        let path = metadata.path().display();
        tracing::warn!(
            "{path}: {PRE} is missing, so text may be split wrongly; use a newer conversion"
        );
        "default"
    });
    PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name)).ok_or_else(|| {
        let known: Vec<_> = PRE_TOKENIZERS.iter().flat_map(|known| known.names).copied().collect();
        metadata.unsupported(PRE, name, format!("one of {}", known.join(", ")))
    })
}

fn listed_merges(metadata: &Metadata) -> Result<Merges<'_>> {
    let merges = metadata.strings(MERGES)?.ok_or_else(|| metadata.missing(MERGES))?.map(|merge| {
        let pair = str::from_utf8(merge).ok().and_then(|merge| merge.split_once(' '));
        let pair = pair.map(|(left, right)| (left.into(), right.into()));
        pair.ok_or_else(|| metadata.bad_value(MERGES, merge.escape_ascii(), "pairs of tokens"))
    });
    merges.collect::<Result<_>>().map(Merges::Listed)
}

fn byte_level<'a>(metadata: &'a Metadata, pre_tokenizer: &PreTokenizer) -> Result<Definition<'a>> {
    let merges = listed_merges(metadata)?;
    let mut definition = Definition::new(tokens(metadata)?, Spelling::ByteLevel, merges);
    for pattern in pre_tokenizer.patterns {
        definition.steps.push(Step::isolate(Pattern::new(metadata.path(), pattern)?));
    }
    definition.steps.push(Step::SpellBytes);
    definition.whole_words = pre_tokenizer.whole_words;
    Ok(definition)
}

fn sentencepiece(metadata: &Metadata) -> Result<Definition<'_>> {
    let tokens = tokens(metadata)?;
    let scores = metadata.numbers(SCORES, tokens.len())?.ok_or_else(|| metadata.missing(SCORES))?;
    let mut definition = Definition::new(tokens, Spelling::SentencePiece, Merges::Scored(scores));
    definition.steps.push(Step::MarkSpaces);
    if metadata.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(true) {
        definition.steps.push(Step::PrependSpace(Prepend::Always));
    }
    definition.byte_fallback = true;
    Ok(definition)
}

/// SentencePiece's spelling, with a list of merges in place of scores.
fn sentencepiece_with_merges(metadata: &Metadata) -> Result<Definition<'_>> {
    let merges = listed_merges(metadata)?;
    let mut definition = Definition::new(tokens(metadata)?, Spelling::SentencePiece, merges);
    definition.steps.push(Step::MarkSpaces);
    definition.byte_fallback = true;
    Ok(definition)
}

fn tokens(metadata: &Metadata) -> Result<Vec<Token<'_>>> {
    let spellings = metadata.strings(TOKENS)?.ok_or_else(|| metadata.missing(TOKENS))?;
    let mut tokens: Vec<_> = spellings
        .map(|spelling| Token::new(String::from_utf8_lossy(spelling), TokenKind::Normal))
        .collect();
    let types = metadata.numbers("tokenizer.ggml.token_type", tokens.len())?.unwrap_or_default();
    for (token, token_type) in tokens.iter_mut().zip(types) {
        token.kind = match token_type as i64 {
            2 | 3 => TokenKind::Control,
            4 => TokenKind::Added,
            5 => TokenKind::Unused,
            // Byte tokens (6) are recognised by their spelling, as they are in tokenizer.json.
            _ => TokenKind::Normal,
        };
    }
    Ok(tokens)
}
