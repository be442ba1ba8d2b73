//! Refusals, in the shape that llama-server's and OpenAI's clients both read.

use std::io;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::respond;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// The field at fault.
    param: Option<String>,
    /// The length of a prompt, and the context that it does not fit.
    excess: Option<[usize; 2]>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, excess: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// `fault` goes on from the field's name, as "must be a string" does.
    pub fn field(path: &str, fault: impl std::fmt::Display) -> Self {
        Self { param: Some(path.to_owned()), ..Self::invalid(format!("`{path}` {fault}")) }
    }

    pub fn too_long(tokens: usize, context: usize) -> Self {
        let message = format!(
            "the request ({tokens} tokens) exceeds the available context size ({context} tokens): \
             shorten it, or start the server with a larger -c"
        );
        Self { excess: Some([tokens, context]), ..Self::invalid(message) }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status.as_u16() {
            _ if self.excess.is_some() => "exceed_context_size_error",
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            500 => "server_error",
            501 => "not_supported_error",
            503 => "unavailable_error",
            _ => "invalid_request_error",
        };
        let mut error = json!({
            "code": self.status.as_u16(),
            "message": self.message,
            "type": kind,
            "param": self.param,
        });
        if let Some([tokens, context]) = self.excess {
            error["n_prompt_tokens"] = tokens.into();
            error["n_ctx"] = context.into();
        }
        json!({ "error": error })
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, respond::json(&self.to_json())).into_response();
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
            ContextFull { tokens, context, .. } => Self::too_long(*tokens, *context),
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
