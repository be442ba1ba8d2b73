//! From a prompt to text, through a callback.

use std::ffi::{c_char, c_void};
use std::mem::offset_of;

use kvern::{Error, Progress, Sampler, SamplerOptions, Stop, Summary};

use crate::KvernSession;
use crate::arguments;
use crate::status::{KvernStatus, Result, guard};
use crate::versioned::{self, Defaults, StructOutput, Versioned};

/// For `KvernGenerateOptions`: the text continues a plain prompt, and so keeps a leading space that
/// a chat's reply would lose.
pub const KVERN_GENERATE_CONTINUATION: u32 = 1;

/// Why a text ended. Later versions may add reasons.
pub type KvernStop = i32;

/// None of the others.
pub const KVERN_STOP_OTHER: KvernStop = 0;
/// The model ended its text or its turn.
pub const KVERN_STOP_END: KvernStop = 1;
/// It reached `max_tokens`.
pub const KVERN_STOP_MAX_TOKENS: KvernStop = 2;
/// The context has no room for another token.
pub const KVERN_STOP_CONTEXT_FULL: KvernStop = 3;
/// The callback asked to stop.
pub const KVERN_STOP_CANCELLED: KvernStop = 4;

/// How to generate one text. Start from `kvern_generate_options_init`, which has llama.cpp's
/// defaults.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct KvernGenerateOptions {
    /// The size of this struct.
    pub size: usize,
    /// The most tokens to generate, or -1 for no limit.
    pub max_tokens: i64,
    /// The seed of the draws, or -1 for a new one.
    pub seed: i64,
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps the fewest tokens whose probabilities add up to this. 1 keeps all.
    pub top_p: f32,
    /// Drops the tokens that are less likely than this fraction of the likeliest. 0 keeps all.
    pub min_p: f32,
    /// Makes recent tokens less likely, where 1 is no penalty.
    pub repeat_penalty: f32,
    /// How many of the last tokens count as recent.
    pub repeat_last_n: usize,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: u32,
    /// 0 or `KVERN_GENERATE_CONTINUATION`.
    pub flags: u32,
    /// Null, or a function that follows the prompt and can cancel it.
    pub on_progress: KvernProgressCallback,
}

/// Is given `kvern_generate`'s `user_data`, and how many of the prompt's tokens are done: as the prompt
/// starts, and after each step of it. Returns 0 to go on, and anything else to cancel.
pub type KvernProgressCallback =
    Option<unsafe extern "C" fn(user_data: *mut c_void, done: usize, total: usize) -> i32>;

// SAFETY: it is `#[repr(C)]`, begins with its size, and holds only numbers and a pointer that may be null.
unsafe impl Versioned for KvernGenerateOptions {
    const FIRST_SIZE: usize = offset_of!(Self, flags) + size_of::<u32>();
}

impl Defaults for KvernGenerateOptions {
    fn defaults() -> Self {
        let sampler = SamplerOptions::default();
        Self {
            size: size_of::<Self>(),
            max_tokens: -1,
            seed: -1,
            temperature: sampler.temperature,
            top_p: sampler.top_p,
            min_p: sampler.min_p,
            repeat_penalty: sampler.repeat_penalty,
            repeat_last_n: sampler.repeat_last_n,
            top_k: sampler.top_k as u32,
            flags: 0,
            on_progress: None,
        }
    }
}

/// What `kvern_generate` did.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KvernSummary {
    /// The size of this struct.
    pub size: usize,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How many of those were in the cache already.
    pub reused_tokens: usize,
    /// The tokens of the text. One that ends it is not counted.
    pub generated_tokens: usize,
    /// The time that the prompt took.
    pub prompt_seconds: f64,
    /// The time that the text took, without the callback's own.
    pub decode_seconds: f64,
    /// The seed that repeats these draws.
    pub seed: i64,
    /// Why the text ended.
    pub stop: KvernStop,
    /// Always 0. It fills what would be padding, so that any new field changes the size.
    pub reserved: u32,
}

// SAFETY: it is `#[repr(C)]`, begins with its size, and holds only numbers.
unsafe impl Versioned for KvernSummary {
    const FIRST_SIZE: usize = offset_of!(Self, reserved) + size_of::<u32>();
}

/// Is given the text that each token completes: whole characters of UTF-8, or nothing, with no NUL
/// after them. Returns 0 to go on, and anything else to cancel.
pub type KvernTextCallback =
    Option<unsafe extern "C" fn(user_data: *mut c_void, text: *const c_char, length: usize) -> i32>;

/// Sets the defaults. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_generate_options_init(
    options: *mut KvernGenerateOptions,
    size: usize,
) -> KvernStatus {
    // SAFETY: the caller's pointer is null or valid for `size`.
    guard(|| unsafe { versioned::initialise(options, size, "options") })
}

fn sampler(given: &KvernGenerateOptions) -> Result<Sampler> {
    let mut options = SamplerOptions::default();
    options.seed = arguments::optional_count(given.seed, "options.seed")?;
    options.temperature = given.temperature;
    options.top_k = given.top_k as usize;
    options.top_p = given.top_p;
    options.min_p = given.min_p;
    options.repeat_penalty = given.repeat_penalty;
    options.repeat_last_n = given.repeat_last_n;
    Ok(Sampler::new(options)?)
}

fn summarise(summary: Summary, seed: u64) -> KvernSummary {
    KvernSummary {
        size: size_of::<KvernSummary>(),
        prompt_tokens: summary.prompt_tokens,
        reused_tokens: summary.reused_tokens,
        generated_tokens: summary.generated_tokens,
        prompt_seconds: summary.prompt_time.as_secs_f64(),
        decode_seconds: summary.decode_time.as_secs_f64(),
        seed: seed.cast_signed(),
        stop: match summary.stop {
            Some(Stop::End) => KVERN_STOP_END,
            Some(Stop::MaxTokens) => KVERN_STOP_MAX_TOKENS,
            Some(Stop::ContextFull) => KVERN_STOP_CONTEXT_FULL,
            Some(_) => KVERN_STOP_OTHER,
            None => KVERN_STOP_CANCELLED,
        },
        reserved: 0,
    }
}

/// Computes a prompt, and streams the text that follows it. The prompt is the whole conversation:
/// what it has in common with the session's last prompt and text is not computed again.
///
/// Cancelling is not a failure, and takes effect between two steps. What was computed is reused. A
/// callback may call any function, but those on this session give `KVERN_BUSY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_generate(
    session: *mut KvernSession,
    prompt: *const u32,
    prompt_length: usize,
    options: *const KvernGenerateOptions,
    callback: KvernTextCallback,
    user_data: *mut c_void,
    summary: *mut KvernSummary,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid. The prompt is last read before a
        // callback first runs, and the lock keeps the callback from freeing the session.
        let (session, prompt, options, output) = unsafe {
            (
                arguments::handle(session, "session")?,
                arguments::slice(prompt, prompt_length, "prompt")?,
                versioned::read(options, "options")?,
                StructOutput::new(summary, "summary")?,
            )
        };
        let callback = arguments::callback(callback)?;
        arguments::check_flags(options.flags, KVERN_GENERATE_CONTINUATION)?;
        let max_tokens = arguments::optional_count(options.max_tokens, "options.max_tokens")?
            .and_then(|tokens| tokens.try_into().ok());
        let sampler = sampler(&options)?;
        let seed = sampler.seed();

        let mut generator = session.lock()?;
        generator.set_sampler(sampler);
        let address = user_data.expose_provenance();
        generator.watch_prompts(options.on_progress.map(|on_progress| -> Box<dyn FnMut(Progress) -> bool + Send> {
            let user_data = move || std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: the callback is the caller's. It runs only within this call, since the next replaces it.
            Box::new(move |it| unsafe { on_progress(user_data(), it.done_tokens, it.prompt_tokens) } == 0)
        }));
        let started = match options.flags & KVERN_GENERATE_CONTINUATION {
            0 => generator.reply(prompt, max_tokens),
            _ => generator.complete(prompt, max_tokens),
        };
        let mut generation = match started {
            Err(Error::Cancelled) => {
                let cancelled = summarise(Summary::default(), seed);
                return output.set(KvernSummary { prompt_tokens: prompt_length, ..cancelled });
            }
            started => started?,
        };
        while let Some(text) = generation.next_text()? {
            // An empty `str` may dangle, and C's functions want a real address even for no bytes.
            let start = if text.is_empty() { c"".as_ptr() } else { text.as_ptr().cast() };
            // SAFETY: the callback is the caller's, and what it is given outlives the call.
            if unsafe { callback(user_data, start, text.len()) } != 0 {
                break;
            }
        }
        output.set(summarise(generation.summary(), seed))
    })
}
