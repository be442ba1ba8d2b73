//! Why a conversation cannot be answered as it was asked.

/// A failure. Each displays as one line that holds its whole cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The template does not compile, or refuses the messages.
    #[error(transparent)]
    Template(#[from] kvern::model::Error),
    /// The generator has failed.
    #[error(transparent)]
    Engine(#[from] kvern::Error),
    /// The request contradicts itself.
    #[error("{0}")]
    Invalid(String),
    /// A tool's schema or grammar cannot be enforced, for this reason.
    #[error("the tools cannot be enforced: {0}")]
    Tools(String),
    /// The same for the schema or grammar of the answer.
    #[error("the grammar or schema cannot be enforced: {0}")]
    Grammar(String),
}

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;
