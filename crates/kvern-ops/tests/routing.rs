//! Splitting a program between two backends, with the reference standing in for both.

use kvern_formats::{CacheLayout, CacheType, Matrix, Rope, RopePairing, WeightType};
use kvern_ops::{
    Append, Attend, Attention, Backend, Batch, BufferId, CacheId, CachePlacement, Capacity,
    DeviceInfo, DeviceKind, Embed, Error, Executor, Limits, Op, OpKind, Program, Project,
    Reference, Result, Routing, RoutingOptions, Rows, Span,
};

const WIDTH: usize = 64;
const OUTPUT: BufferId = BufferId(0);

/// A GPU that lacks one kind of op.
struct Gpu {
    info: DeviceInfo,
    lacks: OpKind,
}

impl Gpu {
    fn new(lacks: OpKind, shares_host_memory: bool) -> Self {
        let mut info = DeviceInfo::new("Test0", "a stand-in", DeviceKind::DiscreteGpu);
        info.shares_host_memory = shares_host_memory;
        Self { info, lacks }
    }
}

impl Backend for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn supports(&self, _: &Program, op: &Op) -> Result<()> {
        if op.kind() == self.lacks { Err(Error::Unsupported("no kernel".into())) } else { Ok(()) }
    }

    fn scratch_bytes(&self, program: &Program) -> u64 {
        program.buffer_bytes()
    }

    fn load(&self, program: &Program) -> Result<Box<dyn Executor>> {
        program.ops().iter().try_for_each(|op| self.supports(program, op))?;
        Reference::default().load(program)
    }
}

/// An embedding, and two layers of four ops each.
fn program() -> Program {
    let mut random = fastrand::Rng::with_seed(0);
    let mut matrix = || {
        let values: Vec<f32> = (0..WIDTH * WIDTH).map(|_| (random.f32() - 0.5) / 2.0).collect();
        Matrix::new(WeightType::F32, WIDTH, WIDTH, bytemuck::cast_slice(&values).to_vec().into())
            .unwrap()
    };
    let mut program = Program::new(Limits::new(130, 1));
    let [hidden, query, key, value, attended] =
        [(); 5].map(|()| program.add_buffer(Rows::Tokens, WIDTH).unwrap());
    let mut ops: Vec<Op> = vec![Embed::new(matrix(), hidden).into()];
    for _ in 0..2 {
        let cache =
            program.add_cache(CacheLayout::new(CacheType::Kv4, CacheType::Tbq3_0, 2, 32).unwrap());
        let attention = Attention::new([query, key, value], cache, 2);
        let targets = [query, key, value].map(|output| (matrix(), output)).to_vec();
        ops.extend([
            Project::new(hidden, targets).into(),
            Append::new(attention.clone(), Rope::new(RopePairing::Halves, vec![0.1; 16])).into(),
            Attend::new(attention, 1.0, attended).into(),
            Project::new(attended, [(matrix(), hidden)]).accumulating().into(),
        ]);
    }
    ops.into_iter().try_for_each(|op| program.push(op)).unwrap();
    program
}

/// The output after a prompt and one more token, and the size of the cache.
fn outcome(mut executor: Box<dyn Executor>) -> (Vec<u8>, u64) {
    let prompt: Vec<u32> = (0..128).map(|i| i * 7 % 64).collect();
    for (tokens, position) in [(&prompt[..], 0), (&[5], 128)] {
        executor.reserve(Capacity::new(position / 128 + 1, 1)).unwrap();
        let mut batch = Batch::default();
        batch.push(Span::new(tokens, position, 0, &[0, 1])).unwrap();
        executor.run(&batch, 0..9).unwrap();
    }
    let mut bytes = vec![0; 4 * WIDTH];
    executor.read(OUTPUT, &mut bytes).unwrap();
    (bytes, executor.memory().cache)
}

/// Plans and runs a split, which must change nothing. Returns its fallbacks.
fn check_split(gpu: &Gpu, options: &RoutingOptions) -> Vec<String> {
    let routing = Routing::plan(&program(), gpu, options).unwrap();
    let fallbacks = routing
        .fallbacks()
        .iter()
        .map(|f| format!("{} x{}: {}", f.op, f.count, f.reason))
        .collect();
    let cpu = Reference::default();
    assert_eq!(outcome(routing.load(gpu, &cpu).unwrap()), outcome(cpu.load(&program()).unwrap()));
    fallbacks
}

#[test]
fn each_kind_of_op_can_fall_back_and_is_named() {
    for (kind, count) in
        [(OpKind::Embed, 1), (OpKind::Matmul, 4), (OpKind::SetRows, 2), (OpKind::Attention, 2)]
    {
        assert_eq!(
            check_split(&Gpu::new(kind, true), &RoutingOptions::default()),
            [format!("{kind} x{count}: no kernel")]
        );
    }
}

#[test]
fn a_program_splits_at_any_op() {
    for first_gpu_op in 0..=9 {
        let mut options = RoutingOptions::default();
        options.first_gpu_op = first_gpu_op;
        assert!(check_split(&Gpu::new(OpKind::Cpy, true), &options).is_empty());
    }
}

#[test]
fn a_longer_batch_fetches_the_rows_that_a_shorter_one_left_behind() {
    let mut options = RoutingOptions::default();
    options.first_gpu_op = 1;
    let (gpu, cpu) = (Gpu::new(OpKind::Cpy, true), Reference::default());
    let routed = Routing::plan(&program(), &gpu, &options).unwrap().load(&gpu, &cpu).unwrap();
    let [routed, whole] = [routed, cpu.load(&program()).unwrap()].map(|mut executor| {
        for (count, ops) in [(10, 0..1), (2, 1..2), (10, 1..2)] {
            let mut batch = Batch::default();
            batch.push(Span::new(&vec![3; count], 0, 0, &[0])).unwrap();
            executor.run(&batch, ops).unwrap();
        }
        let mut queries = vec![0; 10 * 4 * WIDTH];
        executor.read(BufferId(1), &mut queries).unwrap();
        queries
    });
    assert_eq!(routed, whole);
}

#[test]
fn a_cache_that_cannot_be_shared_takes_its_other_ops_along() {
    let mut options = RoutingOptions::default();
    options.cpu_ops.push(OpKind::SetRows);
    assert_eq!(
        check_split(&Gpu::new(OpKind::Cpy, false), &options),
        ["set_rows x2: as asked", "attention x2: Test0 cannot share a cache with the CPU"]
    );
}

#[test]
fn caches_go_where_they_are_asked_to_or_are_refused() {
    let plan = |gpu: Gpu, cache| {
        let mut options = RoutingOptions::default();
        options.cache = cache;
        let routing =
            Routing::plan(&program(), &gpu, &options).map_err(|error| error.to_string())?;
        Ok::<_, String>(routing.gpu_program().cache(CacheId(0)).unwrap().host.is_some())
    };
    assert_eq!(plan(Gpu::new(OpKind::Cpy, true), CachePlacement::Auto), Ok(false));
    assert_eq!(plan(Gpu::new(OpKind::Cpy, true), CachePlacement::Host), Ok(true));
    assert_eq!(plan(Gpu::new(OpKind::SetRows, true), CachePlacement::Auto), Ok(true));
    assert!(
        plan(Gpu::new(OpKind::Cpy, false), CachePlacement::Host)
            .unwrap_err()
            .contains("cannot use host memory")
    );
    assert!(
        plan(Gpu::new(OpKind::SetRows, true), CachePlacement::Device)
            .unwrap_err()
            .starts_with("set_rows runs on the CPU")
    );
}
