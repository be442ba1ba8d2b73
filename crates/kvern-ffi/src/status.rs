//! How a failure, or a panic, becomes a status and a message.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use kvern::model::ErrorKind;
use kvern::ops;

/// How a call ended. Later versions may add statuses, so take any but `KVERN_OK` as a failure.
pub type KvernStatus = i32;

/// It worked.
pub const KVERN_OK: KvernStatus = 0;
/// A failure that has no status of its own.
pub const KVERN_FAILED: KvernStatus = 1;
/// An argument is null, out of range or not UTF-8, or a chat template refused the messages.
pub const KVERN_INVALID_ARGUMENT: KvernStatus = 2;
/// The output needs more room, and `*length` says how much.
pub const KVERN_BUFFER_TOO_SMALL: KvernStatus = 3;
/// The model, the device or this version of the library does not have what was asked for.
pub const KVERN_UNSUPPORTED: KvernStatus = 4;
/// A model's files are missing, unreadable or damaged.
pub const KVERN_MODEL_ERROR: KvernStatus = 5;
/// The device is missing, or it failed.
pub const KVERN_DEVICE_ERROR: KvernStatus = 6;
/// The device has no room.
pub const KVERN_OUT_OF_MEMORY: KvernStatus = 7;
/// The tokens do not fit the session's context.
pub const KVERN_CONTEXT_FULL: KvernStatus = 8;
/// A saved state cannot be written or read, or is for another model or cache type.
pub const KVERN_STATE_ERROR: KvernStatus = 9;
/// The session is in another call: on another thread, or the one whose callback is running.
pub const KVERN_BUSY: KvernStatus = 10;
/// A bug in kvern. A session in which it happened can only be freed.
pub const KVERN_PANIC: KvernStatus = 11;
/// The system stopped the GPU's work, as iOS does for an app in the background. The session is as it
/// was, and the same call may succeed later.
pub const KVERN_INTERRUPTED: KvernStatus = 12;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The cause of this thread's latest failure, or "" if it has had none. The string lives until
/// the thread's next failure, or its end.
#[unsafe(no_mangle)]
pub extern "C" fn kvern_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) struct Failure {
    status: KvernStatus,
    message: String,
}

pub(crate) type Result<T = (), E = Failure> = std::result::Result<T, E>;

impl Failure {
    pub(crate) fn new(status: KvernStatus, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(KVERN_INVALID_ARGUMENT, message)
    }

    fn of_panic(payload: &(dyn Any + Send)) -> Self {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let cause = formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Self::new(KVERN_PANIC, format!("this is a bug in kvern, so please report it: {cause}"))
    }
}

impl<E: Into<kvern::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        use kvern::Error::*;
        let error = error.into();
        let status = match &error {
            Model(error) => match error.kind() {
                ErrorKind::Unsupported | ErrorKind::NoVocabulary => KVERN_UNSUPPORTED,
                ErrorKind::ChatRefused | ErrorKind::BadOption => KVERN_INVALID_ARGUMENT,
                _ => KVERN_MODEL_ERROR,
            },
            Invalid(_) | Backend(ops::Error::Invalid(_)) => KVERN_INVALID_ARGUMENT,
            Backend(ops::Error::Unsupported(_)) => KVERN_UNSUPPORTED,
            DoesNotFit(_) | Backend(ops::Error::OutOfMemory(_)) => KVERN_OUT_OF_MEMORY,
            Backend(ops::Error::Interrupted(_)) => KVERN_INTERRUPTED,
            NoDevice(_) | Backend(_) => KVERN_DEVICE_ERROR,
            ContextFull { .. } => KVERN_CONTEXT_FULL,
            // Saved states are the only files, apart from a model's, that the ABI touches.
            SavedState { .. } | File { .. } => KVERN_STATE_ERROR,
            _ => KVERN_FAILED,
        };
        Self::new(status, error.to_string())
    }
}

/// Runs the body of an exported function. Of what outlives a call, only a session changes, and
/// its lock remembers a panic.
pub(crate) fn guard(body: impl FnOnce() -> Result) -> KvernStatus {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    let Err(failure) = outcome.unwrap_or_else(|payload| Err(Failure::of_panic(&*payload))) else {
        return KVERN_OK;
    };
    // A thread that is ending has nowhere to keep the message.
    let _ = LAST_ERROR.try_with(|message| message.replace(c_string(&failure.message)));
    failure.status
}

/// A NUL would cut the text short, so it is spelled out.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_keeps_its_whole_message() {
        assert_eq!(guard(|| panic!("row {}\0is missing", std::hint::black_box(7))), KVERN_PANIC);
        let message = LAST_ERROR.with_borrow(|message| message.to_string_lossy().into_owned());
        assert!(message.ends_with("row 7\\0is missing"), "{message}");
    }
}
