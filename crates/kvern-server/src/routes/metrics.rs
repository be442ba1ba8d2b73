//! `/metrics` for Prometheus. Those that llama-server has keep its names, for its dashboards,
//! and those by which routers choose a replica have vLLM's.

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use kvern::formats::PAGE_TOKENS;

use crate::app::Ready;
use crate::report::ratio;

pub async fn get(Ready(app): Ready) -> Response {
    let status = app.status.get();
    let usage = &status.usage;
    let totals = &status.totals;
    let evaluated = totals.evaluated_tokens as f64;
    let predicted = totals.predicted_tokens as f64;
    let prompt_time = totals.prompt_time.as_secs_f64();
    let decode_time = totals.decode_time.as_secs_f64();
    let prompt_speed = ratio(evaluated, prompt_time);
    let decode_speed = ratio(totals.decode_steps as f64, decode_time);
    let busy_slots = ratio(
        totals.decode_steps.saturating_sub(totals.accepted_tokens) as f64,
        usage.steps as f64,
    );
    let drafts = &usage.drafts;
    let accepted = drafts.accepted.iter().sum::<u64>() as f64;
    let counters = [
        ("llamacpp:prompt_tokens_total", evaluated, "Prompt tokens computed"),
        (
            "llamacpp:prompt_tokens_cached_total",
            totals.reused_tokens as f64,
            "Prompt tokens reused",
        ),
        ("llamacpp:prompt_seconds_total", prompt_time, "Time spent on prompts"),
        ("llamacpp:tokens_predicted_total", predicted, "Tokens generated"),
        ("llamacpp:tokens_predicted_seconds_total", decode_time, "Time spent generating"),
        ("llamacpp:n_decode_total", usage.steps as f64, "Passes through the model"),
        ("llamacpp:n_tokens_max", totals.longest as f64, "The longest sequence so far"),
        ("llamacpp:spec_decode_num_drafts_total", drafts.drafts as f64, "Drafts checked"),
        ("llamacpp:spec_decode_num_draft_tokens_total", drafts.tokens as f64, "Tokens drafted"),
        ("llamacpp:spec_decode_num_accepted_tokens_total", accepted, "Drafted tokens accepted"),
        ("kvern:prompt_tokens_cached_total", totals.reused_tokens as f64, "Prompt tokens reused"),
        (
            "kvern:prompt_tokens_loaded_total",
            usage.loaded_tokens as f64,
            "Tokens loaded from RAM or the disk",
        ),
        ("kvern:requests_completed_total", totals.completed as f64, "Requests that ran to an end"),
        ("kvern:requests_cancelled_total", totals.cancelled as f64, "Requests whose client left"),
        ("kvern:preemptions_total", usage.preemptions as f64, "Requests paused by a full pool"),
    ];
    let gauges = [
        ("llamacpp:prompt_tokens_seconds", prompt_speed, "A request's mean prompt speed"),
        ("llamacpp:predicted_tokens_seconds", decode_speed, "A request's mean decode speed"),
        ("llamacpp:requests_processing", usage.running as f64, "Requests in a slot"),
        ("llamacpp:requests_deferred", usage.waiting as f64, "Requests in the queue"),
        (
            "llamacpp:n_busy_slots_per_decode",
            busy_slots,
            "The mean of the requests that decode in a pass",
        ),
        ("kvern:pool_tokens", usage.pool_tokens as f64, "Tokens that the pool has room for"),
        ("kvern:pool_held_tokens", usage.held_tokens as f64, "Tokens that the pool holds"),
        ("kvern:cache_bytes", status.cache_bytes as f64, "Memory that the cache has taken"),
        ("kvern:cache_ram_bytes", usage.cache_ram_bytes as f64, "RAM that keeps evicted pages"),
    ];
    let busy_share = ratio(usage.busy_tokens as f64, usage.pool_tokens as f64);
    let reused = totals.reused_tokens as f64;
    let vllm_counters = [
        ("vllm:prefix_cache_queries_total", evaluated + reused, "Prompt tokens looked up"),
        ("vllm:prefix_cache_hits_total", reused, "Prompt tokens reused"),
    ];
    let vllm_gauges = [
        ("vllm:num_requests_running", usage.running as f64, "Requests in a slot"),
        ("vllm:num_requests_waiting", usage.waiting as f64, "Requests in the queue"),
        (
            "vllm:kv_cache_usage_perc",
            busy_share,
            "The share of the pool that running requests hold",
        ),
        ("vllm:gpu_cache_usage_perc", busy_share, "The same, under its earlier name"),
    ];
    let pool = [("vllm:cache_config_info", 1.0, "The pool's pages")];
    let name = app.name().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let model = format!("{{model_name=\"{name}\"}}");
    let pages = usage.pool_tokens / PAGE_TOKENS;
    let sizes = format!("{{block_size=\"{PAGE_TOKENS}\",num_gpu_blocks=\"{pages}\"}}");
    let mut text = String::new();
    for (kind, labels, metrics) in [
        ("counter", "", &counters[..]),
        ("gauge", "", &gauges),
        ("counter", &model, &vllm_counters),
        ("gauge", &model, &vllm_gauges),
        ("gauge", &sizes, &pool),
    ] {
        for (name, value, help) in metrics {
            text +=
                &format!("# HELP {name} {help}.\n# TYPE {name} {kind}\n{name}{labels} {value}\n");
        }
    }
    if drafts.drafts > 0 {
        let name = "llamacpp:spec_decode_num_accepted_tokens_per_pos_total";
        text +=
            &format!("# HELP {name} The same by their place in a draft.\n# TYPE {name} counter\n");
        for (position, count) in drafts.accepted.iter().enumerate() {
            text += &format!("{name}{{position=\"{position}\"}} {count}\n");
        }
    }
    let started = [("process-start-time-unix", app.started.to_string())];
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], started, text).into_response()
}
