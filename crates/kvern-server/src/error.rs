//! Errors, in the shape that each API's clients read.

use std::{fmt, io};

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

pub const JSON_TYPE: &str = "application/json; charset=utf-8";
/// A message may quote the request, and is cut here so that an error is always small.
const MAX_MESSAGE_BYTES: usize = 2048;

/// The APIs whose errors differ from those of llama-server, which OpenAI's clients read too.
#[derive(Clone, Copy)]
pub enum Api {
    Anthropic,
    Responses,
}

/// Gives an error the shape of its route's API, wherever it came from.
pub async fn reshape(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let api = match path.strip_prefix("/v1").unwrap_or(path).split('/').nth(1) {
        Some("messages") => Some(Api::Anthropic),
        Some("responses") => Some(Api::Responses),
        _ => None,
    };
    let mut response = next.run(request).await;
    if let (Some(api), Some(error)) = (api, response.extensions_mut().remove::<ApiError>()) {
        *response.body_mut() = error.to_json_for(api).to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// Whether the message is certain to quote nothing from the request or the model's output.
    is_loggable: bool,
    /// The field at fault.
    param: Option<String>,
    excess: Option<Excess>,
}

/// A prompt that does not fit the context.
#[derive(Clone, Copy, Debug)]
struct Excess {
    tokens: usize,
    context: usize,
}

/// What the log may say of an error. An error's response carries it as an extension.
#[derive(Clone)]
pub struct Cause(pub String);

impl ApiError {
    /// The message goes to the client alone, so it may quote the request.
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let message = shorten(message.into());
        Self { status, message, is_loggable: false, param: None, excess: None }
    }

    /// The message goes to the log too, so it must not quote the request.
    pub fn logged(status: StatusCode, message: impl Into<String>) -> Self {
        Self { is_loggable: true, ..Self::new(status, message) }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// The message is logged.
    pub fn internal(message: impl Into<String>) -> Self {
        Self::logged(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// The message is logged.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::logged(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    /// `fault` continues a sentence that starts with the field's name, as "must be a string" does.
    pub fn field(path: &str, fault: impl fmt::Display) -> Self {
        let param = Some(shorten(path.to_owned()));
        Self { param, ..Self::invalid(format!("`{path}` {fault}")) }
    }

    /// Unless `is_exact`, counting stopped at `tokens`.
    pub fn too_long(tokens: usize, is_exact: bool, context: usize, advice: &str) -> Self {
        let bound = if is_exact { "" } else { "at least " };
        let message = format!(
            "the request ({bound}{tokens} tokens) exceeds the available context size ({context} \
             tokens): {advice}"
        );
        let excess = Some(Excess { tokens, context });
        Self { excess, ..Self::logged(StatusCode::BAD_REQUEST, message) }
    }

    fn kind(&self) -> &'static str {
        match self.status.as_u16() {
            _ if self.excess.is_some() => "exceed_context_size_error",
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            500 => "server_error",
            501 => "not_supported_error",
            503 => "unavailable_error",
            _ => "invalid_request_error",
        }
    }

    pub fn to_json(&self) -> Value {
        let mut error = json!({
            "code": self.status.as_u16(),
            "message": self.message,
            "type": self.kind(),
            "param": self.param,
        });
        if let Some(Excess { tokens, context }) = self.excess {
            error["n_prompt_tokens"] = tokens.into();
            error["n_ctx"] = context.into();
        }
        json!({ "error": error })
    }

    pub fn to_json_for(&self, api: Api) -> Value {
        let Api::Anthropic = api else {
            let (kind, code) = match self.status.as_u16() {
                _ if self.excess.is_some() => {
                    ("invalid_request_error", Some("context_length_exceeded"))
                }
                401 => ("invalid_request_error", Some("invalid_api_key")),
                500.. => ("server_error", Some("server_error")),
                _ => ("invalid_request_error", None),
            };
            return json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": code } });
        };
        let kind = match self.status.as_u16() {
            401 | 403 | 404 => self.kind(),
            413 => "request_too_large",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        // Claude Code reads the two numbers from these words, and then shortens the conversation.
        let start = self.excess.map(|it| {
            format!("prompt is too long: {} tokens > {} maximum; ", it.tokens, it.context)
        });
        json!({ "type": "error", "error": { "type": kind, "message": start.unwrap_or_default() + &self.message } })
    }

    pub fn cause(&self) -> Cause {
        let mut text = format!("error={}", self.kind());
        // The first name in a path is one that the server asked for. A later one may be a key that
        // the client chose.
        if let Some(name) = self.param.as_ref().and_then(|path| path.split(['.', '[']).next()) {
            text += &format!(" field={name}");
        }
        if self.is_loggable {
            text += &format!(" cause={:?}", self.message);
        }
        Cause(text)
    }
}

fn shorten(text: String) -> String {
    match text.floor_char_boundary(MAX_MESSAGE_BYTES) {
        end if end < text.len() => format!("{}...", &text[..end]),
        _ => text,
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let body = self.to_json().to_string();
        let mut response = (self.status, [(header::CONTENT_TYPE, JSON_TYPE)], body).into_response();
        response.extensions_mut().insert(self.cause());
        response.extensions_mut().insert(self.clone());
        let (name, value) = match self.status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

impl From<kvern::Error> for ApiError {
    fn from(error: kvern::Error) -> Self {
        use io::ErrorKind::{InvalidFilename, IsADirectory, NotFound};
        use kvern::Error::{ContextFull, File, Invalid, PoolFull, SavedState};
        match &error {
            ContextFull { tokens, context, .. } => {
                Self::too_long(*tokens, true, *context, "shorten it")
            }
            Invalid(_) | SavedState { .. } | PoolFull => Self::invalid(error.to_string()),
            File { cause, .. }
                if matches!(cause.kind(), NotFound | IsADirectory | InvalidFilename) =>
            {
                Self::invalid(error.to_string())
            }
            _ => Self::internal(error.to_string()),
        }
    }
}

/// A template fails on what a request gave it.
impl From<kvern::model::Error> for ApiError {
    fn from(error: kvern::model::Error) -> Self {
        Self::invalid(error.message())
    }
}

/// The panic's own message may quote the request, and the panic hook has already reported it.
impl From<tokio::task::JoinError> for ApiError {
    fn from(_: tokio::task::JoinError) -> Self {
        Self::internal("a thread panicked on this request: see the server's log")
    }
}
