//! An engine whose requests are read one at a time, by any thread. Whoever waits for one steps them all.

use std::collections::HashMap;

use kvern::{Engine, Event, Request, RequestId, Stop, Summary};
use kvern_chat::{Part, Reply, ReplyParser, json};
use serde_json::{Value, json};

use crate::error::{Result, invalid};

pub struct Jobs {
    engine: Engine,
    jobs: HashMap<u64, Job>,
}

struct Job {
    id: RequestId,
    unread: Vec<Event>,
    /// None for a plain completion, and once the text has ended.
    parser: Option<ReplyParser>,
    /// As far as it has been read.
    reply: Reply,
    summary: Option<Summary>,
    embedding: Vec<f32>,
}

impl Jobs {
    pub fn new(engine: Engine) -> Self {
        Self { engine, jobs: HashMap::new() }
    }

    pub fn submit(&mut self, request: Request, parser: Option<ReplyParser>) -> Result<u64> {
        let id = self.engine.submit(request)?;
        let (unread, reply, embedding) = Default::default();
        self.jobs.insert(id.into(), Job { id, unread, parser, reply, summary: None, embedding });
        Ok(id.into())
    }

    /// The job's new text, which may be none, and whether it has ended. It takes at most one step.
    pub fn advance(&mut self, key: u64) -> Result<(String, bool)> {
        let job = self.job(key)?;
        if job.unread.is_empty() && job.summary.is_none() {
            for (id, event) in self.engine.step() {
                self.job(id.into())?.unread.push(event);
            }
        }
        let job = self.job(key)?;
        let mut text = String::new();
        for event in std::mem::take(&mut job.unread) {
            match event {
                Event::Token(token) => text += &job.read(&token.text, &token.controls),
                Event::Done(outcome) => {
                    text += &job.read(&outcome.text, &outcome.controls);
                    text += &job.end_text();
                    job.summary = Some(outcome.summary);
                    job.embedding = outcome.embedding;
                }
                Event::Failed(error) => return Err(error.into()),
                _ => {}
            }
        }
        Ok((text, job.summary.is_some()))
    }

    /// Ends a job, if it has not ended, and returns what has been read of it and its embedding.
    pub fn close(&mut self, key: u64) -> Result<(Value, Vec<f32>)> {
        let mut job = self.jobs.remove(&key).ok_or_else(|| invalid("the answer is closed"))?;
        let summary = job.summary.or(self.engine.summary(job.id)).unwrap_or_default();
        self.engine.cancel(job.id);
        job.end_text();
        let finish_reason = match job.summary.and_then(|summary| summary.stop) {
            None => "cancelled",
            Some(Stop::End | Stop::StopString) if job.reply.calls.is_empty() => "stop",
            Some(Stop::End | Stop::StopString) => "tool_calls",
            Some(_) => "length",
        };
        let report = json!({
            "message": json::from_message(&job.reply.into_message()),
            "finish_reason": finish_reason,
            "prompt_tokens": summary.prompt_tokens,
            "cached_tokens": summary.reused_tokens,
            "generated_tokens": summary.generated_tokens,
        });
        Ok((report, job.embedding))
    }

    fn job(&mut self, key: u64) -> Result<&mut Job> {
        self.jobs.get_mut(&key).ok_or_else(|| invalid("the answer is closed"))
    }
}

impl Job {
    fn read(&mut self, text: &str, controls: &[(usize, u32)]) -> String {
        let parts = match &mut self.parser {
            Some(parser) => parser.push(&parser.spell(text, controls)),
            None => vec![Part::Content(text.to_owned())],
        };
        self.keep(&parts)
    }

    fn end_text(&mut self) -> String {
        let parts = self.parser.take().map(|mut parser| parser.finish(""));
        self.keep(&parts.unwrap_or_default())
    }

    /// Returns what the parts add to the answer's text.
    fn keep(&mut self, parts: &[Part]) -> String {
        let known = self.reply.content.len();
        parts.iter().for_each(|part| self.reply.push(part));
        self.reply.content[known..].to_owned()
    }
}
