//! One list of cases that every backend and instruction set must pass.
//!
//! Sizes lie under, on and over tile edges. Buffers start as NaN, and what a case does not use
//! must stay as it was. A kernel's error and a format's loss are bounded apart.

mod cache;
mod check;
mod convert;
mod experts;
mod feed_forward;
mod feedback;
mod indexer;
mod matmul;
mod recurrent;
mod rows;
mod streams;
mod top_k;
mod vectors;

use std::fmt;

#[doc(hidden)]
pub use experts::offload_cases;
pub use recurrent::other_head_size_cases;
pub use vectors::vector_cases;

use crate::{Backend, Error, OpKind};

/// How a case ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    /// The results are within their bounds.
    Passed,
    /// The backend says that it cannot run the op, for this reason.
    Unsupported(String),
    /// A result is wrong, or the backend failed.
    Failed(String),
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<kvern_formats::Error> for Outcome {
    fn from(error: kvern_formats::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// `Ok` while a case may go on.
type Check<T = ()> = Result<T, Outcome>;
type Body = dyn Fn(&dyn Backend) -> Check + Send + Sync;

/// One op, with one choice of types, shapes and data.
pub struct Case {
    /// The op under test.
    pub op: OpKind,
    /// Its parameters, as `key=value` pairs with commas between.
    pub name: String,
    is_essential: bool,
    body: Box<Body>,
}

impl Case {
    fn new(
        op: OpKind,
        name: String,
        body: impl Fn(&dyn Backend) -> Check + Send + Sync + 'static,
    ) -> Self {
        Self { op, name, is_essential: true, body: Box::new(body) }
    }

    fn essential_if(self, is_essential: bool) -> Self {
        Self { is_essential, ..self }
    }

    /// Whether even a device that the processor emulates should run it. The essential cases reach
    /// every op, every type and every sort of shape and data. The others combine those anew.
    #[doc(hidden)]
    pub fn is_essential(&self) -> bool {
        self.is_essential
    }

    /// Runs the case on a backend.
    pub fn run(&self, backend: &dyn Backend) -> Outcome {
        (self.body)(backend).err().unwrap_or(Outcome::Passed)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.op, self.name)
    }
}

/// All the cases that compare a backend with [`crate::Reference`], grouped by op.
pub fn cases() -> Vec<Case> {
    let groups = [
        matmul::cases,
        feed_forward::cases,
        experts::cases,
        cache::cases,
        convert::cases,
        feedback::cases,
        rows::cases,
        recurrent::cases,
        top_k::cases,
        streams::cases,
        indexer::cases,
    ];
    let mut cases: Vec<_> = groups.into_iter().flat_map(|cases| cases()).collect();
    cases.sort_by_key(|case| case.op);
    cases
}

/// For a backend's own tests: panics, listing the culprits, unless there are cases and every one
/// of them passes.
pub fn assert_all_pass(backend: &dyn Backend, cases: impl IntoIterator<Item = Case>) {
    let outcomes: Vec<_> = cases.into_iter().map(|case| (case.run(backend), case)).collect();
    assert!(!outcomes.is_empty(), "no case was selected");
    let failures = outcomes.iter().filter(|(outcome, _)| *outcome != Outcome::Passed);
    let failures: Vec<_> = failures.map(|(outcome, case)| format!("{case}: {outcome:?}")).collect();
    let device = &backend.info().name;
    assert!(
        failures.is_empty(),
        "{} of {} cases on {device}:\n{}",
        failures.len(),
        outcomes.len(),
        failures.join("\n")
    );
}
