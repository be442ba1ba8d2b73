//! Translates the normalizer and pre-tokenizer of `tokenizer.json` into steps.

use super::Json;
use crate::error::{Error, Result};
use crate::settings::Settings;
use crate::tokenizer::{GPT2_PATTERN, Matches, Pattern, Prepend, SPACE_MARK, Step};

/// Real tokenizers have fewer than ten. Each step costs a pass over the text and a stack frame.
const MAX_STEPS: usize = 32;

pub(super) fn read(tokenizer: &Json) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    if let Some(normalizer) = tokenizer.object("normalizer")? {
        for normalizer in flatten(normalizer, "normalizers")? {
            steps.push(normalizer_step(&normalizer)?);
        }
    }
    if let Some(pre_tokenizer) = tokenizer.object("pre_tokenizer")? {
        for pre_tokenizer in flatten(pre_tokenizer, "pretokenizers")? {
            push_pre_tokenizer(&pre_tokenizer, &mut steps)?;
        }
    }
    // Each application can double the text.
    if steps.iter().filter(|step| matches!(step, Step::SpellBytes)).count() > 1 {
        return Err(Error::invalid(
            tokenizer.path(),
            "pre_tokenizer applies ByteLevel more than once",
        ));
    }
    Ok(steps)
}

/// The members of a `Sequence`, which lists them under `key`, or else the component itself.
pub(super) fn flatten(component: Json, key: &str) -> Result<Vec<Json>> {
    if component.required_text("type")? != "Sequence" {
        return Ok(vec![component]);
    }
    let mut members = Vec::new();
    for member in component.required_objects(key)? {
        members.extend(flatten(member, key)?);
    }
    if members.len() > MAX_STEPS {
        return Err(component.bad_value(key, members.len(), format!("at most {MAX_STEPS} long")));
    }
    Ok(members)
}

fn normalizer_step(normalizer: &Json) -> Result<Step> {
    match normalizer.required_text("type")? {
        "NFC" => Ok(Step::Nfc),
        "NFKC" => Ok(Step::Nfkc),
        "Prepend" => {
            require_space_mark(normalizer, "prepend")?;
            Ok(Step::PrependSpace(Prepend::Always))
        }
        "Replace" => match pattern_source(normalizer)?.as_str() {
            " " => require_space_mark(normalizer, "content").map(|()| Step::MarkSpaces),
            other => Err(normalizer.unsupported("pattern", other, "a space")),
        },
        other => Err(normalizer.unsupported("type", other, "NFC, NFKC, Prepend or Replace")),
    }
}

fn push_pre_tokenizer(settings: &Json, steps: &mut Vec<Step>) -> Result<()> {
    let pattern = |source: &str| Pattern::new(settings.path(), source);
    match settings.required_text("type")? {
        "Split" => {
            steps.push(Step::Split(pattern(&pattern_source(settings)?)?, split_behavior(settings)?))
        }
        "Punctuation" => {
            steps.push(Step::Split(pattern(r"[\p{P}[:punct:]]")?, split_behavior(settings)?))
        }
        "Digits" => {
            let one_by_one = settings.flag("individual_digits")? == Some(true);
            steps.push(Step::isolate(pattern(if one_by_one { r"\p{N}" } else { r"\p{N}+" })?));
        }
        "ByteLevel" => {
            settings.refuse_flag_unless("add_prefix_space", false)?;
            if settings.flag("use_regex")?.unwrap_or(true) {
                steps.push(Step::isolate(pattern(GPT2_PATTERN)?));
            }
            steps.push(Step::SpellBytes);
        }
        "Metaspace" => {
            require_space_mark(settings, "replacement")?;
            steps.push(Step::MarkSpaces);
            let older_scheme =
                if settings.flag("add_prefix_space")? == Some(false) { "never" } else { "always" };
            match settings.text("prepend_scheme")?.unwrap_or(older_scheme) {
                "always" => steps.push(Step::PrependSpace(Prepend::IfAbsent)),
                "first" => steps.push(Step::PrependSpace(Prepend::IfAbsentAtStart)),
                "never" => {}
                other => {
                    return Err(settings.unsupported(
                        "prepend_scheme",
                        other,
                        "always, first or never",
                    ));
                }
            }
            if settings.flag("split")?.unwrap_or(true) {
                steps.push(Step::Split(pattern(SPACE_MARK)?, Matches::StartPieces));
            }
        }
        other => {
            return Err(settings.unsupported(
                "type",
                other,
                "ByteLevel, Digits, Metaspace, Punctuation or Split",
            ));
        }
    }
    Ok(())
}

fn split_behavior(settings: &Json) -> Result<Matches> {
    let inverted = settings.flag("invert")? == Some(true);
    match (settings.text("behavior")?.unwrap_or("Isolated"), inverted) {
        ("Isolated", _) => Ok(Matches::Isolated),
        ("Removed", true) => Ok(Matches::Only),
        ("Contiguous", false) => Ok(Matches::Grouped),
        ("MergedWithNext", false) => Ok(Matches::StartPieces),
        ("MergedWithPrevious", false) => Ok(Matches::EndPieces),
        (other, _) => Err(settings.unsupported(
            "behavior",
            format!("{other} (invert = {inverted})"),
            "Isolated",
        )),
    }
}

/// The `pattern` field as a regular expression.
fn pattern_source(settings: &Json) -> Result<String> {
    let pattern = settings.object("pattern")?.ok_or_else(|| settings.missing("pattern"))?;
    match pattern.text("String")? {
        Some(literal) => Ok(regex_syntax::escape(literal)),
        None => pattern.required_text("Regex").map(str::to_owned),
    }
}

fn require_space_mark(settings: &Json, key: &str) -> Result<()> {
    match settings.required_text(key)? {
        SPACE_MARK => Ok(()),
        other => Err(settings.unsupported(key, other, SPACE_MARK)),
    }
}
