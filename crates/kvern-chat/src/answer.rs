//! A chat model's reply, sorted into thinking, text and tool calls.

use std::collections::VecDeque;

use kvern::{Generation, Generator, Request};

use crate::{ChatFormat, ChatRequest, Error, Part, Reply, ReplyParser, Result};

/// A reply that is being generated. Drop it to stop early.
///
/// ```
/// use kvern_chat::{ChatFormat, ChatRequest, Part, Tool, ToolChoice};
/// use kvern::{Device, DeviceChoice, Generator, Message, ModelFiles};
/// use kvern::{Sampler, SamplerOptions, Session};
///
/// let files = ModelFiles::open("../../testdata/tiny-llama/hf")?;
/// let (tokenizer, device) = (files.tokenizer()?, Device::open(&DeviceChoice::Cpu, None)?);
/// let format = ChatFormat::of(&files, &tokenizer)?;
/// let mut options = kvern::SessionOptions::default();
/// options.context = Some(1024);
/// let session = Session::new(&files.model()?, &device, &options)?;
/// let sampler = Sampler::new(SamplerOptions::recommended(&files)?)?;
/// let mut generator = Generator::new(session, tokenizer, sampler)?;
///
/// let mut request = ChatRequest::new(vec![Message::new("user", "What time is it?")]);
/// request.tools.push(Tool::new("clock", "Tells the time.", Default::default()));
/// request.tool_choice = ToolChoice::Named("clock".into());
/// let mut answer = format.answer(&mut generator, &request, &[], None)?;
/// while let Some(part) = answer.next_part()? {
///     if let Part::Content(text) = part {
///         print!("{text}");
///     }
/// }
/// let reply = answer.into_reply();
/// assert_eq!(reply.calls[0].name, "clock");
/// request.messages.extend([reply.into_message(), Message::new("tool", "12:00")]);
/// # Ok::<(), kvern_chat::Error>(())
/// ```
#[derive(Debug)]
pub struct Answer<'a> {
    generation: Generation<'a>,
    /// `None` once the text has ended.
    parser: Option<ReplyParser>,
    parts: VecDeque<Part>,
    reply: Reply,
}

impl ChatFormat {
    /// Computes a conversation, and starts the reply, which ends before any of `stop`. The generator
    /// has the model that this format was made for.
    pub fn answer<'a>(
        &self,
        generator: &'a mut Generator,
        chat: &ChatRequest,
        stop: &[String],
        max_tokens: Option<usize>,
    ) -> Result<Answer<'a>> {
        let prompt = self.prompt(chat)?;
        let tokens = prompt.tokens(usize::MAX);
        let tokens = tokens
            .map_err(|cause| Error::Invalid(format!("the prompt cannot be tokenized: {cause}")))?;
        let mut request = Request::new(tokens);
        request.max_tokens = max_tokens;
        request.is_reply = prompt.starts_a_text();
        request.stop = stop.to_vec();
        if let Some(rules) = prompt.rules()? {
            request.constraint = Some(Box::new(self.compiler().compile(&rules)?));
        }
        let (parts, reply) = Default::default();
        Ok(Answer {
            generation: generator.start(request)?,
            parser: Some(prompt.parser()),
            parts,
            reply,
        })
    }
}

impl<'a> Answer<'a> {
    /// Generates until there is a part. `None` once the reply has ended.
    pub fn next_part(&mut self) -> Result<Option<Part>> {
        while self.parts.is_empty()
            && let Some(parser) = &mut self.parser
        {
            if let Some(text) = self.generation.next_text()?.map(str::to_owned) {
                let text = parser.spell(&text, self.generation.controls());
                self.parts.extend(parser.push(&text));
            } else {
                self.parts.extend(parser.finish(""));
                self.parser = None;
            }
        }
        Ok(self.parts.pop_front().inspect(|part| self.reply.push(part)))
    }

    /// The text underneath, for its counts and to save it.
    pub fn generation(&mut self) -> &mut Generation<'a> {
        &mut self.generation
    }

    /// The parts that have been read, put together.
    pub fn into_reply(self) -> Reply {
        self.reply
    }
}
