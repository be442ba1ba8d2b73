//! Chat templates: the Jinja program with which a model lays out a conversation.

mod dialect;
mod guard;
mod tojson;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use minijinja::{Environment, Value};

use self::guard::Guard;
use crate::Tokenizer;
use crate::error::{Error, ErrorKind, Result};

const NAME: &str = "chat template";
const ADVICE: &str = "use plain completion and lay out the prompt yourself";

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Usually `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

impl Message {
    /// A message from `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// A model's chat template, compiled. Clones share it.
///
/// A template has no access to files, and a budget stops endless loops, recursion and growing
/// strings. The budget does not cover lists nested inside themselves many times over, so a template
/// written to do harm can still hang or abort the process.
#[derive(Clone)]
pub struct ChatTemplate {
    path: PathBuf,
    source: Arc<str>,
    environment: Arc<Environment<'static>>,
}

impl ChatTemplate {
    pub(crate) fn new(
        path: &Path,
        source: &str,
        bos: Option<String>,
        eos: Option<String>,
    ) -> Result<Self> {
        let mut environment = dialect::compile(NAME, source).map_err(|error| {
            Error::new(
                ErrorKind::Template,
                path,
                format!("the chat template does not compile: {error}"),
                ADVICE,
            )
        })?;
        environment.add_global("bos_token", bos.unwrap_or_default());
        environment.add_global("eos_token", eos.unwrap_or_default());
        Ok(Self {
            path: path.to_owned(),
            source: source.into(),
            environment: Arc::new(environment),
        })
    }

    /// The template's Jinja source.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// Lays out a conversation as text. With `add_generation_prompt` the text ends where the
    /// assistant's reply begins. To get tokens, use [`Self::encode`] rather than encoding this.
    ///
    /// If the template raises an exception, as many do on an unexpected order of roles, the error
    /// is [`ErrorKind::ChatRefused`] and gives the template's reason.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let messages = messages.iter().map(|message| {
            Value::from_pairs([("role", &message.role), ("content", &message.content)])
        });
        let context = Value::from_pairs([
            ("messages", messages.collect()),
            ("add_generation_prompt", Value::from(add_generation_prompt)),
            // transformers defines both, and some templates compare them with `none`.
            ("tools", Value::from(())),
            ("documents", Value::from(())),
        ]);
        let rendered =
            self.environment.get_template(NAME).and_then(|template| template.render(context));
        rendered.map_err(|error| match dialect::raised_reason(&error) {
            Some(reason) => self.refusal(reason),
            None => Error::new(
                ErrorKind::Template,
                &self.path,
                format!("the chat template failed: {error}"),
                ADVICE,
            ),
        })
    }

    /// Renders a conversation and tokenizes it, with one BOS if the model expects one.
    ///
    /// Only the template writes control tokens. A control token's name inside a message, such as a
    /// typed `<|im_end|>`, is tokenized as ordinary text, so a message cannot forge a turn by
    /// quoting one. Added tokens that are not control tokens, such as `<think>`, count as text.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        add_generation_prompt: bool,
    ) -> Result<Vec<u32>> {
        let text = self.render(messages, add_generation_prompt)?;
        let fields = messages.iter().flat_map(|message| [&message.role, &message.content]);
        if fields.flat_map(|field| tokenizer.control_starts(field)).next().is_none() {
            return Ok(tokenizer.encode_chat(&text, &[]));
        }

        let untraceable = || {
            self.refusal("a message quotes a control token, and the template rewrites that text")
        };
        let guard = Guard::absent_from(&text).ok_or_else(untraceable)?;
        let marked: Vec<_> = messages
            .iter()
            .map(|message| {
                Message::new(
                    guard.mark(tokenizer, &message.role),
                    guard.mark(tokenizer, &message.content),
                )
            })
            .collect();
        let quoted = guard
            .locate(&self.render(&marked, add_generation_prompt)?, &text)
            .ok_or_else(untraceable)?;
        Ok(tokenizer.encode_chat(&text, &quoted))
    }

    fn refusal(&self, reason: &str) -> Error {
        let cause = format!("the chat template refused the messages: {reason}");
        Error::new(ErrorKind::ChatRefused, &self.path, cause, "change the messages to suit it")
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatTemplate").field("path", &self.path).finish_non_exhaustive()
    }
}
