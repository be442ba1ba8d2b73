//! What can go wrong while a program is built, loaded or run.

/// A failure of an op or a device.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A program, batch or transfer whose shapes or indices do not fit. Nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// Something that this device cannot do.
    #[error("{0}")]
    Unsupported(String),
    /// An allocation failed, or would pass a limit of the device.
    #[error("{0}")]
    OutOfMemory(String),
    /// The device or its driver failed.
    #[error("{0}")]
    Device(String),
    /// The system stopped the device's work, as iOS does for an app in the background. Nothing was
    /// changed, and the same call may succeed later.
    #[error("{0}")]
    Interrupted(String),
}

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<kvern_formats::Error> for Error {
    fn from(error: kvern_formats::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
