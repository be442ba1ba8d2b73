//! Mixtures whose stacks and scratch do not fit one binding, between ops that hand over to them.

use std::io::Write;

use kvern_formats::{
    Activation, Matrix, MatrixStack, Mixture, Norm, Router, SharedBytes, SharedExpert, WeightType,
};
use kvern_ops::{
    Backend, BufferId, Elementwise, Error, Experts, Limits, Program, Project, Reference, Result,
    Rows,
};
use kvern_wgpu::WgpuBackend;

use crate::model::{assert_close, batch, matrix, read};
use crate::on_each_backend;

const EXPERTS: usize = 64;
const USED: usize = 8;
const WIDTH: usize = 256;
const HIDDEN: usize = 128;
/// Each stack then takes two or three bindings, which end at different experts.
const BINDING_BYTES: u64 = 1 << 20;
/// Their products then take two passes.
const MANY_TOKENS: usize = 131;

fn with_small_bindings(test: impl Fn(&WgpuBackend) -> Result<()>) -> Result<()> {
    on_each_backend(|backend| {
        test(&WgpuBackend::open_with_binding_limit(&backend.info().name, BINDING_BYTES)?)
    })
}

/// The same matrix in a mapped file, at an odd address.
fn mapped(matrix: Matrix) -> Result<Matrix> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[&[0xff; 5001], &matrix.data()[..]].concat()).unwrap();
    let bytes = SharedBytes::map(&file).unwrap();
    let data = bytes.slice(5001..bytes.len()).unwrap();
    Ok(Matrix::new(matrix.ty(), matrix.rows(), matrix.cols(), data)?)
}

/// Every expert has its own bias, and its own scale where the type has one. `place` says which run
/// of `rows` rows of the tensor an expert is.
fn stack(tensor: &Matrix, rows: usize, place: fn(usize) -> usize) -> Result<MatrixStack> {
    let mut matrices = Vec::new();
    for expert in 0..EXPERTS {
        let first = place(expert) * rows;
        let matrix = tensor.slice(first..first + rows).unwrap();
        let has_scale = matrix.ty() == WeightType::Nvfp4;
        matrices.push(if has_scale {
            matrix.with_scale(0.1 + expert as f32 / 16.0)?
        } else {
            matrix
        });
    }
    let mut random = fastrand::Rng::with_seed(rows as u64);
    let bias = (0..EXPERTS * rows).map(|_| random.f32() - 0.5).collect();
    Ok(MatrixStack::new(matrices)?.with_bias(bias)?)
}

fn mixture(keep: fn(Matrix) -> Result<Matrix>) -> Result<Mixture> {
    use WeightType::{F32, Nvfp4, Q8_0};
    // With gaps, as in a fused tensor; in order; and out of order, as separate tensors lie.
    let gate = stack(&keep(matrix(Q8_0, 2 * EXPERTS * HIDDEN, WIDTH)?)?, HIDDEN, |e| 2 * e)?;
    let up = stack(&keep(matrix(Nvfp4, EXPERTS * HIDDEN, WIDTH)?)?, HIDDEN, |e| e)?;
    let down = stack(&keep(matrix(Q8_0, EXPERTS * WIDTH, HIDDEN)?)?, WIDTH, |e| e ^ 5)?;
    let mut mixture =
        Mixture::new(Router::new(matrix(F32, EXPERTS, WIDTH)?, USED), [gate, up, down]);
    let shared = [matrix(F32, 40, WIDTH)?, matrix(Q8_0, 40, WIDTH)?, matrix(F32, WIDTH, 40)?];
    mixture.shared = Some(SharedExpert::new(shared));
    Ok(mixture)
}

/// A copy into the stream, the mixture, and a product. The buffers are its input and its output.
fn program(mixture: Mixture) -> Result<(Program, [BufferId; 2])> {
    let mut program = Program::new(Limits::new(MANY_TOKENS, 1));
    let mut buffer = || program.add_buffer(Rows::Tokens, WIDTH);
    let [input, stream, output] = [buffer()?, buffer()?, buffer()?];
    let norm = Norm::new((0..WIDTH).map(|i| 0.5 + (i % 7) as f32 / 7.0).collect::<Vec<_>>(), 1e-6);
    program.push(Elementwise::new(input, Activation::Identity, stream))?;
    program.push(Experts::new(stream, norm.clone(), mixture))?;
    let target = (matrix(WeightType::Q8_0, WIDTH, WIDTH)?, output);
    program.push(Project::new(stream, [target]).with_norm(norm))?;
    Ok((program, [input, output]))
}

fn assert_agrees(mixture: Mixture, steps: &[usize]) -> Result<()> {
    let (program, [input, output]) = program(mixture)?;
    let mut random = fastrand::Rng::with_seed(1);
    // Small, so that the stream hides no error in what is added to it.
    let inputs: Vec<f32> = (0..MANY_TOKENS * WIDTH).map(|_| 0.02 * (random.f32() - 0.5)).collect();
    let results = |backend: &dyn Backend| -> Result<Vec<Vec<f32>>> {
        let mut executor = backend.load(&program)?;
        executor.write(input, bytemuck::cast_slice(&inputs))?;
        let mut results = Vec::new();
        for &tokens in steps {
            executor.run(&batch(0, tokens)?, 0..program.ops().len())?;
            results.push(read(&mut *executor, output, tokens * WIDTH)?);
        }
        Ok(results)
    };
    let expected = results(&Reference::default())?.concat();
    with_small_bindings(|backend| {
        let actual = results(backend)?.concat();
        for (actual, expected) in actual.chunks(WIDTH).zip(expected.chunks(WIDTH)) {
            // Three products in a row round their activations to 8 bits, at about 0.6% each.
            assert_close(actual, expected, 0.02);
        }
        assert_eq!(backend.load(&program)?.memory().scratch, backend.scratch_bytes(&program));
        Ok(())
    })
}

#[test]
fn uploaded_stacks_and_their_products_are_split() -> Result<()> {
    assert_agrees(mixture(Ok)?, &[1, 5, MANY_TOKENS])
}

/// On unified memory, and on lavapipe, kernels read these where they lie.
#[test]
fn mapped_stacks_work_with_gaps_and_in_any_order() -> Result<()> {
    assert_agrees(mixture(mapped)?, &[1, 33])
}

#[test]
fn an_expert_beyond_one_binding_is_refused_with_its_size() -> Result<()> {
    let stack = |rows, cols| -> Result<_> {
        Ok(MatrixStack::new(vec![matrix(WeightType::F32, rows, cols)?; 2])?)
    };
    let stacks = [stack(2048, WIDTH)?, stack(2048, WIDTH)?, stack(WIDTH, 2048)?];
    let router = Router::new(matrix(WeightType::F32, 2, WIDTH)?, 1);
    let (program, _) = program(Mixture::new(router, stacks))?;
    with_small_bindings(|backend| {
        let refusal = backend.supports(&program, &program.ops()[1]);
        let Err(Error::Unsupported(message)) = refusal else { panic!("{refusal:?}") };
        assert!(message.contains("expert") && message.contains("2.0 MiB"), "{message}");
        Ok(())
    })
}
