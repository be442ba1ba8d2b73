//! Limits on the memory that a request holds, and that all requests hold together.
//!
//! Whatever grows with a request is counted in a [`Lease`] before it is allocated. Bodies have a
//! limit of their own, in `body.rs`, because a body can wait for memory.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use axum::http::StatusCode;

use crate::error::{ApiError, Result};

/// This much of each lease does not count toward the total. So large requests cannot crowd out
/// small ones, or a stream whose client keeps up.
pub const FREE_BYTES: usize = 64 << 10;

pub struct Memory {
    requests: Arc<Budget>,
    responses: Arc<Budget>,
}

impl Memory {
    pub fn new() -> Self {
        Self {
            requests: Budget::new("running and waiting requests", 512 << 20),
            responses: Budget::new("responses that have not been read", 512 << 20),
        }
    }

    /// For the prompts and settings of all the texts that one body asks for.
    pub fn request(&self) -> Lease {
        let what = "the prompts and settings, with a copy for each of `n` texts, are";
        Lease::new(&self.requests, what, 64 << 20)
    }

    pub fn response(&self) -> Lease {
        Lease::new(&self.responses, "the response is", 128 << 20)
    }

    /// For the tokens that a stream's client has yet to read.
    pub fn backlog(&self) -> Lease {
        Lease::new(&self.responses, "the tokens that the client has left unread are", 32 << 20)
    }
}

/// Bytes that all clients share.
struct Budget {
    holders: &'static str,
    limit: usize,
    used: AtomicUsize,
}

impl Budget {
    fn new(holders: &'static str, limit: usize) -> Arc<Self> {
        Arc::new(Self { holders, limit, used: AtomicUsize::new(0) })
    }

    fn take(&self, bytes: usize) -> Result<()> {
        if self.used.fetch_add(bytes, Ordering::Relaxed) + bytes <= self.limit {
            return Ok(());
        }
        self.give_back(bytes);
        Err(ApiError::unavailable(format!(
            "{} have reached their limit of {} MiB: try again when a request has ended",
            self.holders,
            self.limit >> 20
        )))
    }

    fn give_back(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Ordering::Relaxed);
    }
}

/// One request's share of a budget, which returns to it when this is dropped.
pub struct Lease {
    budget: Arc<Budget>,
    /// Starts the sentence that ends in "over the limit".
    subject: &'static str,
    limit: usize,
    bytes: Mutex<usize>,
}

impl Lease {
    fn new(budget: &Arc<Budget>, subject: &'static str, limit: usize) -> Self {
        Self { budget: Arc::clone(budget), subject, limit, bytes: Mutex::new(0) }
    }

    /// Changes nothing if it fails.
    pub fn grow(&self, more: usize) -> Result<()> {
        let mut bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        let grown = bytes.saturating_add(more);
        if grown > self.limit {
            let message = format!("{} over the limit of {} MiB", self.subject, self.limit >> 20);
            return Err(ApiError::logged(StatusCode::BAD_REQUEST, message));
        }
        if grown > FREE_BYTES {
            self.budget.take(counted(grown) - counted(*bytes))?;
        }
        *bytes = grown;
        Ok(())
    }

    pub fn shrink(&self, less: usize) {
        let mut bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        let shrunk = bytes.saturating_sub(less);
        self.budget.give_back(counted(*bytes) - counted(shrunk));
        *bytes = shrunk;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink(usize::MAX);
    }
}

fn counted(bytes: usize) -> usize {
    bytes.saturating_sub(FREE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_budget_refuses_large_leases_alone_and_recovers() {
        let memory = Memory::new();
        let mut large = Vec::from_iter((0..4).map(|_| memory.response()));
        for lease in &large {
            lease.grow(128 << 20).unwrap();
        }
        assert!(large[0].grow(1).unwrap_err().to_string().contains("limit of 128 MiB"));

        let late = memory.backlog();
        late.grow(FREE_BYTES).unwrap();
        assert_eq!(late.grow(1 << 20).unwrap_err().to_json()["error"]["code"], 503);
        large.pop();
        late.grow(1 << 20).unwrap();

        drop((large, late));
        assert_eq!(memory.responses.used.load(Ordering::Relaxed), 0);
    }
}
