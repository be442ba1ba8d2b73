//! The backend on every NVIDIA card of this machine, or under `emulator/run` on emulated ones.
//!
//! With no card the tests say that they were skipped, or fail if `KVERN_REQUIRE_CUDA` is set. The
//! engine's own tests, which take the first GPU, cover whole models.

use std::io::Write;

use kvern_cuda::CudaBackend;
use kvern_formats::{
    CacheLayout, CacheType, Matrix, MatrixStack, Mixture, Norm, Rope, RopePairing, Router,
    SharedExpert, WeightType,
};
use kvern_ops::conformance::{Case, assert_all_pass, cases, offload_cases, vector_cases};
use kvern_ops::{
    Append, Attend, Attention, Backend, Batch, BufferId, CacheId, Capacity, Error, Experts, Limits,
    Program, Project, Region, Result, Rows, Span,
};

fn cards() -> Vec<CudaBackend> {
    let usable = kvern_cuda::devices().into_iter().flatten();
    let cards: Vec<_> = usable.map(|info| CudaBackend::open(&info.name).unwrap()).collect();
    if cards.is_empty() {
        assert!(std::env::var_os("KVERN_REQUIRE_CUDA").is_none(), "there is no CUDA device");
        // Written directly, because the test harness hides what `eprintln!` prints.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let _ = writeln!(std::io::stderr(), "skipped {test}: there is no CUDA device");
    }
    cards
}

/// Every case for a real card. An emulated one is slow, so it takes the essential cases and a few
/// at which these kernels change their method, unless `KVERN_ALL_CASES` is set.
fn affordable_cases() -> impl Iterator<Item = Case> {
    const ALSO: [&str; 12] = [
        "k=kv4,v=kv4,heads=4,kv_heads=2,head_size=256,depth=1024,",
        "k=kv6,v=kv6,heads=2,kv_heads=1,head_size=512,",
        "k=kv4,v=kv4,heads=2,kv_heads=1,head_size=512,",
        "k=kv4,v=kv4,heads=2,kv_heads=1,head_size=64,",
        "k=f16,v=f16,heads=2,kv_heads=1,head_size=64,",
        "k=f16,v=f16,heads=8,kv_heads=2,head_size=128,",
        "k=q8_0,v=q8_0,heads=4,kv_heads=2,head_size=256,",
        "k=tbq4_0,v=tbq4_0,heads=2,kv_heads=2,head_size=96,",
        "k=kv4,v=kv4,heads=4,kv_heads=1,head_size=128,depth=1686,",
        "k=kv4,v=kv4,heads=4,kv_heads=1,head_size=512,depth=406,run=Both,data=Normal",
        "type=Q8_0,tokens=16,experts=9,",
        "type=BF16,",
    ];
    let is_set = |name| std::env::var_os(name).is_some();
    let (all, takes_all) = (cases(), !is_set("KVERN_EMULATOR") || is_set("KVERN_ALL_CASES"));
    for start in ALSO {
        assert!(all.iter().any(|case| case.name.starts_with(start)), "no case is {start}");
    }
    all.into_iter().filter(move |case| {
        takes_all || case.is_essential() || ALSO.iter().any(|start| case.name.starts_with(start))
    })
}

#[test]
fn the_cases_pass() {
    for card in cards() {
        assert_all_pass(&card, affordable_cases());
    }
}

#[test]
fn experts_in_ram_give_what_those_on_the_card_do() {
    for card in cards() {
        assert_all_pass(&card, offload_cases());
    }
}

#[test]
fn the_known_answers_come_out() -> Result<()> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/vectors");
    cards()
        .iter()
        .try_for_each(|card| vector_cases(folder).map(|cases| assert_all_pass(card, cases)))
}

/// Also where that is the host's memory, so that a model is checked before it is loaded.
#[test]
fn a_card_says_how_much_memory_is_left() {
    for card in cards() {
        let left = card.available_bytes(&Program::new(Limits::new(1, 1))).expect("it is known");
        assert!((1..=card.info().memory_bytes.unwrap()).contains(&left), "{left}");
    }
}

#[test]
fn an_unknown_name_is_refused() {
    let Err(Error::Device(message)) = CudaBackend::open("CUDA99") else { panic!("it was opened") };
    assert!(message.contains("CUDA99"), "{message}");
}

/// The first run is launched, the second also recorded as a graph, and the rest replayed.
#[test]
fn a_replayed_step_reads_new_inputs() -> Result<()> {
    let ones = Matrix::new(WeightType::F32, 1, 8, 1f32.to_le_bytes().repeat(8).into())?;
    let mut program = Program::new(Limits::new(1, 1));
    let (input, output) =
        (program.add_buffer(Rows::Fixed(1), 8)?, program.add_buffer(Rows::Fixed(1), 1)?);
    program.push(Project::new(input, [(ones, output)]))?;
    for card in cards() {
        let mut executor = card.load(&program)?;
        for value in [1f32, -2.0, 3.0, 0.5] {
            let mut sum = [0; 4];
            executor.write(input, &value.to_le_bytes().repeat(8))?;
            executor.run(&Batch::default(), 0..1)?;
            executor.read(output, &mut sum)?;
            assert_eq!(f32::from_le_bytes(sum), 8.0 * value);
        }
    }
    Ok(())
}

/// Q4_K weights of about 0.03: random bytes, in which no f16 is large.
fn random_q4_k(rows: usize, cols: usize, random: &mut fastrand::Rng) -> Result<Matrix> {
    let bytes = rows * WeightType::Q4K.row_bytes(cols).expect("it has whole blocks");
    let pairs = (0..bytes / 2).flat_map(|_| [random.u8(..), random.u8(4..12)]);
    Ok(Matrix::new(WeightType::Q4K, rows, cols, Vec::from_iter(pairs).into())?)
}

/// A lone token's experts have other kernels than those of several, and here each row has several tiles.
#[test]
fn company_changes_no_bit_of_a_mixture() -> Result<()> {
    const WIDTH: usize = 768;
    const HIDDEN: usize = 512;
    const EXPERTS: usize = 5;
    let mut random = fastrand::Rng::with_seed(0);
    let shapes = [[HIDDEN, WIDTH], [HIDDEN, WIDTH], [WIDTH, HIDDEN]];
    let [gate, up, down] = shapes.map(|[rows, cols]| -> Result<_> {
        let experts = (0..EXPERTS).map(|_| random_q4_k(rows, cols, &mut random));
        let stack = MatrixStack::new(experts.collect::<Result<Vec<_>>>()?)?;
        Ok(stack.with_bias((0..EXPERTS * rows).map(|_| random.f32()).collect())?)
    });
    let mut floats =
        |count: usize| Vec::from_iter((0..count).flat_map(|_| (random.f32() - 0.5).to_le_bytes()));
    let router = Matrix::new(WeightType::F32, EXPERTS, WIDTH, floats(EXPERTS * WIDTH).into())?;
    let inputs = floats(9 * WIDTH);
    let mut mixture = Mixture::new(Router::new(router, 2), [gate?, up?, down?]);
    let [gate, up, down] = shapes.map(|[rows, cols]| random_q4_k(rows, cols, &mut random));
    mixture.shared = Some(SharedExpert::new([gate?, up?, down?]));
    let mut program = Program::new(Limits::new(9, 1));
    let stream = program.add_buffer(Rows::Tokens, WIDTH)?;
    program.push(Experts::new(stream, Norm::new(vec![1.0; WIDTH], 1e-6), mixture))?;

    for card in cards() {
        let mut executor = card.load(&program)?;
        let mut in_steps_of = |tokens: usize| -> Result<Vec<u8>> {
            let (mut rows, mut batch) = (inputs.clone(), Batch::default());
            batch.push(Span::new(&vec![0; tokens], 0, 0, &[0]))?;
            for step in rows.chunks_mut(4 * WIDTH * tokens) {
                executor.write(stream, step)?;
                executor.run(&batch, 0..1)?;
                executor.read(stream, step)?;
            }
            Ok(rows)
        };
        let alone = in_steps_of(1)?;
        assert!(alone != inputs);
        assert!(in_steps_of(3)? == alone && in_steps_of(9)? == alone);
    }
    Ok(())
}

#[test]
fn a_cache_that_cannot_grow_keeps_what_it_held() -> Result<()> {
    let mut program = Program::new(Limits::new(1, 1));
    let mut buffer = || -> Result<BufferId> { program.add_buffer(Rows::Tokens, 64) };
    let operands = [buffer()?, buffer()?, buffer()?];
    let cache = program.add_cache(CacheLayout::new(CacheType::F16, CacheType::F16, 1, 64)?);
    let rope = Rope::new(RopePairing::Adjacent, vec![1.0; 32]);
    program.push(Append::new(Attention::new(operands, cache, 1), rope))?;
    for card in cards() {
        let mut executor = card.load(&program)?;
        executor.reserve(Capacity::new(1, 1))?;
        executor.write_cache(CacheId(0), Region::Keys, 0, b"kept")?;
        let before = executor.memory();
        assert_eq!(before.scratch, card.scratch_bytes(&program));

        let Err(Error::OutOfMemory(message)) = executor.reserve(Capacity::new(1 << 30, 1)) else {
            panic!("32 TiB were not refused");
        };
        assert!(message.contains("needs 33554432 MiB"), "{message}");
        assert_eq!(executor.memory(), before);

        executor.reserve(Capacity::new(2, 1))?;
        let mut bytes = [0; 4];
        executor.read_cache(CacheId(0), Region::Keys, 0, &mut bytes)?;
        assert_eq!(&bytes, b"kept");
    }
    Ok(())
}

#[test]
fn after_a_warm_up_no_step_waits_for_the_compiler() -> Result<()> {
    const WIDTH: usize = 64;
    const PAGES: usize = 32;
    let zeros = Matrix::new(WeightType::F16, WIDTH, WIDTH, vec![0; 2 * WIDTH * WIDTH].into())?;
    let mut program = Program::new(Limits::new(256, 24));
    let mut buffer = || -> Result<BufferId> { program.add_buffer(Rows::Tokens, WIDTH) };
    let [stream, query, key, value] = [buffer()?, buffer()?, buffer()?, buffer()?];
    let cache = program.add_cache(CacheLayout::new(CacheType::Kv4, CacheType::Kv4, 1, WIDTH)?);
    let attention = Attention::new([query, key, value], cache, 1);
    program
        .push(Project::new(stream, [query, key, value].map(|output| (zeros.clone(), output))))?;
    program
        .push(Append::new(attention.clone(), Rope::new(RopePairing::Adjacent, vec![1.0; 32])))?;
    program.push(Attend::new(attention, 1.0, stream))?;

    for card in cards() {
        let mut executor = card.load(&program)?;
        executor.warm_up()?;
        let compiled = card.compiled_kernels();
        executor.reserve(Capacity::new(24 * PAGES, 24))?;
        // The sequences that decode, their position, and the tokens of a prompt beside them.
        for (decoding, position, prompt) in [
            (1, 5, 0),
            (3, 127, 0),
            (7, 3000, 0),
            (23, 300, 0),
            (0, 0, 37),
            (5, 1023, 200),
            (11, 900, 3),
        ] {
            let mut batch = Batch::default();
            for slot in 0..=decoding {
                let pages = Vec::from_iter((0..PAGES).map(|page| (slot * PAGES + page) as u32));
                if slot < decoding {
                    batch.push(Span::new(&[0], position, slot, &pages))?;
                } else if prompt > 0 {
                    batch.push(Span::new(&vec![0; prompt], position / 128 * 128, slot, &pages))?;
                }
            }
            executor.run(&batch, 0..3)?;
            assert_eq!(card.compiled_kernels(), compiled, "{decoding} at {position}, and {prompt}");
        }
        executor.finish()?;
    }
    Ok(())
}
