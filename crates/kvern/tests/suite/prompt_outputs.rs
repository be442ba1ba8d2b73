//! What an engine gives of a prompt's own tokens: embeddings, probabilities and progress.

use kvern::CacheType::F32;
use kvern::{Device, Engine, EngineOptions, Event, Model, Outcome, Pooling, Request};

use crate::support::*;

/// Kernels may round to f16, and these narrow models have few values to average that over.
const ERROR: f32 = 0.005;

/// Its steps have far fewer outputs than the prompts have tokens.
fn engine(model: &Model, device: &Device) -> Engine {
    let mut session = options(F32, F32);
    session.step_outputs = 50;
    let mut sizes = EngineOptions::default();
    sizes.pool_tokens = Some(1024);
    Engine::new(model, tiny_files().tokenizer().unwrap(), device, &session, &sizes).unwrap()
}

/// Runs the requests together. For each: its events before the last, and its outcome.
fn run<const N: usize>(engine: &mut Engine, requests: [Request; N]) -> [(Vec<Event>, Outcome); N] {
    let ids = requests.map(|request| engine.submit(request).unwrap());
    let mut all = Vec::new();
    while !engine.is_idle() {
        all.extend(engine.step());
    }
    ids.map(|id| {
        let mut events =
            Vec::from_iter(all.extract_if(.., |(other, _)| *other == id).map(|it| it.1));
        let Some(Event::Done(outcome)) = events.pop() else { panic!("{events:?}") };
        (events, outcome)
    })
}

fn embedding(prompt: &[u32], pooling: Pooling) -> Request {
    let mut request = Request::new(prompt.to_vec());
    request.pooling = Some(pooling);
    request
}

/// The fixtures' logits for each of the hidden states.
fn logits_of(model: &Model, states: &[f32]) -> Vec<f32> {
    let mut weights = vec![0.0; model.width];
    let mut logit = |state: &[f32], token| {
        model.output.ty().decode(model.output.row(token), &mut weights);
        let product: f32 = state.iter().zip(&weights).map(|(value, weight)| value * weight).sum();
        let scaled = product * model.logit_scale;
        model.logit_cap.map_or(scaled, |cap| cap * (scaled / cap).tanh())
    };
    let pairs = states
        .chunks(model.width)
        .flat_map(|state| (0..Family::LOGITS).map(move |token| (state, token)));
    pairs.map(|(state, token)| logit(state, token)).collect()
}

#[test]
fn embeddings_are_the_hidden_states_behind_transformers_logits() {
    const TOKENS: usize = 150;
    for device in devices() {
        let names = ["qwen3", "gemma4", "granite", "qwen35", "qwen4"];
        for &name in affordable(device, &names, &names[..1]) {
            let family = Family::new(name);
            let (model, prompt) = (family.model(), &family.tokens[..TOKENS]);
            let mut text = Request::new(prompt[..9].to_vec());
            text.max_tokens = Some(3);
            let [none, mean, first, last] =
                [Pooling::None, Pooling::Mean, Pooling::First, Pooling::Last]
                    .map(|it| embedding(prompt, it));
            let [_, none, mean, first, last] =
                run(&mut engine(&model, device), [text, none, mean, first, last])
                    .map(|it| it.1.embedding);

            let expected = &family.logits[..TOKENS * Family::LOGITS];
            assert_close(&logits_of(&model, &none), expected, ERROR, name);
            let column =
                |index| none.iter().skip(index).step_by(model.width).sum::<f32>() / TOKENS as f32;
            assert_close(&mean, &Vec::from_iter((0..model.width).map(column)), ERROR, name);
            assert_close(&first, &none[..model.width], ERROR, name);
            assert_close(&last, &none[none.len() - model.width..], ERROR, name);
        }
    }
}

#[test]
fn a_prompts_probabilities_are_those_of_transformers() {
    let (tokens, logits) = expected();
    for device in devices() {
        let mut engine = engine(&tiny_model(), device);
        // The second would find its prompt in the cache, if it were allowed to look.
        for _ in 0..2 {
            let mut request = Request::new(tokens[..140].to_vec());
            request.scores_prompt = true;
            request.max_tokens = Some(0);
            let [(events, _)] = run(&mut engine, [request]);
            assert_eq!(events.len(), 139);
            for ((event, row), &id) in events.iter().zip(logits.chunks(320)).zip(&tokens[1..]) {
                let Event::PromptToken(token) = event else { panic!("{event:?}") };
                let expected =
                    row[id as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
                assert!(token.id == id && (token.log_probability.unwrap() - expected).abs() < 0.03);
            }
        }
    }
}

#[test]
fn progress_runs_from_what_is_cached_to_the_whole_prompt() {
    let (tokens, _) = expected();
    let mut engine = engine(&tiny_model(), cpu());
    for (length, reused) in [(200, 0), (290, 200)] {
        let mut request = Request::new(tokens[..length].to_vec());
        request.reports_progress = true;
        request.max_tokens = Some(0);
        let [(events, outcome)] = run(&mut engine, [request]);
        let done = Vec::from_iter(events.iter().map(|event| match event {
            Event::Progress(it) if (it.prompt_tokens, it.reused_tokens) == (length, reused) => {
                it.done_tokens
            }
            other => panic!("{other:?}"),
        }));
        assert!(done.is_sorted() && done[0] == reused && done.last() == Some(&length), "{done:?}");
        assert_eq!(outcome.summary.reused_tokens, reused);
    }
}
