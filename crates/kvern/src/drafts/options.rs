//! Which drafters an engine uses, and how far.

use std::sync::Arc;

use super::MOST_TOKENS;
use crate::error::require;
use crate::step::DEFAULT_STEP_TOKENS;
use crate::{CacheType, FitOptions, Model, ModelFiles, Result, SessionOptions, Tokenizer};

/// The recurrent states that are set aside for drafts, unless their length is given.
const USUAL_STATES: usize = 3;

/// How an [`Engine`](crate::Engine) or a [`Generator`](crate::Generator) guesses tokens ahead, to check
/// several in one step. That changes no text on the CPU and CUDA, and on wgpu only by rounding.
///
/// ```
/// let mut options = kvern::SessionOptions::default();
/// options.drafts.max_tokens = Some(0); // no drafts
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct DraftOptions {
    /// The longest draft: at most 15, and by default that. Within it, each draft's length follows from
    /// what has been accepted and what steps have cost. A model with recurrent layers needs a state
    /// for each drafted token, and sets so many aside, or by default 3.
    pub max_tokens: Option<usize>,
    /// Shorter drafts are dropped.
    pub min_tokens: usize,
    /// An MTP block or a draft model stops before a token that it gives a lower probability.
    pub min_probability: f32,
    /// Whether to draft what followed the same tokens earlier in the prompt or the text.
    pub lookup: bool,
    /// Whether to draft with the model's own block for multi-token prediction, if it has one.
    pub mtp: bool,
    /// A small model to draft with, in place of that block.
    pub model: Option<DraftModel>,
    /// Without it, every draft is as long as it can be.
    #[doc(hidden)]
    pub is_adaptive: bool,
    /// For benchmarks, whose text then means nothing: the chance that each token of a draft counts as
    /// right, once those before it have.
    #[doc(hidden)]
    pub synthetic_chances: Vec<f32>,
}

// A probability that is not a number is refused.
impl Eq for DraftOptions {}

impl Default for DraftOptions {
    fn default() -> Self {
        Self {
            max_tokens: None,
            min_tokens: 0,
            min_probability: 0.0,
            lookup: true,
            mtp: true,
            model: None,
            is_adaptive: true,
            synthetic_chances: Vec::new(),
        }
    }
}

impl DraftOptions {
    pub(crate) fn most_tokens(&self) -> usize {
        self.max_tokens.unwrap_or(MOST_TOKENS)
    }

    pub(crate) fn spare_states(&self) -> usize {
        let has_drafter = self.lookup || self.mtp || self.model.is_some();
        if has_drafter { self.max_tokens.unwrap_or(USUAL_STATES) } else { 0 }
    }

    #[doc(hidden)]
    pub fn uses_lookup(&self) -> bool {
        self.lookup && self.most_tokens() > 0
    }

    #[doc(hidden)]
    pub fn uses_mtp(&self, model: &Model) -> bool {
        self.mtp && model.mtp.is_some() && self.model.is_none() && self.most_tokens() > 0
    }

    #[doc(hidden)]
    pub fn used_model(&self) -> Option<&Model> {
        self.model.as_ref().filter(|_| self.most_tokens() > 0).map(|draft| &*draft.model)
    }

    pub(crate) fn are_on(&self, model: &Model) -> bool {
        self.uses_lookup() || self.uses_mtp(model) || self.used_model().is_some()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (most, probability) = (self.most_tokens(), self.min_probability);
        require!(most <= MOST_TOKENS, "a draft has at most {MOST_TOKENS} tokens, not {most}");
        require!(
            (0.0..=1.0).contains(&probability),
            "a draft's least probability is from 0 to 1, not {probability}"
        );
        Ok(())
    }
}

/// A small model with the same vocabulary as the one that it drafts for. It runs on the same device.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DraftModel {
    model: Arc<Model>,
    /// How its keys are stored; by default, as the other model's.
    pub key_type: Option<CacheType>,
    /// The same for its values.
    pub value_type: Option<CacheType>,
    /// As [`SessionOptions::gpu_layers`].
    pub gpu_layers: Option<usize>,
}

impl DraftModel {
    /// Refuses a model whose tokens are not those of `target`, the other model's tokenizer. Either
    /// may have a few more at its end.
    pub fn new(files: &ModelFiles, target: &Tokenizer) -> Result<Self> {
        const MOST_EXTRA_TOKENS: usize = 128;
        let (model, own) = (files.model()?, files.tokenizer()?);
        let path = files.path().display();
        let used = |tokenizer: &Tokenizer| {
            let is_text =
                |&id: &u32| !tokenizer.is_control(id) && !tokenizer.token_bytes(id).is_empty();
            (0..tokenizer.vocab_size() as u32).rfind(is_text).map_or(0, |id| id as usize + 1)
        };
        let [size, wanted] = [used(&own), used(target)];
        require!(
            size.abs_diff(wanted) <= MOST_EXTRA_TOKENS,
            "the draft model {path} has another vocabulary: {size} tokens, and not {wanted}"
        );
        for id in
            (0..size.min(wanted) as u32).filter(|&id| !own.is_control(id) || !target.is_control(id))
        {
            let [found, wanted] = [&own, target].map(|tokenizer| tokenizer.token_bytes(id));
            require!(
                found == wanted,
                "the draft model {path} has another vocabulary: its token {id} is {:?}, and not {:?}",
                String::from_utf8_lossy(found),
                String::from_utf8_lossy(wanted)
            );
        }
        Ok(Self { model: Arc::new(model), key_type: None, value_type: None, gpu_layers: None })
    }
}

impl PartialEq for DraftModel {
    fn eq(&self, other: &Self) -> bool {
        let settings = |it: &Self| (it.key_type, it.value_type, it.gpu_layers);
        Arc::ptr_eq(&self.model, &other.model) && settings(self) == settings(other)
    }
}

impl SessionOptions {
    /// The draft model, if one is used, with the options of its session.
    pub(crate) fn draft_model(&self) -> Option<(&Model, Self)> {
        let (model, draft) = self.drafts.used_model().zip(self.drafts.model.as_ref())?;
        let options = Self {
            key_type: draft.key_type.unwrap_or(self.key_type),
            value_type: draft.value_type.unwrap_or(self.value_type),
            step_tokens: self.step_tokens.clamp(MOST_TOKENS + 1, DEFAULT_STEP_TOKENS),
            mixture_step_tokens: 0,
            gpu_layers: draft.gpu_layers.or(self.gpu_layers.filter(|&layers| layers == 0)),
            // Room is made for it, on the first GPU, when the other model is placed.
            gpu_shares: vec![1],
            fit: FitOptions { is_on: false, ..FitOptions::default() },
            context: self.context,
            checkpoints: self.checkpoints,
            // It makes no drafts for itself, but needs the outputs and the states that those would.
            drafts: DraftOptions {
                max_tokens: self.drafts.max_tokens,
                mtp: false,
                ..Default::default()
            },
            ..Self::default()
        };
        Some((model, options))
    }
}
