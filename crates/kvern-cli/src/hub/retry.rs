//! Trying again after a failure that may pass.

use std::io;
use std::time::Duration;

use ureq::Body;
use ureq::http::{Response, StatusCode};

use crate::output::note;

const MOST_RETRIES: u32 = 4;
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// A server that asks for more gets an error passed on.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// Waits twice as long each time.
#[derive(Default)]
pub struct Backoff {
    retries: u32,
}

impl Backoff {
    /// False, at once, if there have been enough tries.
    pub fn wait(&mut self, cause: &str, asked: Option<Duration>) -> bool {
        let time = asked.unwrap_or(FIRST_WAIT * (1 << self.retries));
        if self.retries == MOST_RETRIES || time > LONGEST_WAIT {
            return false;
        }
        self.retries += 1;
        note!("hub: {cause}; trying again in {:.1} s", time.as_secs_f32());
        std::thread::sleep(time);
        true
    }

    /// Waits if a request is worth making again, and says whether it is.
    pub fn follows(&mut self, outcome: &Result<Response<Body>, ureq::Error>) -> bool {
        match outcome {
            Ok(response) => {
                let status = response.status();
                let seconds = response
                    .headers()
                    .get("retry-after")
                    .and_then(|it| it.to_str().ok()?.parse().ok());
                let may_pass = status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
                may_pass
                    && self.wait(
                        &format!("the server answered {status}"),
                        seconds.map(Duration::from_secs),
                    )
            }
            Err(error) => is_lost_connection(error) && self.wait(&error.to_string(), None),
        }
    }
}

/// A name that is not known, or a certificate that is not trusted, will be the same in a moment.
fn is_lost_connection(error: &ureq::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    match error {
        ureq::Error::Timeout(_) => true,
        ureq::Error::Io(error) => matches!(
            error.kind(),
            BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof
        ),
        _ => false,
    }
}
