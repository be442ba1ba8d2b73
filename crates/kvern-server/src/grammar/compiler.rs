//! Compiles grammars, each on a thread of its own and within a deadline.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use kvern::{Constraint, Tokenizer};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use tokio::sync::{Semaphore, oneshot};

use crate::error::{ApiError, Result};
use crate::markers;

pub const MAX_BYTES: usize = 256 << 10;
/// For what the estimate of a schema's cost has missed.
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_THREADS: usize = 4;
/// In a schema with cycles, llguidance may find a deeper path than the estimate did. This is room
/// for one through as many subschemas as there may be. Only the pages in use take memory.
const STACK_BYTES: usize = 256 << 20;

/// A grammar that has yet to be compiled.
pub struct Source {
    /// The field of the request that asked for it.
    field: &'static str,
    lark: String,
}

impl Source {
    pub fn new(field: &'static str, lark: String) -> Result<Self> {
        if lark.len() > MAX_BYTES {
            return Err(refusal(
                field,
                &format!("it is over the limit of {} KiB", MAX_BYTES >> 10),
            ));
        }
        Ok(Self { field, lark })
    }

    /// A rough size of the compiled grammar, and of each [`Grammar::constraint`] of it.
    pub fn compiled_bytes(&self) -> [usize; 2] {
        [64 * self.lark.len(), 4 * self.lark.len()]
    }
}

pub struct Compiler {
    tokenizer: Tokenizer,
    vocab_size: usize,
    end_tokens: Vec<u32>,
    /// Holds a trie of the vocabulary, which takes a while to build.
    factory: OnceLock<Result<ParserFactory, String>>,
    threads: Arc<Semaphore>,
}

impl Compiler {
    pub fn new(tokenizer: Tokenizer, vocab_size: usize, end_tokens: Vec<u32>) -> Self {
        let threads = Arc::new(Semaphore::new(MAX_THREADS));
        Self { tokenizer, vocab_size, end_tokens, factory: OnceLock::new(), threads }
    }

    /// Does now what the first grammar would otherwise wait for.
    pub fn warm_up(&self) {
        let _ = self.factory();
    }

    /// Dropping the future, as a client's hanging up does, ends the work at the next point where
    /// llguidance can stop: before it starts, or after it has built the parser.
    pub async fn compile(self: &Arc<Self>, source: Source) -> Result<Grammar> {
        let Source { field, lark } = source;
        let permit = Arc::clone(&self.threads).acquire_owned().await;
        let (sender, receiver) = oneshot::channel();
        let compiler = Arc::clone(self);
        let work = move || {
            let _permit = permit;
            let grammar = compiler.build(lark, || !sender.is_closed());
            let _ = sender.send(grammar);
        };
        let thread = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        thread.spawn(work).map_err(|error| {
            ApiError::unavailable(format!("cannot start a thread to compile the grammar: {error}"))
        })?;
        match tokio::time::timeout(DEADLINE, receiver).await {
            Ok(Ok(grammar)) => grammar.map_err(|cause| refusal(field, &cause)),
            Ok(Err(_)) => Err(ApiError::internal("the grammar's compiler panicked")),
            Err(_) => {
                let seconds = DEADLINE.as_secs();
                Err(refusal(field, &format!("compiling it took over the limit of {seconds} s")))
            }
        }
    }

    fn build(&self, lark: String, is_wanted: impl Fn() -> bool) -> Result<Grammar, String> {
        let check_wanted = || if is_wanted() { Ok(()) } else { Err("the client has left") };
        let factory = self.factory()?;
        check_wanted()?;
        let parser = factory.create_parser(TopLevelGrammar::from_lark(lark));
        check_wanted()?;
        // Some faults show only in the first mask.
        let mut matcher = Matcher::new(parser);
        matcher.compute_mask_or_eos().map_err(|error| describe(&error))?;
        Ok(Grammar(matcher))
    }

    fn factory(&self) -> Result<&ParserFactory, String> {
        self.factory.get_or_init(|| self.new_factory()).as_ref().map_err(String::clone)
    }

    fn new_factory(&self) -> Result<ParserFactory, String> {
        let Self { tokenizer, end_tokens, .. } = self;
        // An empty word is never allowed. A word that starts with 0xff is special to llguidance.
        let word = |id| match tokenizer.token_bytes(id) {
            _ if end_tokens.contains(&id) => b"\xff<end>".to_vec(),
            _ if tokenizer.is_control(id) && markers::of_token(tokenizer, id).is_none() => vec![],
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => vec![],
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..self.vocab_size as u32).map(word).collect();
        let end = end_tokens.first().ok_or("the model has no token that ends a text")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, *end), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(end_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| describe(&error))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

fn refusal(field: &str, cause: &str) -> ApiError {
    ApiError::field(field, format!("cannot be enforced: {cause}"))
}

/// One line for an error of llguidance's, which speaks of a grammar that the client never saw.
fn describe(error: &impl Display) -> String {
    let text = error.to_string();
    let first = text.lines().next().unwrap_or_default();
    let placed = first.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let cause = placed.map_or(first, |(_, cause)| cause);
    if cause.contains("Current row has") {
        return "more than the limit of about 500 optional properties or alternatives can come next".into();
    }
    // The fault in a pattern comes after a copy of the pattern.
    match text.lines().find_map(|line| line.strip_prefix("error: ")) {
        Some(fault) if cause.ends_with(':') => format!("{cause} {fault}"),
        _ => cause.into(),
    }
}

pub struct Grammar(Matcher);

impl Grammar {
    /// A matcher for one text. Those of one grammar share its lexer, which is most of the memory.
    pub fn constraint(&self) -> Box<dyn Constraint> {
        Box::new(Self(self.0.clone()))
    }
}

impl Constraint for Grammar {
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        let allowed = self.0.compute_mask_or_eos().map_err(|error| describe(&error))?;
        let words = allowed.as_slice().iter().chain(std::iter::repeat(&0));
        for (logits, word) in logits.chunks_mut(32).zip(words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        // Once the text is whole, only an end token can have been chosen.
        if self.0.is_stopped() {
            return Ok(());
        }
        self.0.consume_token(token).map_err(|error| describe(&error))
    }
}
