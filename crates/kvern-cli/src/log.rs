//! Sends the libraries' `tracing` events to standard error.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;

use crate::output::note;

/// How many lines may wait for a standard error that is blocked. Later ones are dropped.
const MAX_WAITING_LINES: usize = 4096;
/// How long the end of the process waits for them.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping this gives the lines that are still waiting time to be written.
pub struct Log(Option<Arc<Queue>>);

/// A server's lines go through a thread of their own. Otherwise a full pipe or a paused terminal
/// would stall whichever thread logs next.
pub fn start(is_verbose: bool, is_server: bool) -> io::Result<Log> {
    let queue = is_server.then(Queue::start).transpose()?;
    let writer = match &queue {
        Some(queue) => BoxMakeWriter::new(Arc::clone(queue)),
        None => BoxMakeWriter::new(io::stderr),
    };
    let filter = if is_verbose {
        Targets::new().with_default(LevelFilter::DEBUG)
    } else {
        Targets::new()
            .with_default(LevelFilter::WARN)
            .with_target("kvern_server", LevelFilter::INFO)
            .with_target("kvern::vetting", LevelFilter::INFO)
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(writer)
        .log_internal_errors(false)
        .with_target(false)
        .without_time();
    tracing_subscriber::registry().with(lines).with(filter).init();
    Ok(Log(queue))
}

impl Drop for Log {
    fn drop(&mut self) {
        let Some(queue) = &self.0 else { return };
        let started = Instant::now();
        while queue.waiting.load(Ordering::Acquire) > 0 && started.elapsed() < FLUSH_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

struct Queue {
    lines: SyncSender<Vec<u8>>,
    waiting: AtomicUsize,
    dropped: AtomicUsize,
}

impl Queue {
    fn start() -> io::Result<Arc<Self>> {
        let (lines, receiver) = mpsc::sync_channel(MAX_WAITING_LINES);
        let queue = Arc::new(Self { lines, waiting: 0.into(), dropped: 0.into() });
        let shared = Arc::clone(&queue);
        thread::Builder::new().name("log".into()).spawn(move || shared.drain(&receiver))?;
        Ok(queue)
    }

    fn drain(&self, lines: &Receiver<Vec<u8>>) {
        for line in lines {
            let _ = io::stderr().write_all(&line);
            if let count @ 1.. = self.dropped.swap(0, Ordering::Relaxed) {
                note!(
                    "note: {count} lines of the log were dropped while standard error was blocked"
                );
            }
            self.waiting.fetch_sub(1, Ordering::Release);
        }
    }
}

/// The subscriber writes each line in one call.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        if self.lines.try_send(line.to_vec()).is_err() {
            self.waiting.fetch_sub(1, Ordering::Relaxed);
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
