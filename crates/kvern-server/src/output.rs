//! The bytes of a response, counted against the limits on memory as they are written.

use std::io::{self, Write};

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::error::{ApiError, JSON_TYPE, Result};
use crate::memory::{FREE_BYTES, Lease};

/// A response whose size does not depend on the request.
pub fn json(value: &Value) -> Response {
    ([(CONTENT_TYPE, JSON_TYPE)], value.to_string()).into_response()
}

/// A JSON body, or some events of a stream.
pub struct Output {
    bytes: Vec<u8>,
    lease: Lease,
    /// The lease grows in steps, and has this size.
    leased: usize,
}

impl Output {
    pub fn new(lease: Lease) -> Self {
        // Room for a token's event.
        Self { bytes: Vec::with_capacity(512), lease, leased: 0 }
    }

    pub fn text(&mut self, text: &str) -> Result<()> {
        self.append(text.as_bytes())
    }

    pub fn value(&mut self, value: &impl Serialize) -> Result<()> {
        serde_json::to_writer(self, value).map_err(|error| {
            let error = io::Error::from(error).downcast::<ApiError>();
            error.unwrap_or_else(|_| ApiError::internal("the response cannot be written as JSON"))
        })
    }

    /// A server-sent event.
    pub fn event(&mut self, value: &impl Serialize) -> Result<()> {
        self.text("data: ")?;
        self.value(value)?;
        self.text("\n\n")
    }

    /// The same for an object whose `type` is also the event's name.
    pub fn typed_event(&mut self, value: &Value) -> Result<()> {
        self.text(&format!("event: {}\n", value["type"].as_str().unwrap_or_default()))?;
        self.event(value)
    }

    /// The lease lasts until the bytes have been sent.
    pub fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let length = self.bytes.len() + bytes.len();
        if length > self.leased {
            let leased = length.next_multiple_of(FREE_BYTES);
            self.lease.grow(leased - self.leased)?;
            self.leased = leased;
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }
}

impl AsRef<[u8]> for Output {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl IntoResponse for Output {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, JSON_TYPE)], self.into_bytes()).into_response()
    }
}

/// Serializes an iterator as an array, without collecting it.
pub struct Array<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Array<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}
