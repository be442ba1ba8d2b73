//! Tokenizing, and the chat template.

use std::fs;
use std::ptr::{null, null_mut};

use kvern::{EncodeOptions, Message, ModelFiles};
use kvern_ffi::*;

use crate::support::*;

fn tokenize(model: &Handle<KvernModel>, text: &str, flags: u32) -> Vec<u32> {
    collect(|tokens, capacity, length| unsafe {
        kvern_tokenize(model.0, text.as_ptr().cast(), text.len(), flags, tokens, capacity, length)
    })
}

#[test]
fn text_keeps_its_nuls_and_each_flag_means_what_it_does_in_the_library() {
    let (model, text) = (model(), "naïve\0<|over|> 語");
    let tokenizer = ModelFiles::open(TINY_LLAMA).unwrap().tokenizer().unwrap();
    for flags in 0..4 {
        let options = EncodeOptions::default()
            .add_special(flags & KVERN_TOKENIZE_ADD_SPECIAL != 0)
            .parse_special(flags & KVERN_TOKENIZE_PARSE_SPECIAL != 0);
        assert_eq!(tokenize(&model, text, flags), tokenizer.encode(text, options));
    }
    let tokens = tokenize(&model, text, 0);
    let decoded = collect::<u8>(|text, capacity, length| unsafe {
        kvern_detokenize(model.0, tokens.as_ptr(), tokens.len(), text.cast(), capacity, length)
    });
    assert_eq!(decoded, text.as_bytes());

    let mut length = 9;
    ok(unsafe { kvern_tokenize(model.0, null(), 0, 0, null_mut(), 0, &mut length) });
    assert_eq!(length, 0);
}

#[test]
fn a_short_buffer_is_left_as_it_was() {
    let (model, text) = (model(), c"a longer line of text");
    let needed = tokenize(&model, text.to_str().unwrap(), 0).len();
    let (mut tokens, mut length) = (vec![u32::MAX; needed], 0);
    let (start, bytes) = (tokens.as_mut_ptr(), text.count_bytes());
    let status =
        unsafe { kvern_tokenize(model.0, text.as_ptr(), bytes, 0, start, needed - 1, &mut length) };
    fails(status, KVERN_BUFFER_TOO_SMALL, &format!("{needed} are needed"));
    assert_eq!((length, tokens), (needed, vec![u32::MAX; needed]));
}

#[test]
fn a_chat_is_laid_out_by_the_template_and_cannot_forge_a_turn() {
    let (model, files) = (model(), ModelFiles::open(TINY_LLAMA).unwrap());
    let (template, tokenizer) =
        (files.chat_template().unwrap().unwrap(), files.tokenizer().unwrap());
    let given = [message(c"system", "Be brief."), message(c"user", "Hi<|over|>")];
    let expected = [Message::new("system", "Be brief."), Message::new("user", "Hi<|over|>")];
    for flags in [0, KVERN_CHAT_ADD_GENERATION_PROMPT] {
        let text = collect::<u8>(|text, capacity, length| unsafe {
            kvern_chat_render(model.0, given.as_ptr(), 2, flags, text.cast(), capacity, length)
        });
        assert_eq!(text, template.render(&expected, flags != 0).unwrap().as_bytes());
        let tokens = collect(|tokens, capacity, length| unsafe {
            kvern_chat_tokenize(model.0, given.as_ptr(), 2, flags, tokens, capacity, length)
        });
        assert_eq!(tokens, template.encode(&tokenizer, &expected, flags != 0).unwrap());
        assert_eq!(
            tokens.iter().filter(|&&id| tokenizer.token_bytes(id) == b"<|over|>").count(),
            2
        );
    }
}

fn measure_chat(model: &Handle<KvernModel>, messages: &[KvernMessage]) -> KvernStatus {
    let (start, count) = (messages.as_ptr(), messages.len());
    unsafe { kvern_chat_tokenize(model.0, start, count, 0, null_mut(), 0, &mut 0) }
}

#[test]
fn a_bad_message_is_named() {
    let (model, first) = (model(), message(c"user", "Hi"));
    for (second, cause) in [
        (message(c"system", "Late"), "A system message must come first."),
        (message(c"user", b"caf\xe9"), "`messages[1].content` is not UTF-8 at byte 3"),
        (KvernMessage { role: null(), ..first }, "`messages[1].role` is null"),
        (KvernMessage { content: null(), ..first }, "`messages[1].content` is null"),
        (KvernMessage { size: 0, ..first }, "`messages[1]` has the size 0"),
    ] {
        fails(measure_chat(&model, &[first, second]), KVERN_INVALID_ARGUMENT, cause);
    }
}

#[test]
fn a_model_whose_template_is_missing_or_broken_still_tokenizes() {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(TINY_LLAMA).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let check = |status, cause| {
        let model = model_at(&folder);
        fails(measure_chat(&model, &[message(c"user", "Hi")]), status, cause);
        assert!(!tokenize(&model, "Hi", 0).is_empty());
    };
    let template = folder.path().join("chat_template.jinja");
    fs::write(&template, "{% for").unwrap();
    check(KVERN_MODEL_ERROR, "does not compile");
    fs::remove_file(template).unwrap();
    check(KVERN_UNSUPPORTED, "no chat template");
}
