use super::*;
use crate::stand_ins::{Card, device};
use crate::{
    Engine, EngineOptions, Error, ModelFiles, Placement, Session, plan, plan_with_placement,
};

fn files(family: &str) -> ModelFiles {
    ModelFiles::open(format!(
        "{}/../../testdata/families/{family}/model.gguf",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

/// With no margin, which would dwarf these models.
fn options() -> SessionOptions {
    let fit = FitOptions { margin: Some(0), ..FitOptions::default() };
    SessionOptions { context: Some(512), step_tokens: 64, fit, ..SessionOptions::default() }
}

fn needed(model: &Model) -> u64 {
    let memory = plan(model, &device([Card::new("A", 1 << 40)]), &options()).unwrap().memory;
    memory.weights + memory.cache + memory.scratch
}

/// The size of one expert of each layer.
fn expert_bytes(model: &Model) -> u64 {
    let mixtures = model.layers.iter().filter_map(|layer| layer.feed_forward.mixture());
    let stacks = mixtures.flat_map(|it| [&it.gate, &it.up, &it.down]);
    stacks.map(|stack| stack.matrices()[0].data().len() as u64).sum()
}

/// That of a session, which the plan must agree with.
fn placed(model: &Model, device: &Device, options: &SessionOptions) -> Placement {
    let placement = Session::new(model, device, options).unwrap().placement().clone();
    assert_eq!(plan_with_placement(model, device, options).unwrap().1, placement);
    placement
}

#[test]
fn a_mixture_gives_up_experts_and_only_then_layers() {
    let model = files("qwen3moe").model().unwrap();
    let (all, expert, layers) = (needed(&model), expert_bytes(&model), model.layers.len());
    let on = |bytes| {
        let found = placed(&model, &device([Card::new("A", bytes)]), &options());
        (
            found.gpu_layers,
            found.layers_with_experts_in_ram,
            found.resident_experts,
            found.fitted_context,
        )
    };
    assert_eq!(on(all), (layers + 1, 0, 0, None));
    assert_eq!(on(all - 1), (layers + 1, layers, 4, Some(512)));
    assert_eq!(on(all - 3 * expert), (layers + 1, layers, 2, Some(512)));
    assert_eq!(on(all - 5 * expert), (layers + 1, layers, 0, Some(512)));
    assert_eq!(on(all - 5 * expert - 1), (layers, layers - 1, 0, Some(512)));
    assert_eq!(on(0), (0, 0, 0, Some(512)));
}

#[test]
fn a_gpu_that_cannot_share_experts_gives_up_those_of_whole_layers() {
    let model = files("qwen3moe").model().unwrap();
    let mut card = Card::new("A", needed(&model) - 1);
    card.shares_experts = false;
    let found = placed(&model, &device([card]), &options());
    assert_eq!((found.gpu_layers, found.layers_with_experts_in_ram), (found.layers, 1));
    assert_eq!(found.fallbacks, []);
}

#[test]
fn what_the_caller_has_set_stays_and_a_margin_is_left() {
    let model = files("qwen3").model().unwrap();
    let (card, layers) = (device([Card::new("A", needed(&model) + 1000)]), model.layers.len());
    let mut options = options();
    options.fit.margin = Some(1001);
    assert_eq!(placed(&model, &card, &options).gpu_layers, layers);
    options.gpu_layers = Some(99);
    assert!(matches!(Session::new(&model, &card, &options), Err(Error::DoesNotFit(_))));
    options.fit.is_on = false;
    assert_eq!(placed(&model, &card, &options).gpu_layers, layers + 1);
}

#[test]
fn layers_go_to_several_gpus_by_their_room_or_by_given_shares() {
    let model = files("gemma3").model().unwrap();
    let (all, layers) = (needed(&model), model.layers.len() + 1);
    let counts = |sizes: [u64; 2], shares: &[u32]| {
        let cards = device([Card::new("A", sizes[0]), Card::new("B", sizes[1])]);
        placed(&model, &cards, &SessionOptions { gpu_shares: shares.to_vec(), ..options() }).gpus
    };
    let found = counts([all * 9 / 10; 2], &[]);
    assert!(found.len() == 2 && found[0].1 + found[1].1 == layers, "{found:?}");
    assert_eq!(counts([1000, all], &[]), [("B".into(), layers)]);
    assert_eq!(
        counts([all, all], &[1, layers as u32 - 1]),
        [("A".into(), 1), ("B".into(), layers - 1)]
    );

    let three = SessionOptions { gpu_shares: vec![1; 3], ..options() };
    let refused = Session::new(&model, &device([Card::new("A", all)]), &three);
    assert!(refused.unwrap_err().to_string().contains("among 3 GPUs"));
}

#[test]
fn an_engines_pool_has_the_tokens_that_room_was_made_for() {
    let files = files("qwen3moe");
    let model = files.model().unwrap();
    let mut options = SessionOptions { context: None, ..options() };
    options.fit.context = Some(512);
    let (card, sizes) = (device([Card::new("A", needed(&model) - 1)]), EngineOptions::default());
    let engine = Engine::new(&model, files.tokenizer().unwrap(), &card, &options, &sizes).unwrap();
    assert_eq!(engine.usage().pool_tokens, 512);
    let planned = Engine::plan_with_placement(&model, &card, &options, &sizes).unwrap().1;
    assert_eq!(engine.session().placement(), &planned);
}
