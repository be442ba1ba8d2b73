//! Ctrl-C that stops an answer, and not the program.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

static IS_PENDING: AtomicBool = AtomicBool::new(false);

/// From now on, Ctrl-C only makes [`is_pending`] true. A second before [`clear`] ends the process.
pub fn catch() -> Result<()> {
    Ok(ctrlc::set_handler(|| {
        if IS_PENDING.swap(true, Ordering::Relaxed) {
            std::process::exit(130);
        }
    })?)
}

pub fn is_pending() -> bool {
    IS_PENDING.load(Ordering::Relaxed)
}

pub fn clear() {
    IS_PENDING.store(false, Ordering::Relaxed);
}
