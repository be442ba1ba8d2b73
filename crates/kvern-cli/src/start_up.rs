//! What `run`, `chat` and the measuring commands say on standard error, around their real output.

use std::time::Duration;

use anyhow::Result;
use kvern::model::Mixer;
use kvern::{
    Device, DeviceKind, DraftOptions, Generator, Model, Placement, Sampler, SamplerOptions,
    Session, SessionOptions, Stop, Summary, Tokenizer,
};

use crate::flags::{Count, SessionFlags};
use crate::interrupt;
use crate::output::{mebibytes, note, parameter_count};
use crate::progress::{self, PromptBar};

/// Opens the device and loads the model on it.
pub fn generator(
    model: &Model,
    tokenizer: &Tokenizer,
    session_flags: &SessionFlags,
    drafts: DraftOptions,
    sampling: SamplerOptions,
    prompt: &[u32],
) -> Result<Generator> {
    let sampler = Sampler::new(sampling)?;
    let mut options = session_flags.options(model, model.trained_context);
    options.drafts = drafts;
    // A context that nobody asked for need not fit the GPU whole.
    options.context = Count(session_flags.ctx_size).positive();
    // Loading can take long, so a prompt that cannot fit is refused first.
    options.check_length(model, prompt.len())?;
    let device = session_flags.device()?;
    let session = progress::while_loading(|| Session::new(model, &device, &options))?;
    log_session(model, &device, &options, &session);
    note!("seed: {}", sampler.seed());
    let mut generator = Generator::new(session, tokenizer.clone(), sampler)?;
    generator.keep_logits(false);
    let mut bar = PromptBar::default();
    generator.watch_prompts(Some(Box::new(move |progress| {
        bar.show(progress);
        if interrupt::is_pending() {
            bar.clear();
        }
        !interrupt::is_pending()
    })));
    Ok(generator)
}

/// Says what runs where: the device, the cache, and every op that left the GPU.
pub fn log_session(model: &Model, device: &Device, options: &SessionOptions, session: &Session) {
    let (placement, context) = (session.placement(), session.context());
    let (parameters, weights) =
        (parameter_count(model.parameters()), mebibytes(model.weight_bytes()));
    note!("model: {} ({}, {parameters} parameters, {weights})", model.name, model.architecture);

    log_placement(model, device, placement);

    let gpus = Vec::from_iter(placement.gpus.iter().map(|(name, _)| name.as_str())).join(" and ");
    let mut places = vec![
        (placement.cpu_caches, "in host memory".to_owned()),
        (placement.shared_caches, format!("in host memory shared with {gpus}")),
        (placement.device_caches, format!("in the memory of {gpus}")),
    ];
    places.retain(|(count, _)| *count > 0);
    let describe = |(count, place): &(usize, String)| match (places.len(), count) {
        (1, _) => place.clone(),
        (_, 1) => format!("1 layer {place}"),
        _ => format!("{count} layers {place}"),
    };
    let places: Vec<_> = places.iter().map(describe).collect();
    log_cache(model, options, &format!("up to {context} tokens, {}", places.join(", ")));

    log_drafters(model, &options.drafts);
    if session.step_tokens() > options.step_tokens.max(SessionOptions::default().step_tokens) {
        note!("step: up to {} tokens; -ub sets another", session.step_tokens());
    }
    for fallback in &placement.fallbacks {
        note!(
            "fallback: {} ({}x) runs on the CPU: {}",
            fallback.op,
            fallback.count,
            fallback.reason
        );
    }
    if context > model.trained_context {
        let trained = model.trained_context;
        note!("note: the model was trained for {trained} tokens, and may go astray after them");
    }
}

/// Says which devices have the layers and the experts.
pub fn log_placement(model: &Model, device: &Device, placement: &Placement) {
    let info = device.info();
    let threads = match device.threads() {
        1 => "1 thread".to_owned(),
        count => format!("{count} threads"),
    };
    let (on_gpu, layers) = (placement.gpu_layers, placement.layers);
    let share = match info.kind {
        DeviceKind::Cpu => threads.clone(),
        _ if on_gpu == layers => format!("all {layers} layers"),
        _ => format!("{on_gpu} of {layers} layers, and the rest on the CPU with {threads}"),
    };
    if placement.gpus.iter().all(|(name, _)| *name == info.name) {
        note!("device: {} ({}), {share}", info.name, info.description);
    } else {
        let each = placement.gpus.iter().map(|(name, count)| format!("{count} on {name}"));
        note!("devices: {share}: {}", Vec::from_iter(each).join(", "));
    }

    let mixtures = model.layers.iter().filter_map(|layer| layer.feed_forward.mixture());
    let in_ram = placement.layers_with_experts_in_ram;
    if let Some(experts) = mixtures.map(|it| it.experts()).max().filter(|_| in_ram > 0) {
        let held = match placement.resident_experts {
            0 => String::new(),
            count => format!("; the GPU holds the {count} most used of each layer's {experts}"),
        };
        let layers = if in_ram == 1 { "1 layer".to_owned() } else { format!("{in_ram} layers") };
        note!("experts: those of {layers} are in RAM, for the CPU with {threads}{held}");
    }
    if let Some(tokens) = placement.fitted_context {
        note!(
            "fit: {} has no room for it all, so it is placed for a context of {tokens}; see -c and --fit",
            info.name
        );
    }
}

fn log_drafters(model: &Model, drafts: &DraftOptions) {
    let drafters = [
        drafts.uses_lookup().then(|| "look-up".to_owned()),
        drafts.uses_mtp(model).then(|| "the model's MTP block".to_owned()),
        drafts.used_model().map(|small| format!("the model {}", small.name)),
    ];
    let drafters = Vec::from_iter(drafters.into_iter().flatten());
    if !drafters.is_empty() {
        note!("drafts: by {}", drafters.join(" and "));
    }
}

/// Says what the layers keep. `extent` is for how many tokens, and where.
fn log_cache(model: &Model, options: &SessionOptions, extent: &str) {
    let SessionOptions { key_type, value_type, checkpoints, .. } = options;
    let attention = model.layers.iter().filter_map(|layer| match &layer.mixer {
        Mixer::Attention(block) => Some(block),
        _ => None,
    });
    let (layers, attending) = (model.layers.len(), attention.clone().count());
    match attending {
        0 => note!("cache: no keys or values, {extent}"),
        _ => note!("cache: {key_type} keys, {value_type} values, {extent}"),
    }
    for run in options.exceptional_layers(model).chunk_by(|a, b| a.1 == b.1) {
        let indices = Vec::from_iter(run.iter().map(|(index, _)| index.to_string())).join(", ");
        let [keys, values] = run[0].1;
        note!("cache: {keys} keys, {values} values in these layers: {indices}");
    }
    let log_forgetting = |count: usize, what: &str| {
        note!("cache: {count} of {layers} layers keep only {what}, and {checkpoints} checkpoints");
    };
    let windows = attention.filter_map(|block| block.window);
    if let Some(widest) = windows.clone().max() {
        log_forgetting(windows.count(), &format!("a window of {widest} tokens"));
    }
    if attending < layers {
        log_forgetting(layers - attending, "an f32 recurrent state");
    }
}

/// Says why a text ended if that is not plain, how fast it came, and what the cache takes.
pub fn log_summary(summary: Summary, session: &Session) {
    if summary.stop == Some(Stop::ContextFull) {
        note!("stopped: the context of {} tokens is full; raise -c for more", session.context());
    }
    if summary.drafted_tokens > 0 {
        note!(
            "drafts: {} of {} tokens were right",
            summary.accepted_tokens,
            summary.drafted_tokens
        );
    }
    let speed = |tokens: usize, time: Duration| match tokens {
        0 => String::new(),
        _ => format!(" at {:.1} t/s", tokens as f64 / time.as_secs_f64()),
    };
    let Summary { prompt_tokens, reused_tokens, generated_tokens, .. } = summary;
    let reused =
        if reused_tokens > 0 { format!(" ({reused_tokens} reused)") } else { String::new() };
    note!(
        "prompt: {prompt_tokens} tokens{reused}{}; generated: {generated_tokens} tokens{}; cache: {}",
        speed(prompt_tokens - reused_tokens, summary.prompt_time),
        speed(summary.decode_steps, summary.decode_time),
        mebibytes(session.memory().cache)
    );
}
