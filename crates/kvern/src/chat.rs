//! A conversation: the short way from a path to streamed text.

use std::path::Path;

use crate::{ChatTemplate, Device, DeviceChoice, Error, Generation, Generator, Message};
use crate::{ModelFiles, Result, Sampler, SamplerOptions, Session, SessionOptions};

/// A conversation with a chat model. Each turn computes only what is new.
///
/// ```
/// let mut chat = kvern::Chat::open("../../testdata/tiny-llama/hf")?;
/// chat.max_tokens = Some(16);
/// let mut answer = chat.send("Hello")?;
/// while let Some(text) = answer.next_text()? {
///     print!("{text}");
/// }
/// assert_eq!(chat.messages.len(), 2);
/// # Ok::<(), kvern::Error>(())
/// ```
#[derive(Debug)]
pub struct Chat {
    /// The conversation so far. Put a system prompt here, or change it in any way between turns.
    pub messages: Vec<Message>,
    /// The most tokens in one answer.
    pub max_tokens: Option<usize>,
    generator: Generator,
    template: ChatTemplate,
}

impl Chat {
    /// Loads a GGUF file or a Hugging Face folder on the best device, with the default options
    /// and the sampling that the model recommends.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let files = ModelFiles::open(path)?;
        let model = files.model()?;
        let tokenizer = files.tokenizer()?;
        let template = files.chat_template()?.ok_or_else(|| {
            let path = files.path().display();
            Error::Invalid(format!("{path} has no chat template: use `Generator::complete`"))
        })?;
        let device = Device::open(&DeviceChoice::Auto, None)?;
        let session = Session::new(&model, &device, &SessionOptions::default())?;
        let sampler = Sampler::new(SamplerOptions::recommended(&files)?)?;
        Ok(Self::new(Generator::new(session, tokenizer, sampler)?, template))
    }

    /// An empty conversation, with the device, the cache and the sampling of `generator`.
    pub fn new(generator: Generator, template: ChatTemplate) -> Self {
        Self { messages: Vec::new(), max_tokens: None, generator, template }
    }

    /// The generator, for its session and sampler, and to save or restore the cache.
    pub fn generator(&mut self) -> &mut Generator {
        &mut self.generator
    }

    /// Computes a turn of the user's, and starts the answer. [`Self::messages`] gains the turn and as
    /// much of the answer as is read, or after an error here, neither.
    pub fn send(&mut self, text: impl Into<String>) -> Result<Generation<'_>> {
        let mut messages = self.messages.clone();
        messages.push(Message::new("user", text));
        let prompt = self.template.encode(self.generator.tokenizer(), &messages, true)?;
        let mut generation = self.generator.reply(&prompt, self.max_tokens)?;
        messages.push(Message::new("assistant", ""));
        self.messages = messages;
        generation.transcript = self.messages.last_mut().map(|answer| &mut answer.content);
        Ok(generation)
    }
}
