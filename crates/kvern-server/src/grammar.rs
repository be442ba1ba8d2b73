//! The schema or grammar that a request asks for, and compiling it within a deadline.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use kvern_chat::{self as chat, Compiler, Grammar, Guide, Rules};
use serde_json::Map;
use tokio::sync::{Semaphore, oneshot};

use crate::error::{ApiError, Result};
use crate::field::{Field, Object};

/// For what the estimate of a schema's cost has missed.
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_THREADS: usize = 4;

/// A grammar, and the field of the request that asks for it.
pub type Requested = (&'static str, Grammar);

/// Rules that have yet to be compiled.
pub struct Source {
    pub rules: Rules,
    /// The field with the answer's own grammar, if it has one.
    pub field: &'static str,
}

/// Gives each compilation a thread of its own, so that the request need not wait for a slow one.
pub struct Compilers {
    compiler: Compiler,
    threads: Arc<Semaphore>,
}

impl Compilers {
    pub fn new(compiler: Compiler) -> Self {
        Self { compiler, threads: Arc::new(Semaphore::new(MAX_THREADS)) }
    }

    pub fn warm_up(&self) {
        self.compiler.warm_up();
    }

    /// Dropping the future, as a client's hanging up does, ends the work at the next point where
    /// llguidance can stop.
    pub async fn compile(&self, Source { rules, field }: Source) -> Result<Guide> {
        let too_slow = format!("compiling it took over the limit of {} s", DEADLINE.as_secs());
        let too_slow = refusal(rules.refusal(too_slow), field);
        let permit = Arc::clone(&self.threads).acquire_owned().await;
        let (sender, receiver) = oneshot::channel();
        let compiler = self.compiler.clone();
        let work = move || {
            let _permit = permit;
            let guide = compiler.compile_while(&rules, &|| !sender.is_closed());
            let _ = sender.send(guide);
        };
        thread::Builder::new().spawn(work).map_err(|error| {
            ApiError::unavailable(format!("cannot start a thread to compile the grammar: {error}"))
        })?;
        match tokio::time::timeout(DEADLINE, receiver).await {
            Ok(Ok(guide)) => guide.map_err(|error| refusal(error, field)),
            Ok(Err(_)) => Err(ApiError::internal("the grammar's compiler panicked")),
            Err(_) => Err(too_slow),
        }
    }
}

/// `field` is the one with the answer's grammar.
pub fn refusal(error: chat::Error, field: &str) -> ApiError {
    match error {
        chat::Error::Template(error) => error.into(),
        chat::Error::Tools(cause) => {
            ApiError::field("tools", format!("cannot be enforced: {cause}"))
        }
        chat::Error::Grammar(cause) => {
            ApiError::field(field, format!("cannot be enforced: {cause}"))
        }
        other => ApiError::invalid(other.to_string()),
    }
}

/// From llama-server's and OpenAI's fields, or from a route's `own`.
pub fn requested(body: &Object<'_>, own: Option<Requested>) -> Result<Option<Requested>> {
    let gbnf = body.read("grammar", Field::text)?.filter(|text| !text.is_empty());
    let all = [
        own,
        body.read("response_format", of_format)?.flatten().map(|it| ("response_format", it)),
        body.read("json_schema", Field::to_map)?.map(|it| ("json_schema", Grammar::Schema(it))),
        gbnf.map(|text| ("grammar", Grammar::Gbnf(text.into_owned()))),
    ];
    let mut all = all.into_iter().flatten();
    match (all.next(), all.next()) {
        (Some((first, _)), Some((second, _))) => {
            Err(ApiError::field(second, format!("conflicts with `{first}`: leave one out")))
        }
        (only, _) => Ok(only),
    }
}

/// An object such as `response_format`. Chat completions have the schema inside `json_schema`, and
/// the other APIs beside `type`.
pub fn of_format(field: &Field<'_>) -> Result<Option<Grammar>> {
    let format = field.object()?;
    let kind = format.require("type")?;
    let inner = format.read("json_schema", Field::object)?;
    let holder = inner.as_ref().filter(|_| format.get("schema").is_none()).unwrap_or(&format);
    let schema = match &*kind.text()? {
        "text" => return Ok(None),
        "json_object" => holder.read("schema", Field::to_map)?,
        "json_schema" if inner.is_none() && format.get("schema").is_none() => {
            return Err(field.error("needs `json_schema` with a `schema` in it, or `schema`"));
        }
        "json_schema" => Some(holder.require("schema")?.to_map()?),
        _ => return Err(kind.expected(r#""text", "json_object" or "json_schema""#)),
    };
    let schema = schema.unwrap_or_else(|| Map::from_iter([("type".into(), "object".into())]));
    let is_strict = holder.flag("strict", false)?;
    Ok(Some(if is_strict { Grammar::StrictSchema(schema) } else { Grammar::Schema(schema) }))
}

/// The rules for a plain completion.
pub fn for_whole_text(body: &Object<'_>) -> Result<Option<Source>> {
    let source = |(field, grammar): Requested| {
        let rules = Rules::whole_text(&grammar).map_err(|error| refusal(error, field))?;
        Ok(Source { rules, field })
    };
    requested(body, None)?.map(source).transpose()
}
