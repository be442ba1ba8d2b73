//! Text to tokens and back, for byte-level and SentencePiece BPE vocabularies.
//!
//! Encoding finds the tokens that match whole ([`added`]), cuts the text between them into pieces
//! ([`steps`]) and merges each piece's characters ([`bpe`]). Nothing recurses on the input or
//! backtracks, so encoding cannot fail, however long a line or a run of spaces is.

mod added;
mod bpe;
mod definition;
mod ends;
mod infill;
mod limits;
mod pattern;
mod spelling;
mod steps;
mod stream;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use self::added::Matcher;
use self::bpe::{Bpe, Scratch};
pub(crate) use self::definition::{Definition, Edges, Merges, Token, TokenKind};
pub use self::infill::InfillTokens;
pub(crate) use self::limits::Limits;
pub use self::limits::TooLong;
pub(crate) use self::pattern::{GPT2_PATTERN, Pattern};
pub(crate) use self::spelling::{SPACE_MARK, Spelling};
pub(crate) use self::steps::{Matches, Prepend, Step};
pub use self::stream::StreamDecoder;
use crate::error::{Error, Result};

/// Matching may read this far ahead at every position of a text.
const MAX_TOKEN_BYTES: usize = 4096;

/// How [`Tokenizer::encode`] treats special tokens. The default does nothing special.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EncodeOptions {
    /// Add the tokens that the model expects around a text, which usually means a leading BOS.
    pub add_special: bool,
    /// Turn text such as `<|im_end|>` into that control token. Leave it off for untrusted text.
    pub parse_special: bool,
}

impl EncodeOptions {
    /// Sets [`add_special`](Self#structfield.add_special).
    #[must_use]
    pub fn add_special(self, add_special: bool) -> Self {
        Self { add_special, ..self }
    }

    /// Sets [`parse_special`](Self#structfield.parse_special).
    #[must_use]
    pub fn parse_special(self, parse_special: bool) -> Self {
        Self { parse_special, ..self }
    }
}

/// A model's tokenizer. Clones share one vocabulary.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<Inner>,
}

struct Inner {
    added: Matcher,
    added_and_control: Matcher,
    control: Matcher,
    steps: Vec<Step>,
    bpe: Bpe,
    prepends_space: bool,
    /// What every token stands for: token `id` is `bytes[offsets[id]..offsets[id + 1]]`.
    bytes: Vec<u8>,
    offsets: Vec<usize>,
    kinds: Vec<TokenKind>,
    bos: Option<u32>,
    eos: Option<u32>,
    infill: InfillTokens,
    prefix: Vec<u32>,
    suffix: Vec<u32>,
    ends: Vec<u32>,
    suppressed: Vec<u32>,
}

impl Tokenizer {
    pub(crate) fn new(path: &Path, mut definition: Definition) -> Result<Self> {
        check_ids(path, &definition)?;
        for (id, token) in definition.tokens.iter().enumerate() {
            let spelling = &token.spelling;
            if spelling.len() > MAX_TOKEN_BYTES {
                let what = format!("token {id}, of {} bytes,", spelling.len());
                let instead = format!("tokens of at most {MAX_TOKEN_BYTES} bytes");
                return Err(Error::unsupported(path, what, instead));
            }
        }
        ends::mark(&mut definition);
        infill::mark(&mut definition);

        let (mut bytes, mut offsets) = (Vec::new(), vec![0]);
        for token in &definition.tokens {
            match (token.kind, definition.spelling) {
                (TokenKind::Unused, _) => {}
                (TokenKind::Normal, spelling)
                | (TokenKind::Added, spelling @ Spelling::SentencePiece) => {
                    spelling.read(&token.spelling, &mut bytes);
                }
                (TokenKind::Added | TokenKind::Control, _) => bytes.extend(token.spelling.bytes()),
            }
            offsets.push(bytes.len());
        }

        let matcher = |kinds| Matcher::new(path, &definition.tokens, kinds);
        let inner = Inner {
            added: matcher(&[TokenKind::Added])?,
            added_and_control: matcher(&[TokenKind::Added, TokenKind::Control])?,
            control: matcher(&[TokenKind::Control])?,
            bpe: Bpe::new(path, &definition)?,
            prepends_space: definition
                .steps
                .iter()
                .any(|step| matches!(step, Step::PrependSpace(_))),
            steps: definition.steps,
            bytes,
            offsets,
            kinds: definition.tokens.iter().map(|token| token.kind).collect(),
            bos: definition.bos,
            eos: definition.eos.or(definition.ends.first().copied()),
            infill: definition.infill,
            prefix: definition.prefix,
            suffix: definition.suffix,
            ends: definition.ends,
            suppressed: definition.suppressed,
        };
        Ok(Self { inner: Arc::new(inner) })
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.inner.kinds.len()
    }

    /// The token that begins a text, if the vocabulary has one. See also [`Self::adds_bos`].
    pub fn bos(&self) -> Option<u32> {
        self.inner.bos
    }

    /// The token that the files say ends a text. [Others](Self::is_end_of_generation) may too.
    pub fn eos(&self) -> Option<u32> {
        self.inner.eos
    }

    #[doc(hidden)]
    pub fn infill_tokens(&self) -> InfillTokens {
        self.inner.infill
    }

    /// The control token or added token with this name.
    #[doc(hidden)]
    pub fn special_token(&self, name: &str) -> Option<u32> {
        let (id, range) = self.inner.added_and_control.next(name, 0, &[])?;
        (range.len() == name.len()).then_some(id)
    }

    /// Whether the model expects [`Self::bos`] at the start, so that `add_special` adds it.
    pub fn adds_bos(&self) -> bool {
        self.inner.bos.is_some_and(|bos| self.inner.prefix.first() == Some(&bos))
    }

    /// Whether generation should stop at this token: it ends the text or the turn.
    pub fn is_end_of_generation(&self, id: u32) -> bool {
        self.inner.ends.contains(&id)
    }

    /// The tokens that the model's files say must never be generated. An engine bans them.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.inner.suppressed
    }

    /// Whether this token marks structure, as `<|im_start|>` does, rather than standing for text.
    pub fn is_control(&self, id: u32) -> bool {
        self.inner.kinds.get(id as usize) == Some(&TokenKind::Control)
    }

    /// The bytes that a token stands for, which may be part of a character. A control token gives
    /// its name. Padding, and ids past the vocabulary (a model may have spare logits), give nothing.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        match self.inner.offsets.get(id as usize..) {
            Some(&[start, end, ..]) => &self.inner.bytes[start..end],
            _ => &[],
        }
    }

    /// Turns text into token ids.
    pub fn encode(&self, text: &str, options: EncodeOptions) -> Vec<u32> {
        self.encode_text(text, options, Limits::NONE).expect("there is no limit to pass")
    }

    /// As [`Self::encode`], but gives up as soon as the text proves to have more than `max_tokens`
    /// tokens, or a word that would take too much memory. Use it for text from the network.
    pub fn encode_within(
        &self,
        text: &str,
        options: EncodeOptions,
        max_tokens: usize,
    ) -> Result<Vec<u32>, TooLong> {
        self.encode_text(text, options, Limits::new(max_tokens))
    }

    fn encode_text(
        &self,
        text: &str,
        options: EncodeOptions,
        limits: Limits,
    ) -> Result<Vec<u32>, TooLong> {
        let inner = &*self.inner;
        let matcher = if options.parse_special { &inner.added_and_control } else { &inner.added };
        let mut ids = self.encode_with(matcher, text, &[], limits)?;
        if options.add_special {
            ids.splice(..0, inner.prefix.iter().copied());
            ids.extend(&inner.suffix);
        }
        limits.check_tokens(&ids)?;
        Ok(ids)
    }

    /// Turns token ids into text, as a new [`StreamDecoder`] does: control tokens are left out.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut decoder = StreamDecoder::new(self);
        let mut text = String::new();
        for &id in ids {
            text.push_str(decoder.push(id));
        }
        text + decoder.finish()
    }

    /// Every position in `text` at which a control token's name starts.
    pub(crate) fn control_starts(&self, text: &str) -> impl Iterator<Item = usize> {
        self.inner.control.starts(text)
    }

    /// Encodes a rendered chat. Control tokens are parsed, except at the sorted positions in
    /// `inert`. A template may or may not write the BOS itself, so it is added only if absent.
    pub(crate) fn encode_chat(
        &self,
        text: &str,
        inert: &[usize],
        limits: Limits,
    ) -> Result<Vec<u32>, TooLong> {
        let mut ids = self.encode_with(&self.inner.added_and_control, text, inert, limits)?;
        if !ids.starts_with(&self.inner.prefix) {
            ids.splice(..0, self.inner.prefix.iter().copied());
        }
        limits.check_tokens(&ids)?;
        Ok(ids)
    }

    fn encode_with(
        &self,
        matcher: &Matcher,
        text: &str,
        inert: &[usize],
        limits: Limits,
    ) -> Result<Vec<u32>, TooLong> {
        let mut ids = Vec::new();
        let mut scratch = Scratch::default();
        let mut position = 0;
        loop {
            let found = matcher.next(text, position, inert);
            let plain_end = found.as_ref().map_or(text.len(), |(_, range)| range.start);
            steps::run(
                &self.inner.steps,
                &text[position..plain_end],
                position == 0,
                &mut |piece| self.inner.bpe.encode(piece, limits, &mut scratch, &mut ids),
            )?;
            let Some((id, range)) = found else {
                return Ok(ids);
            };
            ids.push(id);
            limits.check_tokens(&ids)?;
            position = range.end;
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}

/// Checks every id that encoding can put in its output. End tokens are only ever compared with.
fn check_ids(path: &Path, definition: &Definition) -> Result<()> {
    let Definition { tokens, unknown, bos, prefix, suffix, .. } = definition;
    match unknown
        .iter()
        .chain(bos)
        .chain(prefix)
        .chain(suffix)
        .find(|&&id| id as usize >= tokens.len())
    {
        Some(id) => {
            let cause = format!(
                "special token id {id} is outside the vocabulary of {} tokens",
                tokens.len()
            );
            Err(Error::invalid(path, cause))
        }
        None => Ok(()),
    }
}
