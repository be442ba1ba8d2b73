//! What can go wrong in the engine.

use std::io;
use std::path::PathBuf;

use crate::Shortage;

/// A failure. Each displays as one line that holds its whole cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files cannot be used.
    #[error(transparent)]
    Model(#[from] kvern_model::Error),
    /// A device failed, ran out of memory or cannot do what was asked.
    #[error(transparent)]
    Backend(#[from] kvern_ops::Error),
    /// No device fits the choice.
    #[error("{0}")]
    NoDevice(String),
    /// An option or argument is out of range. Nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// A sequence would outgrow the context. Nothing was changed.
    #[error("{tokens} tokens do not fit a context of {context}")]
    #[non_exhaustive]
    ContextFull {
        /// The length that it would have had.
        tokens: usize,
        /// The most that it may have.
        context: usize,
    },
    /// A session would not fit its GPU. Nothing was loaded.
    #[error("{0}")]
    DoesNotFit(Box<Shortage>),
    /// The caller stopped a prompt. What had been computed of it stays for reuse.
    #[error("the prompt was cancelled")]
    Cancelled,
    /// The model computed an infinity or a NaN.
    #[error(
        "the model's logits are not finite: its weights may be damaged, or the device at fault"
    )]
    NonFiniteLogits,
    /// Running requests hold so much of an engine's pool that there is no room. Nothing was changed.
    #[error("running requests hold too much of the cache: try again when one has finished")]
    PoolFull,
    /// A saved sequence is damaged, or is for another model, cache type or release. Nothing was
    /// changed.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    SavedState {
        /// Which file.
        path: PathBuf,
        /// What does not match.
        cause: String,
    },
    /// A file cannot be read or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// Which file.
        path: PathBuf,
        /// Why not.
        cause: io::Error,
    },
}

impl Error {
    /// Whether the system stopped a GPU's work, which a later try may get past.
    pub(crate) fn is_interruption(&self) -> bool {
        matches!(self, Self::Backend(kvern_ops::Error::Interrupted(_)))
    }

    /// Whether the cache lacked pages or memory, which others may yet free.
    pub(crate) fn is_shortage(&self) -> bool {
        matches!(self, Self::PoolFull | Self::Backend(kvern_ops::Error::OutOfMemory(_)))
    }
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
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
