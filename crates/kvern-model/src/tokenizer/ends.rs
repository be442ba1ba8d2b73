//! Which tokens end generation. Files often name only one of a model's end tokens, or forget to
//! mark them as control tokens.

use super::{Definition, TokenKind};

/// Tokens that end a turn in the common chat formats.
const END_OF_TURN: &[&str] = &[
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|EOT|>",
    "<｜end▁of▁sentence｜>",
];
/// These end a text only as control tokens: some vocabularies have them as ordinary markup.
const END_IF_CONTROL: &[&str] = &["</s>", "<eos>"];
/// In Harmony, gpt-oss's format, a turn is several messages. It ends with an answer or a call.
const HARMONY_END_OF_TURN: [&str; 2] = ["<|return|>", "<|call|>"];
const HARMONY_END_OF_MESSAGE: &str = "<|end|>";

/// Completes `definition.ends`, and makes control tokens of those that it adds.
pub(super) fn mark(definition: &mut Definition) {
    let is_harmony = HARMONY_END_OF_TURN.iter().all(|spelling| definition.find(spelling).is_some());
    for (id, token) in (0..).zip(&mut definition.tokens) {
        let spelling = &&*token.spelling;
        if END_OF_TURN.contains(spelling)
            || is_harmony && HARMONY_END_OF_TURN.contains(spelling)
            || token.kind == TokenKind::Control && END_IF_CONTROL.contains(spelling)
        {
            token.kind = TokenKind::Control;
            definition.ends.push(id);
        }
    }
    if is_harmony {
        let end_of_message = definition.find(HARMONY_END_OF_MESSAGE);
        definition.ends.retain(|&id| Some(id) != end_of_message);
    }
}
