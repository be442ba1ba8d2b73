//! The tags with which a model marks its thinking and its tool calls.

use kvern::Tokenizer;

pub const THINK: &str = "<think>";
pub const END_THINK: &str = "</think>";
pub const CALL: &str = "<tool_call>";
pub const END_CALL: &str = "</tool_call>";

/// The tag that `id` stands for, if it is a control token. Most vocabularies have them as text.
pub fn of_token(tokenizer: &Tokenizer, id: u32) -> Option<&'static str> {
    if !tokenizer.is_control(id) {
        return None;
    }
    let bytes = tokenizer.token_bytes(id);
    [THINK, END_THINK, CALL, END_CALL].into_iter().find(|tag| tag.as_bytes() == bytes)
}
