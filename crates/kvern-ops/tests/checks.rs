//! Bad shapes and indices are refused before anything is written.

use kvern_formats::{
    Activation, CacheLayout, CacheType, Matrix, MatrixStack, Mixture, Norm, Rope, RopePairing,
    Router, WeightType,
};
use kvern_ops::conformance::{assert_all_pass, vector_cases};
use kvern_ops::{
    Append, Attend, Attention, Backend, Batch, CacheId, Capacity, Columns, Convolve, Elementwise,
    Embed, Error, Experts, Feature, GatedDeltaNet, GatedLinearAttn, GatedProject, Limits,
    Normalize, Op, Program, Project, Reference, Region, Result, Rows, Span, Target,
};

#[track_caller]
fn assert_refused<T>(result: Result<T>, expected: &str) {
    let message = result.err().expect("it should be refused").to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

fn batch_of(span: Span<'_>) -> Batch {
    let mut batch = Batch::default();
    batch.push(span).unwrap();
    batch
}

#[test]
fn a_row_index_out_of_range_or_named_twice_writes_nothing() {
    let mut program = Program::new(Limits::new(1, 1));
    let source = program.add_buffer(Rows::Fixed(2), 32).unwrap();
    let target = program.add_typed_buffer(Rows::Fixed(3), 32, CacheType::Tbq4_0).unwrap();
    program.push(Op::SetRows { source, target }).unwrap();
    let mut executor = Reference::default().load(&program).unwrap();
    executor.write(source, bytemuck::cast_slice(&[1.0f32; 64])).unwrap();

    let mut batch = Batch::default();
    assert_refused(batch.set_row_indices(&[1, 1]), "row 1 would be written twice");
    batch.set_row_indices(&[0, 3]).unwrap();
    assert_refused(executor.run(&batch, 0..1), "row index 3 is out of range: there are 3");
    batch.set_row_indices(&[0, 1, 2]).unwrap();
    assert_refused(executor.run(&batch, 0..1), "3 row indices were given for 2 source rows");

    let mut bytes = [1; 54];
    executor.read(target, &mut bytes).unwrap();
    assert_eq!(bytes, [0; 54]);
    assert_refused(executor.read(target, &mut [0; 55]), "holds 54 bytes, not 55");
}

#[test]
fn operands_that_do_not_fit_are_refused() {
    let mut program = Program::new(Limits::new(4, 1));
    let [narrow, wide] = [32, 64].map(|width| program.add_buffer(Rows::Fixed(128), width).unwrap());
    let [coded, sealed] = [CacheType::Q8_0, CacheType::Kv4]
        .map(|ty| program.add_typed_buffer(Rows::Fixed(128), 32, ty).unwrap());
    let matrix = Matrix::new(WeightType::F32, 32, 32, vec![0; 4096].into()).unwrap();
    let project = |input, output| Project::new(input, [(matrix.clone(), output)]);

    assert_refused(program.push(project(narrow, narrow)), "one buffer is used for two operands");
    assert_refused(
        program.push(project(narrow, wide)),
        "must be f32 [Fixed(128), 32], but is f32 [Fixed(128), 64]",
    );
    assert_refused(
        program.push(Op::SetRows { source: wide, target: coded }),
        "rows of 64 values do not fit rows of 32",
    );
    assert_refused(
        program.push(Op::SetRows { source: narrow, target: sealed }),
        "kv4 codes whole pages",
    );
    assert_refused(
        program.push(Op::Cpy { source: coded, target: sealed, qjl: false }),
        "must go through f32 or f16",
    );
    assert_refused(
        program.add_typed_buffer(Rows::Fixed(100), 32, CacheType::Kv4),
        "whole pages of 128 rows",
    );
    assert_refused(program.add_buffer(Rows::Fixed(usize::MAX), 32), "too large");
    assert!(program.ops().is_empty());
}

#[test]
fn spans_that_would_collide_are_refused() {
    let mut batch = batch_of(Span::new(&[0; 3], 130, 0, &[4, 5]));
    assert_refused(batch.push(Span::new(&[0], 0, 0, &[6])), "two spans share slot 0");
    assert_refused(batch.push(Span::new(&[0], 0, 1, &[5])), "page 5 would be written twice");
    assert_refused(
        batch.push(Span::new(&[0; 200], 0, 1, &[7, 7])),
        "page 7 would be written twice",
    );
    assert_refused(batch.push(Span::new(&[0; 200], 0, 1, &[7])), "need 2 pages, not 1");
    assert_refused(
        batch.push(Span::new(&[0; 9], 120, 1, &[7, 8])),
        "leave the page that they start inside",
    );
    // A full page may be read by any number of sequences.
    batch.push(Span::new(&[0], 128, 1, &[4, 6])).unwrap();
    assert_eq!(batch.positions().collect::<Vec<_>>(), [130, 131, 132, 128]);
}

#[test]
fn tokens_pages_and_slots_must_exist() {
    let mut program = Program::new(Limits::new(4, 1));
    let operands = [(); 3].map(|()| program.add_buffer(Rows::Tokens, 32).unwrap());
    let cache = program.add_cache(CacheLayout::new(CacheType::Kv4, CacheType::F16, 1, 32).unwrap());
    let table = Matrix::new(WeightType::F32, 10, 32, vec![0; 1280].into()).unwrap();
    program.push(Embed::new(table, operands[0])).unwrap();
    let rope = Rope::new(RopePairing::Halves, Vec::new());
    program.push(Append::new(Attention::new(operands, cache, 1), rope)).unwrap();
    let mut executor = Reference::default().load(&program).unwrap();
    executor.reserve(Capacity::new(2, 1)).unwrap();

    assert_refused(
        executor.run(&batch_of(Span::new(&[10], 0, 0, &[0])), 0..2),
        "token 10 is out of range",
    );
    assert_refused(
        executor.run(&batch_of(Span::new(&[0], 0, 0, &[2])), 0..2),
        "page 2 is not among the 2 reserved",
    );
    assert_refused(
        executor.run(&batch_of(Span::new(&[0], 0, 1, &[0])), 0..2),
        "slot 1 is not among the 1 reserved",
    );
    assert_refused(
        executor.run(&batch_of(Span::new(&[0; 5], 0, 0, &[0])), 0..2),
        "5 tokens do not fit a step of 4",
    );
    assert_refused(
        executor.write_cache(cache, Region::Values, 16384, &[0; 4]),
        "lie outside the cache",
    );
    assert_refused(executor.read_cache(CacheId(1), Region::Keys, 0, &mut []), "no op uses cache 1");
    assert_refused(executor.reserve(Capacity::new(usize::MAX, 1)), "could not allocate");
    executor.run(&batch_of(Span::new(&[9], 0, 0, &[1])), 0..2).unwrap();
}

#[test]
#[should_panic(expected = "no case was selected")]
fn running_no_case_fails() {
    assert_all_pass(&Reference::default(), vector_cases(env!("CARGO_MANIFEST_DIR")).unwrap());
}

#[test]
fn operands_of_the_small_and_the_recurrent_ops_must_fit() {
    let mut program = Program::new(Limits::new(4, 1));
    let [a, b, c, d, output] = [(); 5].map(|()| program.add_buffer(Rows::Tokens, 32).unwrap());
    let [state, row] = [2 * 16 * 16, 32].map(|values| program.add_state(values));
    let matrix = Matrix::new(WeightType::F32, 32, 32, vec![0; 4096].into()).unwrap();
    let columns = |columns| Elementwise::new(a, Activation::Tanh, output).with_columns(columns);
    let linear = |shape| GatedLinearAttn::new([a, b, c, d], shape, state, output);
    let delta = |rate, key_heads| {
        GatedDeltaNet::new([a, b, c], [rate; 2].into(), [key_heads, 16], state, output)
    };
    let biased = Target::new(matrix.clone(), output).with_bias(Some([0.0; 31].into()));
    let gated = GatedProject::new(a, matrix.clone(), matrix, output);
    let refused: [(Op, &str); 15] = [
        (Project::new(a, [biased]).into(), "a bias of 31 values"),
        (gated.with_activation(Activation::Tanh).into(), "Silu or Gelu, not Tanh"),
        (Normalize::new(a, Norm::new([1.0; 5], 1e-6), output).into(), "does not divide 32"),
        (Normalize::new(a, Norm::new([], 1e-6), output).into(), "over 0 features"),
        (columns(Columns::range(1, 32)).into(), "does not take 32 columns from 32"),
        (columns(Columns::runs(0, 16, usize::MAX)).into(), "does not take"),
        (columns(Columns::range(0, 16).repeated(0)).into(), "does not take"),
        (Convolve::new(a, [0.0; 32].into(), row, output).into(), "not 2 to 8 taps"),
        (Convolve::new(a, [0.0; 96].into(), row, output).into(), "states of 64 values"),
        (linear([1, 32]).into(), "states of 1024 values"),
        (linear([32, 0]).into(), "1 to 512 values, not 0"),
        (linear([usize::MAX, 16]).into(), "must hold states"),
        (delta(0.5, 1).into(), "a rate of 0.5"),
        (delta(-1.0, 0).into(), "cannot share 0 key heads"),
        (Attend::new(Attention::new([a, b, c], state, 1), 1.0, output).into(), "has no pages"),
    ];
    refused.into_iter().for_each(|(op, reason)| assert_refused(program.push(op), reason));
    program.push(linear([2, 16])).unwrap();
    assert_refused(program.push(linear([2, 16])), "another op has the states");
}

#[test]
fn no_state_is_both_read_and_written_and_each_must_exist() {
    let span = |slot, from, to| Span::new(&[0], 0, slot, &[]).with_states(from, to);
    let mut batch = batch_of(span(0, Some(0), 1));
    assert_refused(batch.push(span(1, Some(2), 2)), "state 2 would be both");
    assert_refused(batch.push(span(1, None, 0)), "state 0 would be both");
    assert_refused(batch.push(span(1, Some(1), 2)), "state 1 would be both");
    assert_refused(batch.push(span(1, None, 1)), "state 1 would be written twice");
    batch.push(span(1, Some(0), 2)).unwrap();

    let mut program = Program::new(Limits::new(4, 1));
    let [input, output] = [(); 2].map(|()| program.add_buffer(Rows::Tokens, 1).unwrap());
    let state = program.add_state(1);
    program.push(Convolve::new(input, [1.0; 2].into(), state, output)).unwrap();
    let check = |batch: &Batch, states| {
        batch.check(&program, &(0..1), Capacity::default().with_states(states))
    };
    assert_refused(check(&batch, 2), "state 2 is not among the 2 reserved");
    check(&batch, 3).unwrap();
    batch.push(Span::new(&[0], 0, 2, &[])).unwrap();
    assert_refused(check(&batch, 3), "names no states");
}

#[test]
fn a_window_needs_only_the_pages_that_it_sees_and_a_backend_that_knows_it() {
    let mut program = Program::new(Limits::new(4, 1));
    let operands = [(); 3].map(|()| program.add_buffer(Rows::Tokens, 32).unwrap());
    let output = program.add_buffer(Rows::Tokens, 32).unwrap();
    let layout = CacheLayout::new(CacheType::F16, CacheType::F16, 1, 32).unwrap();
    let [empty, op] = [0, 100].map(|window| {
        Attend::new(
            Attention::new(operands, program.add_window_cache(layout, window), 1),
            1.0,
            output,
        )
    });
    assert_refused(program.push(empty), "a window cannot hold 0");
    program.push(op).unwrap();

    let check = |position, table: &[u32]| {
        let batch = batch_of(Span::new(&[0], position, 0, &[9, 8]).with_window_pages(table));
        batch.check(&program, &(0..1), Capacity::new(0, 1).with_window_pages(2))
    };
    check(227, &[77, 1]).unwrap();
    assert_refused(check(226, &[77, 1]), "page 77 is not among the 2 reserved");
    assert_refused(check(227, &[]), "lacks pages of the Window pool");

    let refusal =
        Error::Unsupported("there is no kernel for attention with a sliding window".into());
    assert_eq!(program.check_features(&program.ops()[0], &[Feature::Bias]), Err(refusal));
    program.check_features(&program.ops()[0], &[Feature::Window]).unwrap();
}

#[test]
fn experts_that_do_not_fit_their_router_or_each_other_are_refused() {
    let matrix = |rows: usize, cols: usize| {
        Matrix::new(WeightType::F32, rows, cols, vec![0; 4 * rows * cols].into()).unwrap()
    };
    let stack = |experts, rows, cols| MatrixStack::new(vec![matrix(rows, cols); experts]).unwrap();
    let push = |used, stacks| {
        let mut program = Program::new(Limits::new(4, 1));
        let stream = program.add_buffer(Rows::Tokens, 8).unwrap();
        let mixture = Mixture::new(Router::new(matrix(3, 8), used), stacks);
        program.push(Experts::new(stream, Norm::new([1.0f32; 8], 1e-5), mixture))
    };
    let [up, down] = [stack(3, 4, 8), stack(3, 8, 4)];
    push(3, [up.clone(), up.clone(), down.clone()]).unwrap();
    for (used, stacks, cause) in [
        (0, [&up, &up, &down], "uses 1 to 3 experts, not 0"),
        (4, [&up, &up, &down], "uses 1 to 3 experts, not 4"),
        (2, [&up, &stack(2, 4, 8), &down], "the router has 3 experts, but a stack 2"),
        (2, [&up, &stack(3, 5, 8), &down], "up matrix must be 4 x 8, not 5 x 8"),
        (2, [&up, &up, &up], "down matrix must be 8 x 4, not 4 x 8"),
    ] {
        assert_refused(push(used, stacks.map(Clone::clone)), cause);
    }
}
