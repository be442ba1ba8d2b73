//! Where weights lie, what memory is taken, and what happens when there is too little.

use std::io::Write;

use kvern_formats::{CacheType, Matrix, PAGE_TOKENS, SharedBytes, WeightType};
use kvern_ops::{
    Backend, Batch, Capacity, Embed, Error, Limits, Program, Project, Reference, Result, Rows, Span,
};

use crate::model::{assert_close, batch, layer, random_bytes, read, read_logits};
use crate::on_each_backend;

/// Looks up some rows of a matrix, and multiplies them by it.
fn rows_times_matrix(backend: &dyn Backend, matrix: &Matrix, tokens: &[u32]) -> Result<Vec<f32>> {
    let mut program = Program::new(Limits::new(tokens.len(), 1));
    let input = program.add_buffer(Rows::Tokens, matrix.cols())?;
    let output = program.add_buffer(Rows::Tokens, matrix.rows())?;
    program.push(Embed::new(matrix.clone(), input))?;
    let targets = vec![(matrix.clone(), output)];
    program.push(Project::new(input, targets))?;

    let mut batch = Batch::default();
    batch.push(Span::new(tokens, 0, 0, &[0]))?;
    let mut executor = backend.load(&program)?;
    executor.run(&batch, 0..2)?;
    read(&mut *executor, output, tokens.len() * matrix.rows())
}

fn assert_agrees(backend: &dyn Backend, matrix: &Matrix, tokens: &[u32]) -> Result<()> {
    let expected = rows_times_matrix(&Reference::default(), matrix, tokens)?;
    // Rounding activations to 8 bits costs about 0.6%.
    assert_close(&rows_times_matrix(backend, matrix, tokens)?, &expected, 0.012);
    Ok(())
}

/// A matrix at the end of a mapped file.
fn mapped(ty: WeightType, rows: usize, cols: usize, offset: usize) -> Result<Matrix> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[vec![0xff; offset], random_bytes(ty, rows, cols)].concat()).unwrap();
    let bytes = SharedBytes::map(&file).unwrap();
    Ok(Matrix::new(ty, rows, cols, bytes.slice(offset..bytes.len()).unwrap())?)
}

/// On unified memory, and on lavapipe, kernels read these in the file's own layout.
#[test]
fn mapped_weights_work_at_any_address() -> Result<()> {
    on_each_backend(|backend| {
        for &ty in WeightType::ALL {
            let cols = if ty.dense().is_some() { 75 } else { 3 * ty.block_values() };
            assert_agrees(backend, &mapped(ty, 37, cols, 5001)?, &[36])?;
        }
        assert_agrees(backend, &mapped(WeightType::Q4K, 37, 512, 4128)?, &[36])?;
        assert_agrees(backend, &mapped(WeightType::Q8_0, 37, 96, 4128)?, &[36; 20])
    })
}

#[test]
fn a_matrix_too_large_for_one_dispatch_is_split_by_rows() -> Result<()> {
    let rows = (1 << 18) + 50;
    let matrix = mapped(WeightType::Q8_0, rows, 32, 32)?;
    let owned = Matrix::new(matrix.ty(), rows, 32, matrix.data().to_vec().into())?;
    on_each_backend(|backend| {
        assert_agrees(backend, &matrix, &[rows as u32 - 1])?;
        assert_agrees(backend, &owned, &[3, rows as u32 - 2])
    })
}

#[test]
fn scratch_is_as_foretold_and_does_not_grow_with_the_context() -> Result<()> {
    let (program, logits) = layer(CacheType::Kv4)?;
    on_each_backend(|backend| {
        let mut executor = backend.load(&program)?;
        for pages in [1, 256] {
            executor.reserve(Capacity::new(pages, 1))?;
            executor.run(&batch((pages - 1) * PAGE_TOKENS, 1)?, 0..program.ops().len())?;
            assert!(read_logits(&mut *executor, logits, 1)?.iter().all(|logit| logit.is_finite()));
            let memory = executor.memory();
            assert_eq!(memory.scratch, backend.scratch_bytes(&program));
            assert_eq!(memory.cache, program.caches()[0].shape.bytes(Capacity::new(pages, 1)));
            assert_eq!(memory.weights, program.weight_bytes());
        }
        Ok(())
    })
}

#[test]
fn a_cache_that_cannot_grow_says_so_and_still_works() -> Result<()> {
    let (program, logits) = layer(CacheType::Kv4)?;
    on_each_backend(|backend| {
        let mut executor = backend.load(&program)?;
        executor.reserve(Capacity::new(1, 1))?;
        executor.run(&batch(0, 1)?, 0..program.ops().len())?;
        executor.run(&batch(1, 1)?, 0..program.ops().len())?;
        let before = read_logits(&mut *executor, logits, 1)?;

        let refusal = executor.reserve(Capacity::new(1 << 24, 1));
        let Err(Error::OutOfMemory(message)) = refusal else { panic!("{refusal:?}") };
        assert!(message.contains("16777216 pages") && message.contains("MiB"), "{message}");

        executor.run(&batch(1, 1)?, 0..program.ops().len())?;
        assert_eq!(read_logits(&mut *executor, logits, 1)?, before);
        Ok(())
    })
}

#[test]
fn a_write_that_ends_inside_a_word_keeps_the_rest_of_it() -> Result<()> {
    let mut program = Program::new(Limits::new(1, 1));
    let buffer = program.add_buffer(Rows::Fixed(1), 2)?;
    on_each_backend(|backend| {
        let (mut executor, mut bytes) = (backend.load(&program)?, [0; 7]);
        executor.write(buffer, &[1; 8])?;
        executor.write(buffer, &[2; 5])?;
        executor.read(buffer, &mut bytes)?;
        assert_eq!(bytes, [2, 2, 2, 2, 2, 1, 1]);
        Ok(())
    })
}
