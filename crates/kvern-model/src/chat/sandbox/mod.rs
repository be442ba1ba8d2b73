//! Bounds the time, memory and stack that a template takes.
//!
//! minijinja's fuel pays for instructions and for new strings and lists, but not for walking
//! through values. Values share their parts, so sixty cheap steps make a list that can never be
//! printed or compared. So the source is rewritten ([`rewrite`]) to pass each operand through a
//! check that pays for all it holds ([`scale`]), and builtins whose work is the product of their
//! inputs pay for that first ([`builtins`]).

mod builtins;
mod rewrite;
mod scale;
mod tags;

use std::thread;

use minijinja::{Environment, Error, ErrorKind, Template, Value};

/// One unit pays for an instruction, 64 new bytes or a look at 256. A real template spends a few
/// hundred on a message.
const FUEL: u64 = 10_000_000;
/// Many times what the deepest permitted source, value or chain of macros takes.
const STACK_BYTES: usize = 64 << 20;

/// Makes `environment` safe for one template, and compiles that.
pub(super) fn compile(
    environment: &mut Environment<'static>,
    name: &'static str,
    source: &str,
) -> Result<(), Error> {
    environment.set_fuel(Some(FUEL));
    scale::install(environment);
    builtins::install(environment);
    on_own_stack(|| environment.add_template_owned(name, rewrite::template(source)?))
}

pub(super) fn render(template: &Template, context: Value) -> Result<String, Error> {
    let text = on_own_stack(|| template.render(context))?;
    scale::check_size(text.len()).map(|()| text)
}

/// The caller's stack may be small, and a panic in minijinja ends this thread alone.
fn on_own_stack<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("chat template".into()).stack_size(STACK_BYTES);
        let thread = builder.spawn_scoped(scope, work);
        let outcome = thread.map_err(|error| refuse(format!("no thread for it: {error}")))?.join();
        outcome.unwrap_or_else(|_| Err(refuse("it met a fault in the template engine")))
    })
}

fn refuse(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}
