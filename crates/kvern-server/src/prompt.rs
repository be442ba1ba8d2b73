//! Prompts as llama-server takes them: text, token ids, a mixture, or a list of any of these.

use kvern::{EncodeOptions, Tokenizer};
use serde_json::Value;

use crate::app::App;
use crate::error::Result;
use crate::field::Field;

/// An array is one prompt if it holds a token id, and otherwise a list of prompts.
pub fn list(app: &App, field: &Field<'_>) -> Result<Vec<Vec<u32>>> {
    let options = EncodeOptions::default().add_special(true).parse_special(true);
    let one = |field: &Field<'_>| {
        let tokens = tokens(app, field, options)?;
        if tokens.is_empty() { Err(field.error("is empty")) } else { Ok(tokens) }
    };
    match field.value.as_array() {
        Some(items) if !items.is_empty() && !items.iter().any(Value::is_number) => {
            field.items()?.map(|item| one(&item)).collect()
        }
        _ => Ok(vec![one(field)?]),
    }
}

/// Only a text that comes first gets the special tokens of `options`.
pub fn tokens(app: &App, field: &Field<'_>, mut options: EncodeOptions) -> Result<Vec<u32>> {
    match field.value {
        Value::String(text) => Ok(app.tokenizer.encode(text, options)),
        Value::Array(_) => {
            let mut tokens = Vec::new();
            for item in field.items()? {
                match item.value {
                    Value::String(text) => tokens.extend(app.tokenizer.encode(text, options)),
                    Value::Number(_) => tokens.push(token(app, &item)?),
                    _ => return Err(item.expected("a string or a token id")),
                }
                options = options.add_special(false);
            }
            Ok(tokens)
        }
        _ => Err(field.expected("a string, or an array of strings and token ids")),
    }
}

pub fn token(app: &App, field: &Field<'_>) -> Result<u32> {
    Ok(field.within(0, app.vocab_size - 1)? as u32)
}

/// The text of `tokens`, with the names of control tokens.
pub fn spell(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let bytes: Vec<u8> = tokens.iter().flat_map(|&id| tokenizer.token_bytes(id)).copied().collect();
    String::from_utf8_lossy(&bytes).into_owned()
}
