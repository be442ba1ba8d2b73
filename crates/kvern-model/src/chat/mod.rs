//! Chat templates: the Jinja program with which a model lays out a conversation.

mod dialect;
mod guard;
mod json;
mod rendered;
mod sandbox;
mod tojson;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use minijinja::{Environment, Value};
use serde_json::{Map, Value as Json};

use self::guard::Guard;
pub use self::rendered::RenderedChat;
use crate::error::{Error, ErrorKind, Result};
use crate::tokenizer::{Limits, Tokenizer, TooLong};

const NAME: &str = "chat template";
const ADVICE: &str = "use plain completion and lay out the prompt yourself";

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Usually `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What was said.
    pub content: String,
    /// What else a template may read, under transformers' names: `tool_calls` (whose `arguments`
    /// are objects), `tool_call_id`, `name` and `reasoning_content`.
    pub fields: Map<String, Json>,
    /// The places in `content`, in order, where a control token's name is that token, and not text.
    #[doc(hidden)]
    pub markers: Vec<usize>,
}

impl Message {
    /// A message from `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), fields: Map::new(), markers: Vec::new() }
    }
}

/// A model's chat template, compiled. Clones share it.
///
/// A template has no access to files. Its time, memory and stack are bounded, and one that would go
/// past a bound fails with [`ErrorKind::Template`].
#[derive(Clone)]
pub struct ChatTemplate {
    path: PathBuf,
    source: Arc<str>,
    environment: Arc<Environment<'static>>,
    variables: Map<String, Json>,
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
            variables: Map::new(),
        })
    }

    /// The template's Jinja source.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// This template with variables for it to read, such as `tools` or `enable_thinking`. Their
    /// text is trusted no more than that of a message.
    #[must_use]
    pub fn with_variables(&self, variables: Map<String, Json>) -> Self {
        Self { variables, ..self.clone() }
    }

    /// Lays out a conversation as text. With `add_generation_prompt` the text ends where the
    /// assistant's reply begins. To get tokens, use [`Self::encode`] rather than encoding this.
    ///
    /// If the template raises an exception, as many do on an unexpected order of roles, the error
    /// is [`ErrorKind::ChatRefused`] and gives the template's reason.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        self.render_with(messages, add_generation_prompt, &mut |text, _| text.into())
    }

    /// Every text that the caller supplied reaches the template through `convert`, with its
    /// [`Message::markers`].
    fn render_with(
        &self,
        messages: &[Message],
        add_generation_prompt: bool,
        convert: &mut dyn FnMut(&str, &[usize]) -> Value,
    ) -> Result<String> {
        // transformers defines both, and some templates compare them with `none`.
        let mut context = vec![("tools".into(), ().into()), ("documents".into(), ().into())];
        context.extend(json::pairs(&self.variables, &mut |text| convert(text, &[])));
        let messages = messages.iter().map(|message| {
            let mut pairs = vec![
                ("role".into(), convert(&message.role, &[])),
                ("content".into(), convert(&message.content, &message.markers)),
            ];
            pairs.extend(json::pairs(&message.fields, &mut |text| convert(text, &[])));
            Value::from_pairs(pairs)
        });
        context.push(("messages".into(), messages.collect()));
        context.push(("add_generation_prompt".into(), add_generation_prompt.into()));
        let context = Value::from_pairs(context);
        let template = self.environment.get_template(NAME);
        let rendered = template.and_then(|template| sandbox::render(&template, context));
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
    /// Only the template writes control tokens. A control token's name inside a message or a
    /// variable, such as a typed `<|im_end|>`, is tokenized as ordinary text, so neither can forge
    /// a turn. Added tokens that are not control tokens, such as `<think>`, count as text.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        add_generation_prompt: bool,
    ) -> Result<Vec<u32>> {
        let RenderedChat { text, quoted } =
            self.lay_out(tokenizer, messages, add_generation_prompt)?;
        Ok(tokenizer.encode_chat(&text, &quoted, Limits::NONE).expect("there is no limit to pass"))
    }

    /// As [`Self::encode`], with the limits of [`Tokenizer::encode_within`]. The outer error is the
    /// template's, and the inner one the tokenizer's.
    pub fn encode_within(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        add_generation_prompt: bool,
        max_tokens: usize,
    ) -> Result<Result<Vec<u32>, TooLong>> {
        let rendered = self.lay_out(tokenizer, messages, add_generation_prompt)?;
        Ok(rendered.encode_within(tokenizer, max_tokens))
    }

    /// The first half of [`Self::encode`].
    #[doc(hidden)]
    pub fn lay_out(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        add_generation_prompt: bool,
    ) -> Result<RenderedChat> {
        let mut quotes = false;
        let text = self.render_with(messages, add_generation_prompt, &mut |text, markers| {
            quotes = quotes || guard::quoted_names(tokenizer, text, markers).next().is_some();
            text.into()
        })?;
        if !quotes {
            return Ok(RenderedChat { text, quoted: Vec::new() });
        }

        let untraceable = || {
            self.refusal("a message quotes a control token, and the template rewrites that text")
        };
        let guard = Guard::absent_from(&text).ok_or_else(untraceable)?;
        let marked = self.render_with(messages, add_generation_prompt, &mut |text, markers| {
            guard.mark(tokenizer, text, markers).into()
        })?;
        let quoted = guard.locate(&marked, &text).ok_or_else(untraceable)?;
        Ok(RenderedChat { text, quoted })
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
