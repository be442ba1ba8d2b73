//! The tokenizer in a Hugging Face folder.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Folder, Json, json, steps};
use crate::error::{Error, ErrorKind, Result};
use crate::settings::Settings;
use crate::tokenizer::{Definition, Edges, Merges, Spelling, Step, Token, TokenKind};
use crate::{Tokenizer, disk};

pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// How many ids may have no token. It bounds what one huge id can make us allocate.
const MAX_UNUSED_IDS: usize = 1 << 16;
/// The most tokens that go around a text. Real tokenizers add one or two.
const MAX_SURROUNDING: usize = 64;

/// A string that borrows from the file unless it has escapes.
#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// The fields of an object, unparsed. The vocabulary and merges are megabytes each, and would
/// take many times that as a tree of values.
type RawFields<'a> = HashMap<String, &'a RawValue>;

pub(crate) fn tokenizer(folder: &Folder) -> Result<Tokenizer> {
    let path = &folder.path.join("tokenizer.json");
    let Some(text) = disk::read_text(path)? else {
        let cause = "tokenizer.json is missing, so the model cannot read or write text";
        let advice =
            "download it, or have transformers write it with AutoTokenizer's save_pretrained";
        return Err(Error::new(ErrorKind::NoVocabulary, &folder.path, cause, advice));
    };
    let mut fields: RawFields = json::parse(path, &text)?;
    let mut model_fields: RawFields = json::parse(path, take(path, &mut fields, "model")?)?;
    let vocabulary = take(path, &mut model_fields, "vocab");
    let merges = take(path, &mut model_fields, "merges");
    let (file, model) = (parse_rest(path, fields)?, parse_rest(path, model_fields)?);
    check_is_plain_bpe(&model)?;

    let steps = steps::read(&file)?;
    let is_byte_level = steps.iter().any(|step| matches!(step, Step::SpellBytes));
    let spelling = if is_byte_level { Spelling::ByteLevel } else { Spelling::SentencePiece };
    let tokens = tokens(folder, &file, json::parse(path, vocabulary?)?)?;
    let mut definition = Definition::new(tokens, spelling, parse_merges(path, merges?)?);
    definition.steps = steps;
    definition.whole_words = model.flag("ignore_merges")? == Some(true);
    definition.byte_fallback = model.flag("byte_fallback")? == Some(true);
    definition.unknown = model.text("unk_token")?.and_then(|spelling| definition.find(spelling));
    read_post_processor(&file, &mut definition)?;
    read_special_tokens(folder, &mut definition)?;
    Tokenizer::new(path, definition)
}

fn take<'a>(path: &Path, fields: &mut RawFields<'a>, key: &str) -> Result<&'a str> {
    fields
        .remove(key)
        .map(RawValue::get)
        .ok_or_else(|| Error::invalid(path, format!("{key} is missing")))
}

fn parse_rest(path: &Path, fields: RawFields) -> Result<Json> {
    let parsed = fields.into_iter().map(|(key, raw)| Ok((key, json::parse(path, raw.get())?)));
    Ok(Json::new(path, parsed.collect::<Result<Map<_, _>>>()?))
}

fn check_is_plain_bpe(model: &Json) -> Result<()> {
    // The oldest files leave the type out.
    if let Some(other) = model.text("type")?.filter(|&name| name != "BPE") {
        return Err(Error::unsupported(
            model.path(),
            format!("a {other} tokenizer"),
            "a BPE tokenizer",
        ));
    }
    for key in ["continuing_subword_prefix", "end_of_word_suffix"] {
        if let Some(affix) = model.text(key)?.filter(|affix| !affix.is_empty()) {
            return Err(model.unsupported(key, affix, "null"));
        }
    }
    model.refuse_unless("dropout", 0.0)
}

fn tokens<'a>(
    folder: &Folder,
    file: &Json,
    vocabulary: HashMap<Text<'a>, u32>,
) -> Result<Vec<Token<'a>>> {
    // Of two tokens with one id, the later stays.
    let mut listed = added_by_config(folder)?;
    listed.extend(
        vocabulary
            .into_iter()
            .map(|(text, id)| (u64::from(id), Token::new(text.0, TokenKind::Normal))),
    );
    if file.value("added_tokens").is_some() {
        for added in file.required_objects("added_tokens")? {
            let id = added.integer("id")?.ok_or_else(|| added.missing("id"))?;
            listed.push((id, added_token(&added)?));
        }
    }

    let last_id = listed.iter().map(|(id, _)| *id).max().unwrap_or(0);
    if last_id >= (listed.len() + MAX_UNUSED_IDS) as u64 {
        let cause = format!("a token has id {last_id}, but there are only {} tokens", listed.len());
        return Err(Error::invalid(file.path(), cause));
    }
    let mut tokens = vec![Token::new("".into(), TokenKind::Unused); last_id as usize + 1];
    for (id, token) in listed {
        tokens[id as usize] = token;
    }
    Ok(tokens)
}

/// transformers adds these to `tokenizer.json`'s tokens, and some folders have them nowhere else.
fn added_by_config<'a>(folder: &Folder) -> Result<Vec<(u64, Token<'a>)>> {
    let config = folder.json(TOKENIZER_CONFIG)?;
    let by_id = config.map(|config| config.object("added_tokens_decoder")).transpose()?;
    let Some(by_id) = by_id.flatten() else {
        return Ok(Vec::new());
    };
    let token = |key| {
        let added = by_id.object(key)?.ok_or_else(|| by_id.missing(key))?;
        let id = key.parse().map_err(|_| by_id.bad_value(key, "not", "named by a token id"))?;
        Ok((id, added_token(&added)?))
    };
    by_id.keys().map(token).collect()
}

fn added_token<'a>(added: &Json) -> Result<Token<'a>> {
    let is_set = |key| added.flag(key).map(|flag| flag == Some(true));
    let kind = if is_set("special")? { TokenKind::Control } else { TokenKind::Added };
    let mut token = Token::new(added.required_text("content")?.to_owned().into(), kind);
    token.edges = Edges {
        strips_left: is_set("lstrip")?,
        strips_right: is_set("rstrip")?,
        whole_word: is_set("single_word")?,
    };
    Ok(token)
}

/// Older files write a merge as `"a b"`, and newer ones as `["a", "b"]`.
fn parse_merges<'a>(path: &Path, text: &'a str) -> Result<Merges<'a>> {
    let Ok(joined) = serde_json::from_str::<Vec<Text>>(text) else {
        let pairs: Vec<(Text, Text)> = json::parse(path, text)?;
        return Ok(Merges::Listed(
            pairs.into_iter().map(|(left, right)| (left.0, right.0)).collect(),
        ));
    };
    // Some converters copy the first line of merges.txt too.
    let joined = joined.into_iter().skip_while(|Text(merge)| merge.starts_with("#version"));
    let pairs = joined.map(|Text(merge)| {
        let pair = match &merge {
            Cow::Borrowed(merge) => {
                merge.split_once(' ').map(|(left, right)| (left.into(), right.into()))
            }
            Cow::Owned(merge) => merge
                .split_once(' ')
                .map(|(left, right)| (left.to_owned().into(), right.to_owned().into())),
        };
        pair.ok_or_else(|| Error::invalid(path, format!("merge {merge:?} is not a pair of tokens")))
    });
    pairs.collect::<Result<_>>().map(Merges::Listed)
}

/// Finds the tokens that go around a text.
fn read_post_processor(file: &Json, definition: &mut Definition) -> Result<()> {
    let Some(processor) = file.object("post_processor")? else {
        return Ok(());
    };
    for processor in steps::flatten(processor, "processors")? {
        match processor.required_text("type")? {
            // It adjusts character offsets only.
            "ByteLevel" => continue,
            "TemplateProcessing" => {}
            other => {
                return Err(processor.unsupported(
                    "type",
                    other,
                    "ByteLevel or TemplateProcessing",
                ));
            }
        }
        let known = processor
            .object("special_tokens")?
            .ok_or_else(|| processor.missing("special_tokens"))?;
        let mut side = &mut definition.prefix;
        let too_long =
            |len| processor.bad_value("single", len, format!("at most {MAX_SURROUNDING} tokens"));
        let items = processor.required_objects("single")?;
        if items.len() > MAX_SURROUNDING {
            return Err(too_long(items.len()));
        }
        for item in items {
            match item.object("SpecialToken")? {
                Some(token) => {
                    let name = token.required_text("id")?;
                    side.extend(
                        known.object(name)?.ok_or_else(|| known.missing(name))?.ids("ids")?,
                    );
                    if side.len() > MAX_SURROUNDING {
                        return Err(too_long(side.len()));
                    }
                }
                None => side = &mut definition.suffix,
            }
        }
    }
    Ok(())
}

/// Reads what the files beside `tokenizer.json` say about starting and ending a text.
fn read_special_tokens(folder: &Folder, definition: &mut Definition) -> Result<()> {
    let find = |key| {
        Ok::<_, Error>(special_token(folder, key)?.and_then(|spelling| definition.find(&spelling)))
    };
    let (mut bos, eos) = (find("bos_token")?, find("eos_token")?);
    definition.eos = eos;
    definition.ends.extend(eos);
    for name in ["generation_config.json", "config.json"] {
        if let Some(config) = folder.json(name)? {
            definition.ends.extend(config.ids("eos_token_id")?);
            definition.suppressed.extend(config.ids("suppress_tokens")?);
            bos = bos.or(config.ids("bos_token_id")?.first().copied());
        }
    }
    definition.bos = bos.or(definition.prefix.first().copied());

    if let Some(config) = folder.json(TOKENIZER_CONFIG)? {
        if let Some(add_bos) = config.flag("add_bos_token")? {
            definition.prefix = definition.bos.filter(|_| add_bos).into_iter().collect();
        }
        if let Some(add_eos) = config.flag("add_eos_token")? {
            definition.suffix = eos.filter(|_| add_eos).into_iter().collect();
        }
    }
    Ok(())
}

/// The spelling of the token with a role such as `bos_token`, written as a string or an object.
pub(super) fn special_token(folder: &Folder, key: &str) -> Result<Option<String>> {
    for name in [TOKENIZER_CONFIG, "special_tokens_map.json"] {
        let Some(config) = folder.json(name)? else { continue };
        if let Some(Value::String(spelling)) = config.value(key) {
            return Ok(Some(spelling.clone()));
        }
        if let Some(token) = config.object(key)? {
            return Ok(Some(token.required_text("content")?.to_owned()));
        }
    }
    Ok(None)
}
