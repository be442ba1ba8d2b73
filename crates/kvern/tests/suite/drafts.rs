//! Drafts change no token and no probability, whichever drafter makes them.

use kvern::CacheType::{self, *};
use kvern::{
    Constraint, Device, DraftModel, DraftOptions, Engine, EngineOptions, Event, Generator, Model,
    ModelFiles, Request, Sampler, SamplerOptions, Session, SessionOptions, Summary, Token,
};

use crate::company::exact_devices;
use crate::support::*;

/// Generation crosses a page's end from here, and with windows of 100 leaves a page behind.
const PROMPT_TOKENS: usize = 216;
const NEW_TOKENS: usize = 50;

struct Setup {
    files: ModelFiles,
    model: Model,
    device: &'static Device,
    options: SessionOptions,
}

impl Setup {
    fn new(family: &str, file: &str, device: &'static Device, ty: CacheType) -> Self {
        let files = ModelFiles::open(Family::path(family, file)).unwrap();
        let mut options = SessionOptions::default();
        (options.key_type, options.value_type, options.context) = (ty, ty, Some(1024));
        options.drafts = longest();
        Self { model: files.model().unwrap(), files, device, options }
    }

    /// The model drafts for itself, from a cache so lossy that it is often wrong.
    fn with_draft_model(mut self) -> Self {
        let mut small = DraftModel::new(&self.files, &self.files.tokenizer().unwrap()).unwrap();
        (small.key_type, small.value_type) = (Some(Tbq3_0), Some(Kv2));
        (self.options.drafts.model, self.options.drafts.lookup) = (Some(small), false);
        self
    }

    fn engine(&self, has_drafts: bool) -> Engine {
        let mut options = self.options.clone();
        options.drafts.max_tokens = if has_drafts { options.drafts.max_tokens } else { Some(0) };
        // Tokens serve here only as ids, and one family has no vocabulary.
        let tokenizer = self.files.tokenizer().or_else(|_| tiny_files().tokenizer()).unwrap();
        Engine::new(&self.model, tokenizer, self.device, &options, &EngineOptions::default())
            .unwrap()
    }

    /// Returns the totals of tokens that were drafted, and accepted.
    fn check_same(&self, requests: impl Fn() -> Vec<Request>) -> [usize; 2] {
        let [plain, drafted] =
            [false, true].map(|has_drafts| run(&mut self.engine(has_drafts), requests()));
        for ((plain, without), (drafted, with)) in plain.iter().zip(&drafted) {
            assert_eq!(drafted, plain, "{:?}", (&self.model.name, self.options.key_type));
            assert_eq!((with.stop, with.decode_steps), (without.stop, without.decode_steps));
            assert_eq!(without.drafted_tokens, 0);
        }
        let sum = |count: fn(&Summary) -> usize| drafted.iter().map(|(_, it)| count(it)).sum();
        [sum(|it| it.drafted_tokens), sum(|it| it.accepted_tokens)]
    }
}

/// Drafts that do not depend on any timing.
fn longest() -> DraftOptions {
    let mut drafts = DraftOptions::default();
    (drafts.max_tokens, drafts.is_adaptive) = (Some(6), false);
    drafts
}

/// Over so few tokens, a look-up always finds a match, and is right now and then.
fn request(seed: u64, temperature: f32) -> Request {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut request = Request::new((0..PROMPT_TOKENS).map(|_| random.u32(40..43)).collect());
    (request.max_tokens, request.alternatives) = (Some(NEW_TOKENS), Some(2));
    (request.sampler.temperature, request.sampler.seed) = (temperature, Some(seed));
    request.sampler.bias = (40..43).map(|token| (token, 100.0)).collect();
    request
}

/// Each request's tokens and counts.
fn run(engine: &mut Engine, requests: Vec<Request>) -> Vec<(Vec<Token>, Summary)> {
    let ids = Vec::from_iter(requests.into_iter().map(|request| engine.submit(request).unwrap()));
    let mut results = vec![(Vec::new(), Summary::default()); ids.len()];
    while !engine.is_idle() {
        for (id, event) in engine.step() {
            let (tokens, summary) = &mut results[ids.iter().position(|&it| it == id).unwrap()];
            match event {
                Event::Token(token) => tokens.push(token),
                Event::Done(outcome) => *summary = outcome.summary,
                other => panic!("{other:?}"),
            }
        }
    }
    results
}

#[test]
fn a_look_up_changes_nothing_for_any_kind_of_layer() {
    let families =
        ["qwen35", "gpt-oss", "qwen4", "rwkv6qwen2", "lfm2", "gemma3", "gemma4-e", "qwen3"];
    for device in exact_devices() {
        let mut totals = [0; 2];
        for family in affordable(device, &families, &families[..1]) {
            let setup = Setup::new(family, "model.gguf", device, Kv4);
            for &temperature in affordable(device, &[0.0, 5.0], &[5.0]) {
                let [drafted, accepted] = setup.check_same(|| vec![request(1, temperature)]);
                assert!(drafted > 0, "{family}");
                totals = [totals[0] + drafted, totals[1] + accepted];
            }
        }
        assert!((1..totals[0]).contains(&totals[1]), "{totals:?}");
    }
}

#[test]
fn a_draft_model_changes_nothing_under_any_family_of_cache_type() {
    let cases =
        [("qwen35", Kv4), ("gemma3", Q4Polar), ("qwen3", F16), ("qwen3", Tbq4K), ("qwen4", Q8_0)];
    for device in exact_devices() {
        for &(family, ty) in affordable(device, &cases, &[]) {
            let setup = Setup::new(family, "model.gguf", device, ty).with_draft_model();
            let unbiased = |temperature| {
                let mut request = request(2, temperature);
                request.sampler.bias = setup
                    .files
                    .tokenizer()
                    .unwrap()
                    .eos()
                    .map(|id| (id, -100.0))
                    .into_iter()
                    .collect();
                (request.sampler.top_k, request.sampler.top_p, request.sampler.min_p) =
                    (2, 1.0, 0.0);
                request
            };
            let [drafted, accepted] = setup.check_same(|| vec![unbiased(0.0)]);
            assert!(accepted > NEW_TOKENS / 3, "{family}: {accepted} of {drafted}");
            let [drafted, accepted] = setup.check_same(|| vec![unbiased(100.0)]);
            assert!(accepted < drafted, "{family}");
        }
    }
}

#[test]
fn requests_that_share_steps_and_drafts_change_nothing() {
    for device in exact_devices() {
        let mut setup = Setup::new("qwen35", "model.gguf", device, Kv4);
        setup.options.drafts.max_tokens = Some(4);
        // Prompts of a few tokens keep every step within 16.
        let requests = || {
            let short = |seed| {
                let mut request = request(seed, 5.0);
                request.prompt.truncate(3 + seed as usize);
                request
            };
            Vec::from_iter((0..3).map(short))
        };
        assert!(setup.check_same(requests)[1] > 0);
        if device.info().name == "CPU" {
            assert!(setup.with_draft_model().check_same(requests)[0] > 0);
        }
    }
}

/// Allows only a given text.
struct Forced(std::vec::IntoIter<u32>);

impl Constraint for Forced {
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        logits.fill(f32::NEG_INFINITY);
        logits[self.0.as_slice()[0] as usize] = 0.0;
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        assert_eq!(self.0.next(), Some(token));
        Ok(())
    }
}

fn forced(mut request: Request, tokens: impl IntoIterator<Item = u32>) -> Request {
    request.constraint = Some(Box::new(Forced(Vec::from_iter(tokens).into_iter())));
    request
}

/// A random block is hardly ever right, so its drafts are accepted at random, and the model without
/// it is then made to write the same text.
#[test]
fn an_mtp_block_changes_no_probability_whatever_is_accepted() {
    for device in devices() {
        let mut setup = Setup::new("qwen35", "mtp/model.gguf", device, Kv4);
        setup.options.drafts.lookup = false;
        setup.options.drafts.max_tokens = Some(3);
        setup.options.drafts.synthetic_chances = vec![0.7; 3];
        let (drafted, summary) = run(&mut setup.engine(true), vec![request(3, 0.0)]).remove(0);
        assert!((10..summary.drafted_tokens).contains(&summary.accepted_tokens), "{summary:?}");

        let plain = Setup::new("qwen35", "model.gguf", device, Kv4);
        let again = forced(request(3, 0.0), drafted.iter().map(|token| token.id));
        let (plain, _) = run(&mut plain.engine(false), vec![again]).remove(0);
        if exact_devices().any(|exact| exact.info() == device.info()) {
            assert_eq!(drafted, plain);
        }
        let values =
            |tokens: &[Token]| Vec::from_iter(tokens.iter().filter_map(|it| it.log_probability));
        assert_close(&values(&drafted), &values(&plain), 0.01, &device.info().name);
    }
}

#[test]
fn an_mtp_blocks_cache_comes_with_a_reused_prefix() {
    let mut setup = Setup::new("qwen35", "mtp/model.gguf", cpu(), Kv4);
    setup.options.drafts.lookup = false;
    // With every draft accepted, the text is the block's own, and shows what its cache holds.
    setup.options.drafts.synthetic_chances = vec![1.0; 6];
    let mut engine = setup.engine(true);
    let in_slot = |slot| {
        let mut request = request(4, 0.0);
        request.slot = Some(slot);
        vec![request]
    };
    let (first, _) = run(&mut engine, in_slot(0)).remove(0);
    let (second, summary) = run(&mut engine, in_slot(1)).remove(0);
    assert_eq!((summary.reused_tokens, second), (128, first));
}

#[test]
fn a_saved_state_is_the_same_with_an_mtp_block_and_without() {
    let folder = tempfile::tempdir().unwrap();
    let files = ["mtp/model.gguf", "model.gguf"];
    let setups = files.map(|file| Setup::new("qwen35", file, cpu(), Kv4));
    let paths = ["with", "without"].map(|name| folder.path().join(name));
    let mut engines = [setups[0].engine(true), setups[1].engine(false)];
    for (engine, path) in engines.iter_mut().zip(&paths) {
        run(engine, vec![request(5, 5.0)]);
        engine.save_slot(0, path).unwrap();
    }
    let [with, without] = paths.each_ref().map(|path| std::fs::read(path).unwrap());
    assert!(with == without);

    let mut engine = setups[0].engine(true);
    engine.restore_slot(0, &paths[1]).unwrap();
    let (tokens, summary) = run(&mut engine, vec![request(5, 5.0)]).remove(0);
    assert!(summary.reused_tokens > 0 && summary.drafted_tokens > 0);
    assert_eq!(tokens, run(&mut engines[1], vec![request(5, 5.0)])[0].0);
}

#[test]
fn limits_stop_strings_and_grammars_end_a_right_draft_where_they_should() {
    let mut setup = Setup::new("qwen3", "model.gguf", cpu(), Kv4);
    let text = || (40..47).cycle();
    let copying = |max_tokens, stop: &[String]| {
        let mut request = Request::new(text().take(21).collect());
        (request.max_tokens, request.stop) = (max_tokens, stop.to_vec());
        vec![forced(request, text().take(100))]
    };
    assert_eq!(setup.check_same(|| copying(Some(10), &[])), [7, 7]);
    let stop = setup.files.tokenizer().unwrap().decode(&[43, 44]);
    assert_eq!(setup.check_same(|| copying(None, std::slice::from_ref(&stop))), [6, 4]);
    setup.options.context = Some(31);
    assert_eq!(setup.check_same(|| copying(None, &[])), [8, 8]);
}

#[test]
fn the_checkpoints_of_earlier_prompts_leave_drafts_their_states() {
    let mut setup = Setup::new("qwen35", "model.gguf", cpu(), Kv4);
    setup.options.context = Some(8192);
    let (tokenizer, mut options) = (setup.files.tokenizer().unwrap(), EngineOptions::default());
    options.slots = 1;
    let mut engine = Engine::new(&setup.model, tokenizer, cpu(), &setup.options, &options).unwrap();
    let drafted = Vec::from_iter((0..8).map(|first| {
        let text = || (40..47).cycle();
        let prompt = [first].into_iter().chain(text().take(280)).collect();
        let mut request = forced(Request::new(prompt), text().take(251));
        request.max_tokens = Some(250);
        run(&mut engine, vec![request])[0].1.drafted_tokens
    }));
    assert!(drafted[0] > 200 && drafted == [drafted[0]; 8], "{drafted:?}");
}

#[test]
fn a_generator_that_keeps_no_logits_gives_the_same_text() {
    let setup = Setup::new("qwen35", "model.gguf", cpu(), Kv4);
    let [(kept_text, kept_rows), (text, rows)] = [true, false].map(|keeps| {
        let session = Session::new(&setup.model, cpu(), &setup.options).unwrap();
        let mut sampling = SamplerOptions::default();
        sampling.seed = Some(1);
        let sampler = Sampler::new(sampling).unwrap();
        let mut generator =
            Generator::new(session, setup.files.tokenizer().unwrap(), sampler).unwrap();
        generator.keep_logits(keeps);
        let mut generation = generator.complete(&[40, 41, 40], Some(30)).unwrap();
        let mut text = String::new();
        while let Some(piece) = generation.next_text().unwrap() {
            text.push_str(piece);
        }
        (text, generator.session().logits().count())
    });
    assert!(!text.is_empty() && text == kept_text);
    assert_eq!([kept_rows, rows], [1, 0]);
}

#[test]
fn a_generator_that_stops_inside_a_draft_holds_only_what_was_read() {
    let setup = Setup::new("qwen35", "model.gguf", cpu(), Kv4);
    let folder = tempfile::tempdir().unwrap();
    let [with, without] = [6, 0].map(|most| {
        let mut options = setup.options.clone();
        options.drafts.max_tokens = Some(most);
        let session = Session::new(&setup.model, cpu(), &options).unwrap();
        let sampler = Sampler::new(SamplerOptions::default()).unwrap();
        let mut generator =
            Generator::new(session, setup.files.tokenizer().unwrap(), sampler).unwrap();
        let text = || (40..47).cycle();
        let request = forced(Request::new(text().take(21).collect()), text().take(100));
        let mut generation = generator.start(request).unwrap();
        (0..4).for_each(|_| assert!(generation.next_text().unwrap().is_some()));
        assert_eq!(generation.summary().drafted_tokens, most);
        let path = folder.path().join(most.to_string());
        assert_eq!(generation.save(&path).unwrap().tokens, 24);
        (
            std::fs::read(path).unwrap(),
            generator.session().logits().flatten().copied().collect::<Vec<_>>(),
        )
    });
    assert!(with == without);
}

#[test]
fn a_draft_model_with_another_vocabulary_is_refused_by_name() {
    let [small, large] =
        ["gemma3", "qwen3"].map(|name| ModelFiles::open(Family::path(name, "model.gguf")).unwrap());
    let error = DraftModel::new(&small, &large.tokenizer().unwrap()).unwrap_err().to_string();
    assert!(error.contains("gemma3/model.gguf has another vocabulary"), "{error}");
}

#[test]
fn an_mtp_block_of_another_model_is_refused_by_name() {
    let block = ModelFiles::open(Family::path("qwen35moe", "mtp/mtp-model.gguf")).unwrap();
    let refusal = |mut model: Model| {
        block.attach_mtp_block(&mut model, &Default::default()).unwrap_err().to_string()
    };
    let error = refusal(Family::new("qwen35").model());
    assert!(error.contains("mtp-model.gguf: this MTP block is not tiny-qwen35's"), "{error}");
    let mut retrained = Family::new("qwen35moe").model();
    retrained.output_norm.weight = retrained.output_norm.weight.iter().rev().copied().collect();
    assert!(refusal(retrained).contains("other weights"));
    assert!(block.model().unwrap_err().to_string().contains("only an MTP block"));
}

#[test]
fn a_plan_counts_what_each_drafter_takes() {
    let with_block = Setup::new("qwen35", "mtp/model.gguf", cpu(), Kv4);
    let with_model = Setup::new("qwen35", "model.gguf", cpu(), Kv4).with_draft_model();
    for Setup { model, mut options, .. } in [with_block, with_model] {
        let planned = kvern::plan(&model, cpu(), &options).unwrap().memory;
        let loaded = Session::new(&model, cpu(), &options).unwrap().memory();
        assert_eq!((planned.weights, planned.scratch), (loaded.weights, loaded.scratch));
        options.drafts.max_tokens = Some(0);
        let plain = kvern::plan(&model, cpu(), &options).unwrap().memory;
        assert!(planned.weights > plain.weights && planned.cache > plain.cache);
    }
}
