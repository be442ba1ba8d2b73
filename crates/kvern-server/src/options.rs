//! A server's settings.

use std::path::PathBuf;

use kvern::{Pooling, SamplerOptions};
use serde_json::{Map, Value};

/// Who may use a server, and what its requests get unless they say otherwise.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerOptions {
    /// The model's name in responses. Without one it is the model's path.
    pub alias: Option<String>,
    /// If there are any, only `/health` and the page answer a request that has none of them.
    pub api_keys: Vec<String>,
    /// The other origins whose pages may call the server. `*` is all of them, and `localhost`
    /// those on this machine.
    pub cors_origins: Vec<String>,
    /// The domain names to answer to on a loopback address, as a proxy may pass them on.
    pub hosts: Vec<String>,
    /// The folder that slots are saved in. Without one they cannot be.
    pub slot_folder: Option<PathBuf>,
    /// How many requests may wait for a slot. Any more get a 503.
    pub max_queue: usize,
    /// Whether `/` serves the chat page.
    pub page: bool,
    /// The default sampling.
    pub sampler: SamplerOptions,
    /// The default limit on the tokens that a request generates.
    pub max_tokens: Option<usize>,
    /// Whether by default a reply's thinking goes to `reasoning_content`, or stays in `content`.
    pub separate_reasoning: bool,
    /// The defaults of `chat_template_kwargs`.
    pub template_variables: Map<String, Value>,
    /// In place of the model's: Jinja, or a name such as `chatml`. For a reranker, its prompt.
    pub chat_template: Option<String>,
    /// Whether a model that can think does, unless a request says otherwise. By default it does
    /// wherever the request's API would have it think.
    pub thinking: Option<bool>,
    /// The most tokens that a reply thinks for.
    pub thinking_budget: Option<usize>,
    /// How embeddings are made. With [`Pooling::Rank`] the server reranks instead, and with none it
    /// does neither.
    pub pooling: Option<Pooling>,
    /// Whether `GET /slots` answers.
    pub lists_slots: bool,
    /// Whether OpenAI's completions have `__verbose`, with the prompt, unless a request says otherwise.
    pub verbose: bool,
    /// Whether to [warm the engine up](kvern::Engine::warm_up) before the first request.
    pub warm_up: bool,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            alias: None,
            api_keys: Vec::new(),
            cors_origins: Vec::new(),
            hosts: Vec::new(),
            slot_folder: None,
            max_queue: 256,
            page: true,
            sampler: SamplerOptions::default(),
            max_tokens: None,
            separate_reasoning: true,
            template_variables: Map::new(),
            chat_template: None,
            thinking: None,
            thinking_budget: None,
            pooling: None,
            lists_slots: true,
            verbose: false,
            warm_up: true,
        }
    }
}
