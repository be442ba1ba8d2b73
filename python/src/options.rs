//! Python's keyword arguments as kvern's options. `kvern/_options.py` describes each.

use kvern::{DeviceChoice, EngineOptions, Pooling, SamplerOptions, SessionOptions};
use kvern_chat::{ChatRequest, Grammar, ToolChoice, json};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use serde_json::{Map, Value};

/// Gives `take` each keyword that is not `None`. It returns whether it knows the name.
fn read_keywords(
    keywords: &Bound<'_, PyDict>,
    mut take: impl FnMut(&str, &Bound<'_, PyAny>) -> PyResult<bool>,
) -> PyResult<()> {
    for (name, value) in keywords.iter().filter(|(_, value)| !value.is_none()) {
        let name: String = name.extract()?;
        let is_known = take(&name, &value).map_err(|error| {
            PyValueError::new_err(format!("{name}: {}", error.value(keywords.py())))
        })?;
        if !is_known {
            return Err(PyTypeError::new_err(format!("there is no option {name:?}")));
        }
    }
    Ok(())
}

fn value_error(cause: impl ToString) -> PyErr {
    PyValueError::new_err(cause.to_string())
}

pub fn to_json(value: &Bound<'_, PyAny>) -> PyResult<Value> {
    let text = value.py().import("json")?.call_method1("dumps", (value,))?;
    serde_json::from_str(text.extract()?).map_err(value_error)
}

fn to_object(value: &Bound<'_, PyAny>) -> PyResult<Map<String, Value>> {
    serde_json::from_value(to_json(value)?).map_err(|_| value_error("expected a dict"))
}

/// How a model is loaded.
#[derive(Default)]
pub struct Loading {
    pub device: DeviceChoice,
    pub threads: Option<usize>,
    pub session: SessionOptions,
    pub engine: EngineOptions,
    pub pooling: Option<Pooling>,
    pub chat_template: Option<String>,
}

impl Loading {
    pub fn read(keywords: &Bound<'_, PyDict>) -> PyResult<Self> {
        let mut loading = Self::default();
        read_keywords(keywords, |name, value| loading.take(name, value))?;
        Ok(loading)
    }

    fn take(&mut self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<bool> {
        let text = || value.extract::<String>();
        match name {
            "device" => self.device = text()?.parse()?,
            "threads" => self.threads = Some(value.extract()?),
            "context" => self.session.context = Some(value.extract()?),
            "cache_type_k" => self.session.key_type = text()?.parse().map_err(value_error)?,
            "cache_type_v" => self.session.value_type = text()?.parse().map_err(value_error)?,
            "gpu_layers" => self.session.gpu_layers = Some(value.extract()?),
            "slots" => self.engine.slots = value.extract()?,
            "chat_template" => self.chat_template = Some(text()?),
            "pooling" => {
                self.pooling = Some(match text()?.as_str() {
                    "mean" => Pooling::Mean,
                    "cls" => Pooling::First,
                    "last" => Pooling::Last,
                    _ => return Err(value_error("expected mean, cls or last")),
                });
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// How a text is generated.
pub struct Generating {
    pub sampler: SamplerOptions,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    /// Without its messages.
    pub chat: ChatRequest,
}

impl Generating {
    pub fn read(keywords: &Bound<'_, PyDict>, sampler: SamplerOptions) -> PyResult<Self> {
        let chat = ChatRequest::new(Vec::new());
        let mut generating = Self { sampler, max_tokens: None, stop: Vec::new(), chat };
        read_keywords(keywords, |name, value| generating.take(name, value))?;
        Ok(generating)
    }

    fn take(&mut self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Self { sampler, chat, .. } = self;
        match name {
            "max_tokens" => self.max_tokens = Some(value.extract()?),
            "stop" if value.is_instance_of::<PyString>() => self.stop = vec![value.extract()?],
            "stop" => self.stop = value.extract()?,
            "seed" => sampler.seed = Some(value.extract()?),
            "temperature" => sampler.temperature = value.extract()?,
            "top_k" => sampler.top_k = value.extract()?,
            "top_p" => sampler.top_p = value.extract()?,
            "min_p" => sampler.min_p = value.extract()?,
            "repeat_penalty" => sampler.repeat_penalty = value.extract()?,
            "presence_penalty" => sampler.presence_penalty = value.extract()?,
            "frequency_penalty" => sampler.frequency_penalty = value.extract()?,
            "logit_bias" => {
                sampler.bias = value.cast::<PyDict>()?.items().extract()?;
            }
            "schema" | "grammar" if chat.grammar.is_some() => {
                return Err(value_error("give a schema or a grammar, not both"));
            }
            "schema" => chat.grammar = Some(Grammar::Schema(to_object(value)?)),
            "grammar" => chat.grammar = Some(Grammar::Gbnf(value.extract()?)),
            "thinking" => chat.thinking = value.extract()?,
            "thinking_budget" => chat.thinking_budget = Some(value.extract()?),
            "template_variables" => chat.variables = to_object(value)?,
            "tools" => chat.tools = json::to_tools(&to_json(value)?).map_err(value_error)?,
            "tool_choice" => {
                chat.tool_choice = match value.extract()? {
                    "auto" => ToolChoice::Auto,
                    "none" => ToolChoice::None,
                    "required" => ToolChoice::Required,
                    name => ToolChoice::Named(name.to_owned()),
                };
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}
