//! Compiles grammars for one vocabulary.

use std::fmt::{self, Display};
use std::sync::{Arc, OnceLock};
use std::thread;

use kvern::Tokenizer;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::calls::ToolRules;
use super::{Cause, Rules};
use crate::dialect::marker_tokens;
use crate::{Guide, Result};

/// In a schema with cycles, llguidance may find a deeper path than the estimate of its cost did.
/// This is room for one through as many subschemas as there may be. Only the pages in use take memory.
const STACK_BYTES: usize = 256 << 20;

/// Compiles [`Rules`]. Clones share the work that is done once for a vocabulary.
#[derive(Clone)]
pub struct Compiler(Arc<Vocabulary>);

pub(crate) struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// The control tokens that a grammar sees as their names. It never allows another.
    pub markers: Vec<u32>,
    /// Holds a trie of the vocabulary, which takes a while to build.
    factory: OnceLock<Result<ParserFactory, Cause>>,
}

impl Compiler {
    /// Nothing is built until it is needed.
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let markers = marker_tokens(tokenizer);
        Self(Arc::new(Vocabulary {
            tokenizer: tokenizer.clone(),
            markers,
            factory: OnceLock::new(),
        }))
    }

    /// Does now what the first grammar would otherwise wait for.
    pub fn warm_up(&self) {
        let _ = self.0.factory();
    }

    /// A guide for one text. Clone it for more.
    pub fn compile(&self, rules: &Rules) -> Result<Guide> {
        self.compile_while(rules, &|| true)
    }

    /// The same, which gives up at the next point where it can once `is_wanted` says no.
    #[doc(hidden)]
    pub fn compile_while(
        &self,
        rules: &Rules,
        is_wanted: &(dyn Fn() -> bool + Sync),
    ) -> Result<Guide> {
        let work = || self.0.best_matcher(rules, is_wanted);
        let compile = || {
            thread::scope(|scope| {
                let thread = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
                let thread = thread.spawn_scoped(scope, work);
                let thread =
                    thread.map_err(|error| format!("no thread can be started for it: {error}"))?;
                thread.join().map_err(|_| "its compiler panicked".to_owned())?
            })
        };
        let matcher = match (!rules.frame.is_empty()).then(compile).transpose() {
            Ok(matcher) => matcher,
            Err(cause) if !rules.is_optional => return Err(rules.refusal(cause)),
            Err(_) => {
                // The cause may quote the request, which the log must not.
                tracing::warn!(
                    "calls are not held to their schemas, which do not compile together"
                );
                None
            }
        };
        Ok(Guide::new(Arc::clone(&self.0), matcher, rules.follower.clone()))
    }
}

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiler").finish_non_exhaustive()
    }
}

impl Vocabulary {
    /// What a token is to a grammar. One that is nothing is never allowed.
    pub fn word(&self, id: u32) -> &[u8] {
        match self.tokenizer.token_bytes(id) {
            _ if self.tokenizer.is_control(id) && !self.markers.contains(&id) => &[],
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => &[],
            bytes => bytes,
        }
    }

    /// With each tool's schema, or without those that do not compile and need not.
    fn best_matcher(&self, rules: &Rules, is_wanted: &dyn Fn() -> bool) -> Result<Matcher, Cause> {
        let build = |frame: &str, tools: &[(&ToolRules, &str)]| {
            let mut lark = frame.to_owned();
            if !tools.is_empty() {
                let names = Vec::from_iter(tools.iter().map(|(tool, _)| tool.name.as_str()));
                lark += &format!("call: {}\n", names.join(" | "));
                lark.extend(tools.iter().map(|(_, rules)| *rules));
            }
            self.matcher(lark, is_wanted)
        };
        let mut tools = Vec::from_iter(rules.tools.iter().map(|tool| (tool, tool.exact.as_str())));
        let cause = match build(&rules.frame, &tools) {
            Ok(matcher) => return Ok(matcher),
            Err(cause) => cause,
        };
        let mut loosened = 0;
        for entry in &mut tools {
            if let Some(loose) = &entry.0.loose
                && build("start: call\n", &[*entry]).is_err()
            {
                entry.1 = loose;
                loosened += 1;
            }
        }
        if loosened == 0 || !is_wanted() {
            return Err(cause);
        }
        tracing::warn!("{loosened} tools take any arguments, since their schemas do not compile");
        build(&rules.frame, &tools)
    }

    fn matcher(&self, lark: String, is_wanted: &dyn Fn() -> bool) -> Result<Matcher, Cause> {
        let check_wanted = || if is_wanted() { Ok(()) } else { Err("it is no longer wanted") };
        let factory = self.factory()?;
        check_wanted()?;
        let parser = factory.create_parser(TopLevelGrammar::from_lark(lark));
        check_wanted()?;
        // Some faults show only in the first mask.
        let mut matcher = Matcher::new(parser);
        matcher.compute_mask_or_eos().map_err(|error| describe(&error))?;
        Ok(matcher)
    }

    fn factory(&self) -> Result<&ParserFactory, Cause> {
        self.factory.get_or_init(|| self.new_factory()).as_ref().map_err(String::clone)
    }

    fn new_factory(&self) -> Result<ParserFactory, Cause> {
        let tokenizer = &self.tokenizer;
        let ids = 0..tokenizer.vocab_size() as u32;
        let ends = Vec::from_iter(ids.clone().filter(|&id| tokenizer.is_end_of_generation(id)));
        // A word that starts with 0xff is special to llguidance.
        let word =
            |id| if ends.contains(&id) { b"\xff<end>".to_vec() } else { self.word(id).to_vec() };
        let words = Vec::from_iter(ids.map(word));
        let end = ends.first().ok_or("the model has no token that ends a text")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, *end), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| describe(&error))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

/// One line for an error of llguidance's, which speaks of a grammar that the client never saw.
pub(crate) fn describe(error: &impl Display) -> Cause {
    let text = error.to_string();
    let first = text.lines().next().unwrap_or_default();
    let placed = first.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let cause = placed.map_or(first, |(_, cause)| cause);
    let cause = cause.trim_start_matches("failed to compile JSON schema: ");
    if cause.contains("Current row has") {
        return "more than the limit of about 500 optional properties or alternatives can come next".into();
    }
    if cause.starts_with("oneOf constraints") {
        return "the choices of a `oneOf` may overlap: use `anyOf`, or leave `strict` out".into();
    }
    if let Some(keywords) = cause.strip_prefix("Unimplemented keys: ") {
        return format!("no grammar can keep to {keywords}: leave that out, or leave `strict` out");
    }
    // The fault in a pattern comes after a copy of the pattern.
    match text.lines().find_map(|line| line.strip_prefix("error: ")) {
        Some(fault) if cause.ends_with(':') => format!("{cause} {fault}"),
        _ => cause.into(),
    }
}
