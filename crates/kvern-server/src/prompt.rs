//! Prompts as llama-server takes them: text, token ids, a mixture, or a list of any of these.

use kvern::EncodeOptions;
use kvern::model::TooLong;

use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::{Field, Kind};

/// For a text that need not fit the context: one for each byte of the largest body.
pub const MAX_COUNTED_TOKENS: usize = 16 << 20;

/// How many tokens of a prompt to read before giving up. Clients trim a prompt by the length that
/// the error gives, so one that is not far past the context is still counted exactly.
pub fn max_tokens(app: &App) -> usize {
    app.context.saturating_mul(2)
}

/// The error for a prompt in `field` that was not read to its end.
pub fn too_long(app: &App, field: &str, cause: TooLong) -> ApiError {
    match cause {
        TooLong::Tokens => app.too_long(max_tokens(app) + 1, false),
        other => ApiError::field(field, format!("cannot be tokenized: {other}")),
    }
}

/// An array is one prompt if it holds a token id, and otherwise a list of at most `most`.
pub fn list<'a>(field: &Field<'a>, most: usize) -> Result<Vec<Field<'a>>> {
    let Ok(items) = field.items() else { return Ok(vec![field.clone()]) };
    let count = items.map(|item| (item.kind() != Kind::Number).then_some(1)).sum::<Option<usize>>();
    match count {
        None | Some(0) => Ok(vec![field.clone()]),
        Some(count) if count > most => {
            Err(field.error(format!("asks for {count} texts, and one request may have {most}")))
        }
        Some(_) => Ok(field.items()?.collect()),
    }
}

/// Refuses more texts than could ever be queued at once.
pub fn check_count(app: &App, texts: usize) -> Result<()> {
    match app.capacity() {
        capacity if texts > capacity => {
            let fault = format!("asks for {texts} texts, and slots and queue hold {capacity}");
            Err(ApiError::field("prompt", fault))
        }
        _ => Ok(()),
    }
}

/// One prompt of a [`list`].
pub fn read(app: &App, field: &Field<'_>) -> Result<Vec<u32>> {
    let options = EncodeOptions::default().add_special(true).parse_special(true);
    let tokens =
        tokens(app, field, options, max_tokens(app), |cause| too_long(app, "prompt", cause))?;
    if tokens.is_empty() { Err(field.error("is empty")) } else { Ok(tokens) }
}

/// Reads up to `limit` tokens. Only a text that comes first gets the special tokens of `options`.
pub fn tokens(
    app: &App,
    field: &Field<'_>,
    mut options: EncodeOptions,
    limit: usize,
    too_long: impl Fn(TooLong) -> ApiError,
) -> Result<Vec<u32>> {
    let encode = |field: &Field<'_>, options, limit| {
        app.model.tokenizer.encode_within(&field.text()?, options, limit).map_err(&too_long)
    };
    match field.kind() {
        Kind::String => encode(field, options, limit),
        Kind::Array => {
            let mut tokens = Vec::new();
            for item in field.items()? {
                match item.kind() {
                    Kind::String => tokens.extend(encode(&item, options, limit - tokens.len())?),
                    Kind::Number if tokens.len() == limit => return Err(too_long(TooLong::Tokens)),
                    Kind::Number => tokens.push(token(app, &item)?),
                    _ => return Err(item.expected("a string or a token id")),
                }
                options = options.add_special(false);
            }
            Ok(tokens)
        }
        // llama-server's form for a prompt that may have images.
        Kind::Object if field.object()?.get("prompt_string").is_some() => {
            let object = field.object()?;
            if let Some(images) = object.get("multimodal_data").filter(|it| it.json() != "[]") {
                return Err(images.error("is not supported, since only text is: leave it out"));
            }
            encode(&object.require("prompt_string")?, options, limit)
        }
        _ => Err(field.expected("a string, or an array of strings and token ids")),
    }
}

pub fn token(app: &App, field: &Field<'_>) -> Result<u32> {
    Ok(field.within(0, app.model.vocab_size - 1)? as u32)
}
