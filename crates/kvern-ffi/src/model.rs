//! A model's files, and the ways between its text and its tokens.

use std::ffi::c_char;
use std::mem::offset_of;
use std::ptr::null;

use kvern::{ChatTemplate, EncodeOptions, Message, Model, ModelFiles, Tokenizer};

use crate::arguments::{self, Buffer, Output};
use crate::status::{Failure, KVERN_UNSUPPORTED, KvernStatus, Result, guard};
use crate::versioned::{self, Defaults, Versioned};

/// For `kvern_tokenize`: add what the model expects around a text, which is usually a leading BOS.
pub const KVERN_TOKENIZE_ADD_SPECIAL: u32 = 1;
/// For `kvern_tokenize`: read text such as `<|im_end|>` as that token. Not for untrusted text.
pub const KVERN_TOKENIZE_PARSE_SPECIAL: u32 = 2;
/// For `kvern_chat_tokenize` and `kvern_chat_render`: end where the assistant's reply begins.
pub const KVERN_CHAT_ADD_GENERATION_PROMPT: u32 = 1;

/// A model's mapped weights, its tokenizer and its chat template.
pub struct KvernModel {
    pub(crate) model: Model,
    pub(crate) tokenizer: Tokenizer,
    /// A template that does not compile is an error only for those who use it.
    template: kvern::model::Result<Option<ChatTemplate>>,
}

/// One turn of a conversation.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct KvernMessage {
    /// The size of this struct.
    pub size: usize,
    /// Usually "system", "user" or "assistant".
    pub role: *const c_char,
    /// What was said.
    pub content: *const c_char,
    /// The bytes in `content`.
    pub content_length: usize,
}

// SAFETY: it is `#[repr(C)]`, begins with its size, and holds only numbers and pointers.
unsafe impl Versioned for KvernMessage {
    const FIRST_SIZE: usize = offset_of!(Self, content_length) + size_of::<usize>();
}

impl Defaults for KvernMessage {
    fn defaults() -> Self {
        Self { size: size_of::<Self>(), role: null(), content: null(), content_length: 0 }
    }
}

/// Opens a GGUF file, any part of a split one, or a Hugging Face folder. The files are mapped, and
/// must not change until the model and its sessions have been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_model_open(
    path: *const c_char,
    model: *mut *mut KvernModel,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (path, output) = unsafe { (arguments::path(path)?, Output::new(model, "model")?) };
        let files = ModelFiles::open(path)?;
        let (model, tokenizer) = (files.model()?, files.tokenizer()?);
        output.set_handle(KvernModel { model, tokenizer, template: files.chat_template() })
    })
}

/// Frees a model. Its sessions go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_model_free(model: *mut KvernModel) -> KvernStatus {
    // SAFETY: the caller's handle is null or live, and in use nowhere else.
    guard(|| unsafe { arguments::free(model) })
}

/// Turns text into tokens. `flags` is any of the `KVERN_TOKENIZE_` flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_tokenize(
    model: *const KvernModel,
    text: *const c_char,
    text_length: usize,
    flags: u32,
    tokens: *mut u32,
    capacity: usize,
    length: *mut usize,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (model, text, output, length) = unsafe {
            (
                arguments::handle(model, "model")?,
                arguments::text(text, text_length, "text")?,
                Buffer::new(tokens, capacity, "tokens")?,
                Output::new(length, "length")?,
            )
        };
        arguments::check_flags(flags, KVERN_TOKENIZE_ADD_SPECIAL | KVERN_TOKENIZE_PARSE_SPECIAL)?;
        let options = EncodeOptions::default()
            .add_special(flags & KVERN_TOKENIZE_ADD_SPECIAL != 0)
            .parse_special(flags & KVERN_TOKENIZE_PARSE_SPECIAL != 0);
        output.fill_counted(&model.tokenizer.encode(text, options), length)
    })
}

/// Turns tokens into text, leaving out control tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_detokenize(
    model: *const KvernModel,
    tokens: *const u32,
    token_count: usize,
    text: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (model, tokens, output, length) = unsafe {
            (
                arguments::handle(model, "model")?,
                arguments::slice(tokens, token_count, "tokens")?,
                Buffer::new(text.cast::<u8>(), capacity, "text")?,
                Output::new(length, "length")?,
            )
        };
        let known = model.tokenizer.vocab_size();
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= known) {
            return Err(Failure::invalid(format!(
                "token {token} is not in a vocabulary of {known}"
            )));
        }
        output.fill_counted(model.tokenizer.decode(tokens).as_bytes(), length)
    })
}

/// The arguments that both ways of applying a template take.
struct Chat<'a> {
    tokenizer: &'a Tokenizer,
    template: &'a ChatTemplate,
    messages: Vec<Message>,
    add_generation_prompt: bool,
}

impl Chat<'_> {
    /// The pointers, and those in the messages, must be null or valid.
    unsafe fn read(
        model: *const KvernModel,
        messages: *const KvernMessage,
        count: usize,
        flags: u32,
    ) -> Result<Self> {
        // SAFETY: these have the same contract.
        let (model, given) = unsafe {
            (
                arguments::handle(model, "model")?,
                versioned::read_array(messages, count, "messages")?,
            )
        };
        let convert = |(index, message): (usize, &KvernMessage)| {
            let name = |field| format!("messages[{index}].{field}");
            // SAFETY: these have the same contract.
            unsafe {
                Ok(Message::new(
                    arguments::string(message.role, &name("role"))?,
                    arguments::text(message.content, message.content_length, &name("content"))?,
                ))
            }
        };
        let messages = given.iter().enumerate().map(convert).collect::<Result<_>>()?;
        arguments::check_flags(flags, KVERN_CHAT_ADD_GENERATION_PROMPT)?;
        let Some(template) = model.template.as_ref().map_err(Clone::clone)? else {
            let message = "the model has no chat template: tokenize a plain prompt instead";
            return Err(Failure::new(KVERN_UNSUPPORTED, message));
        };
        let add_generation_prompt = flags & KVERN_CHAT_ADD_GENERATION_PROMPT != 0;
        Ok(Self { tokenizer: &model.tokenizer, template, messages, add_generation_prompt })
    }
}

/// Applies the model's chat template, and gives the tokens for `kvern_generate`. A control token's
/// name inside a message stays text, so a message cannot forge a turn. `flags` is 0 or
/// `KVERN_CHAT_ADD_GENERATION_PROMPT`. A model with no template gives `KVERN_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_chat_tokenize(
    model: *const KvernModel,
    messages: *const KvernMessage,
    message_count: usize,
    flags: u32,
    tokens: *mut u32,
    capacity: usize,
    length: *mut usize,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (chat, output, length) = unsafe {
            (
                Chat::read(model, messages, message_count, flags)?,
                Buffer::new(tokens, capacity, "tokens")?,
                Output::new(length, "length")?,
            )
        };
        let tokens =
            chat.template.encode(chat.tokenizer, &chat.messages, chat.add_generation_prompt)?;
        output.fill_counted(&tokens, length)
    })
}

/// As `kvern_chat_tokenize`, but gives the text, for people to read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_chat_render(
    model: *const KvernModel,
    messages: *const KvernMessage,
    message_count: usize,
    flags: u32,
    text: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (chat, output, length) = unsafe {
            (
                Chat::read(model, messages, message_count, flags)?,
                Buffer::new(text.cast::<u8>(), capacity, "text")?,
                Output::new(length, "length")?,
            )
        };
        let text = chat.template.render(&chat.messages, chat.add_generation_prompt)?;
        output.fill_counted(text.as_bytes(), length)
    })
}
