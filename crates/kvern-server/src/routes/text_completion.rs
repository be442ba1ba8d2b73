//! `/v1/completions`: OpenAI's route that continues a plain prompt.

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use kvern::Token;
use serde_json::{Value, json};

use super::openai::{Choice, Envelope};
use super::{Shared, completion};
use crate::app::App;
use crate::error::Result;
use crate::report::Ending;
use crate::settings::{MAX_ALTERNATIVES, Settings};
use crate::{body, respond};

pub async fn post(State(app): Shared, body: Body) -> Result<Response> {
    let (requests, layout) = body::read(&app, body, |app, body| {
        let mut settings = Settings::read(app, body)?;
        if let Some(field) = body.get("logprobs").filter(|field| field.value != false) {
            settings.alternatives = Some(field.within(0, MAX_ALTERNATIVES)?);
        }
        let requests = completion::requests(app, body, &settings)?;
        let layout = Envelope::new(app, body, &settings, requests.iter().map(|_| Text::default()))?;
        Ok((requests, layout))
    })
    .await?;
    respond::generate(&app, requests, layout).await
}

#[derive(Default)]
struct Text {
    unsent: String,
    /// The characters of the tokens so far.
    offset: usize,
}

impl Choice for Text {
    const ID_PREFIX: &'static str = "cmpl";
    const OBJECTS: [&'static str; 2] = ["text_completion"; 2];

    fn push(&mut self, _: &App, token: &Token) {
        self.unsent += &token.text;
    }

    fn finish(&mut self, ending: &Ending) -> &'static str {
        self.unsent += &ending.outcome.text;
        ending.finish_reason()
    }

    fn flush(&mut self, _: bool, probabilities: Vec<Value>) -> Value {
        let mut choice = json!({ "text": std::mem::take(&mut self.unsent), "logprobs": null });
        if probabilities.is_empty() {
            return choice;
        }
        let text = |entry: &Value| entry["token"].as_str().unwrap_or_default().to_owned();
        let column =
            |read: &mut dyn FnMut(&Value) -> Value| probabilities.iter().map(read).collect();
        // OpenAI's columns, and llama-server's rows.
        let logprobs = &mut choice["logprobs"];
        logprobs["tokens"] = column(&mut |entry| entry["token"].clone());
        logprobs["token_logprobs"] = column(&mut |entry| entry["logprob"].clone());
        logprobs["top_logprobs"] = column(&mut |entry| {
            let others = entry["top_logprobs"].as_array().into_iter().flatten();
            others.map(|other| (text(other), other["logprob"].clone())).collect()
        });
        logprobs["text_offset"] = column(&mut |entry| {
            let end = self.offset + text(entry).chars().count();
            std::mem::replace(&mut self.offset, end).into()
        });
        logprobs["content"] = probabilities.into();
        choice
    }

    fn has_news(&self) -> bool {
        !self.unsent.is_empty()
    }
}
