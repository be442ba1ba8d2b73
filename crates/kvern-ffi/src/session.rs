//! A loaded model with the cache of one conversation, and that cache on disk.

use std::ffi::{CString, c_char};
use std::mem::offset_of;
use std::path::Path;
use std::sync::{LazyLock, Mutex, MutexGuard, TryLockError};

use kvern::{CacheType, Generator, Sampler, SamplerOptions, Saved, Session, SessionOptions};

use crate::arguments::{self, Output};
use crate::codec::named_type;
use crate::status::{Failure, KVERN_BUSY, KVERN_PANIC, KvernStatus, Result, c_string, guard};
use crate::versioned::{self, Defaults, StructOutput, Versioned};
use crate::{KvernDevice, KvernModel};

/// A model loaded on a device, with the cache of one conversation.
pub struct KvernSession(Mutex<Generator>);

impl KvernSession {
    /// Waiting would never end for a call from the session's own callback.
    pub(crate) fn lock(&self) -> Result<MutexGuard<'_, Generator>> {
        self.0.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => busy(),
            TryLockError::Poisoned(_) => {
                Failure::new(KVERN_PANIC, "an earlier call panicked in this session: free it")
            }
        })
    }
}

fn busy() -> Failure {
    let message = "the session is in another call: wait for it, and do not use the session from \
                   its own callback";
    Failure::new(KVERN_BUSY, message)
}

/// What is fixed for the life of a session. Start from `kvern_session_options_init`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct KvernSessionOptions {
    /// The size of this struct.
    pub size: usize,
    /// The cache type of the keys, as `-ctk` names it: "kv4", "q8_0", "f16" and so on.
    pub key_type: *const c_char,
    /// The cache type of the values.
    pub value_type: *const c_char,
    /// The most tokens in the conversation, or 0 for what the model was trained for. The cache
    /// grows as it fills.
    pub context: usize,
    /// The most tokens in one step. Scratch memory grows with it. While it has its default of 512, a
    /// mixture of experts on a GPU takes larger steps, as does any model on a discrete GPU.
    pub step_tokens: usize,
    /// How many of the last layers run on a GPU, or -1 for all.
    pub gpu_layers: i64,
    /// The limit on those larger steps. With 0, `step_tokens` holds even at its default.
    pub mixture_step_tokens: usize,
    /// The most tokens that are guessed ahead and checked in one step: 0 for none, up to 15, or -1 for
    /// the default. Those change the speed, and not the text.
    pub draft_tokens: i64,
}

// SAFETY: it is `#[repr(C)]`, begins with its size, and holds only numbers and pointers.
unsafe impl Versioned for KvernSessionOptions {
    const FIRST_SIZE: usize = offset_of!(Self, gpu_layers) + size_of::<i64>();
}

impl Defaults for KvernSessionOptions {
    fn defaults() -> Self {
        static CACHE_TYPE: LazyLock<CString> =
            LazyLock::new(|| c_string(CacheType::default().name()));
        let options = SessionOptions::default();
        Self {
            size: size_of::<Self>(),
            key_type: CACHE_TYPE.as_ptr(),
            value_type: CACHE_TYPE.as_ptr(),
            context: 0,
            step_tokens: options.step_tokens,
            gpu_layers: -1,
            mixture_step_tokens: options.mixture_step_tokens,
            draft_tokens: -1,
        }
    }
}

/// Where a session runs, and what it has allocated.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KvernSessionInfo {
    /// The size of this struct.
    pub size: usize,
    /// The most tokens that it can hold.
    pub context: usize,
    /// The model's layers, where the output projection counts as one.
    pub layers: usize,
    /// How many of those run on the GPU.
    pub gpu_layers: usize,
    /// The ops of the GPU's layers that run on the CPU instead.
    pub fallback_ops: usize,
    /// The weights, mapped or uploaded.
    pub weight_bytes: u64,
    /// The cache.
    pub cache_bytes: u64,
    /// Everything else.
    pub scratch_bytes: u64,
}

// SAFETY: it is `#[repr(C)]`, begins with its size, and holds only numbers.
unsafe impl Versioned for KvernSessionInfo {
    const FIRST_SIZE: usize = offset_of!(Self, scratch_bytes) + size_of::<u64>();
}

/// What a saved state holds.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KvernSavedInfo {
    /// The size of this struct.
    pub size: usize,
    /// The tokens of the conversation.
    pub tokens: usize,
    /// The size of the file.
    pub bytes: u64,
}

// SAFETY: it is `#[repr(C)]`, begins with its size, and holds only numbers.
unsafe impl Versioned for KvernSavedInfo {
    const FIRST_SIZE: usize = offset_of!(Self, bytes) + size_of::<u64>();
}

/// Sets the defaults. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_session_options_init(
    options: *mut KvernSessionOptions,
    size: usize,
) -> KvernStatus {
    // SAFETY: the caller's pointer is null or valid for `size`.
    guard(|| unsafe { versioned::initialise(options, size, "options") })
}

/// The pointer, and those in the struct, must be null or valid.
unsafe fn session_options(pointer: *const KvernSessionOptions) -> Result<SessionOptions> {
    let mut options = SessionOptions::default();
    // SAFETY: these have the same contract.
    let given = unsafe {
        let given = versioned::read(pointer, "options")?;
        options.key_type = named_type(given.key_type, "options.key_type")?;
        options.value_type = named_type(given.value_type, "options.value_type")?;
        given
    };
    options.context = Some(given.context).filter(|&tokens| tokens > 0);
    options.step_tokens = given.step_tokens;
    options.mixture_step_tokens = given.mixture_step_tokens;
    options.drafts.max_tokens =
        arguments::optional_count(given.draft_tokens, "options.draft_tokens")?
            .map(|tokens| tokens.try_into().unwrap_or(usize::MAX));
    options.gpu_layers = arguments::optional_count(given.gpu_layers, "options.gpu_layers")?
        .and_then(|layers| layers.try_into().ok());
    Ok(options)
}

/// Loads a model on a device, with an empty cache. Sessions of one model on one device share its
/// weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_session_new(
    model: *const KvernModel,
    device: *const KvernDevice,
    options: *const KvernSessionOptions,
    session: *mut *mut KvernSession,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (model, device, options, output) = unsafe {
            (
                arguments::handle(model, "model")?,
                arguments::handle(device, "device")?,
                session_options(options)?,
                Output::new(session, "session")?,
            )
        };
        let session = Session::new(&model.model, &device.device, &options)?;
        let sampler = Sampler::new(SamplerOptions::default())?;
        let mut generator = Generator::new(session, model.tokenizer.clone(), sampler)?;
        generator.keep_logits(false);
        output.set_handle(KvernSession(Mutex::new(generator)))
    })
}

/// Says where a session runs, and what it has allocated now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_session_info(
    session: *const KvernSession,
    info: *mut KvernSessionInfo,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (session, output) =
            unsafe { (arguments::handle(session, "session")?, StructOutput::new(info, "info")?) };
        let generator = session.lock()?;
        let (placement, memory) = (generator.session().placement(), generator.session().memory());
        output.set(KvernSessionInfo {
            size: size_of::<KvernSessionInfo>(),
            context: generator.session().context(),
            layers: placement.layers,
            gpu_layers: placement.gpu_layers,
            fallback_ops: placement.fallbacks.iter().map(|fallback| fallback.count).sum(),
            weight_bytes: memory.weights,
            cache_bytes: memory.cache,
            scratch_bytes: memory.scratch,
        })
    })
}

/// The pointers must be null or valid.
unsafe fn transfer(
    session: *const KvernSession,
    path: *const c_char,
    saved: *mut KvernSavedInfo,
    direction: impl FnOnce(&mut Generator, &Path) -> kvern::Result<Saved>,
) -> Result {
    // SAFETY: these have the same contract.
    let (session, path, output) = unsafe {
        let session = arguments::handle(session, "session")?;
        (session, arguments::path(path)?, StructOutput::new(saved, "saved")?)
    };
    let Saved { tokens, bytes, .. } = direction(&mut *session.lock()?, path)?;
    output.set(KvernSavedInfo { size: size_of::<KvernSavedInfo>(), tokens, bytes })
}

/// Writes a session's tokens and cache to a file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_session_save(
    session: *mut KvernSession,
    path: *const c_char,
    saved: *mut KvernSavedInfo,
) -> KvernStatus {
    // SAFETY: the caller's pointers are null or valid.
    guard(|| unsafe { transfer(session, path, saved, |generator, path| generator.save(path)) })
}

/// Replaces a session's tokens and cache with a file's, which must be of the same model and cache
/// types. A prompt that begins with those tokens then computes only the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_session_restore(
    session: *mut KvernSession,
    path: *const c_char,
    saved: *mut KvernSavedInfo,
) -> KvernStatus {
    // SAFETY: the caller's pointers are null or valid.
    guard(|| unsafe { transfer(session, path, saved, |generator, path| generator.restore(path)) })
}

/// Frees a session. From the session's own callback it frees nothing, and gives `KVERN_BUSY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_session_free(session: *mut KvernSession) -> KvernStatus {
    // SAFETY: the caller's handle is null or live. No other thread uses it, and a call further up
    // this thread's stack would hold the lock.
    guard(|| unsafe {
        match session.as_ref().map(|session| session.0.try_lock().map(drop)) {
            Some(Err(TryLockError::WouldBlock)) => return Err(busy()),
            // A poisoned lock hands out its guard, which must go before the lock does.
            unlocked => drop(unlocked),
        }
        arguments::free(session)
    })
}
