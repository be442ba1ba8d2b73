//! The backend on every NVIDIA card of this machine, or under `emulator/run` on emulated ones.
//!
//! With no card the tests say that they were skipped, or fail if `KVERN_REQUIRE_CUDA` is set. The
//! engine's own tests, which take the first GPU, cover whole models.

use std::io::Write;

use kvern_cuda::CudaBackend;
use kvern_formats::{CacheLayout, CacheType, Matrix, Rope, RopePairing, WeightType};
use kvern_ops::conformance::{Outcome, assert_all_pass, cases, vector_cases};
use kvern_ops::{
    Append, Attention, Backend, Batch, BufferId, CacheId, Capacity, Error, Limits, Program,
    Project, Region, Result, Rows,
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

#[test]
fn every_case_passes() {
    for card in cards() {
        let (widest, rest): (Vec<_>, Vec<_>) =
            cases().into_iter().partition(|case| case.name.contains("head_size=512"));
        assert_all_pass(&card, rest);
        for case in &widest {
            match case.run(&card) {
                Outcome::Passed => {}
                // Only Hopper, with 227 KiB, has room for the widest heads in every type.
                Outcome::Unsupported(why)
                    if why.contains("shared memory") && !why.contains("227 KiB") => {}
                outcome => panic!("{case} on {}: {outcome:?}", card.info().name),
            }
        }
    }
}

#[test]
fn the_known_answers_come_out() -> Result<()> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/vectors");
    cards()
        .iter()
        .try_for_each(|card| vector_cases(folder).map(|cases| assert_all_pass(card, cases)))
}

#[test]
fn an_unknown_name_is_refused() {
    let Err(Error::Device(message)) = CudaBackend::open("CUDA99") else { panic!("it was opened") };
    assert!(message.contains("CUDA99"), "{message}");
}

/// The first run is launched, the second recorded as a graph, and the rest replayed.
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
