//! What can be checked of the kernels without a device.

mod submissions;
mod translation;

use kvern_formats::{
    Activation, CacheLayout, CacheType, Gating, Matrix, MatrixStack, Mixture, Norm, PAGE_TOKENS,
    Rope, RopePairing, Router, RoutingRule, SharedExpert, WeightType,
};
use kvern_ops::{
    Append, Attend, Attention, Convolve, Elementwise, Embed, Error, Experts, GatedDeltaNet,
    GatedLinearAttn, GatedProject, Indexer, Limits, Normalize, Op, Program, Project, Result, Rows,
    StreamAction, Streams, Target,
};

use self::translation::check_kernels;
use super::Plan;
use crate::fragments::Fragments;
use crate::traits::Traits;
use crate::weights;

const PORTABLE: Traits = Traits { wide_threads: 1024, has_f16: true, ..Traits::LEAST };

const APPLE: Fragments = Fragments { side: 8, subgroup_size: 32, workgroup_bytes: 32 << 10 };
const NVIDIA: Fragments = Fragments { side: 16, subgroup_size: 32, workgroup_bytes: 48 << 10 };
const AMD: Fragments = Fragments { side: 16, subgroup_size: 64, workgroup_bytes: 64 << 10 };

fn matrix(ty: WeightType, rows: usize) -> Result<Matrix> {
    Ok(Matrix::new(ty, rows, 256, vec![0; rows * ty.row_bytes(256).unwrap()].into())?)
}

fn weight_program() -> Result<Program> {
    let mut program = Program::new(Limits::new(64, 1));
    let mut buffer = || program.add_buffer(Rows::Tokens, 256);
    let [input, output, second, third] = [buffer()?, buffer()?, buffer()?, buffer()?];
    let norm = Some(Norm::new(vec![1.0; 256], 1e-5));
    for &ty in WeightType::ALL {
        let weights = matrix(ty, 256)?;
        program.push(Embed::new(weights.clone(), output))?;
        let targets = [Target::new(weights.clone(), output).with_bias(Some(vec![1.0; 256].into()))];
        program.push(Project::new(input, targets).accumulating())?;
        let (gate, up) = (weights.clone(), weights);
        program.push(GatedProject::new(input, gate, up, output).with_norm(norm.clone()))?;
    }
    let types = [(WeightType::Q4K, output), (WeightType::Q8_0, second), (WeightType::Q6K, third)];
    let targets = types.into_iter().map(|(ty, output)| Ok((matrix(ty, 256)?, output)));
    let targets = targets.collect::<Result<Vec<_>>>()?;
    program.push(Project::new(input, targets).with_norm(norm))?;
    let selected = program.add_buffer(Rows::Outputs, 256)?;
    program.push(Op::SelectRows { input, output: selected })?;
    Ok(program)
}

/// Mixtures of 8 experts with every option, in types that differ in how they are read.
fn experts_program() -> Result<Program> {
    use WeightType::{BF16, F32, Iq1M, Iq2S, Iq3S, Mxfp4, Nvfp4, Q4K, Q6K, Q8_0};
    let mut program = Program::new(Limits::new(64, 1));
    let stream = program.add_buffer(Rows::Tokens, 256)?;
    let sigmoid = RoutingRule::Sigmoid { choice_bias: Some(vec![0.0; 8].into()), scale: 2.5 };
    for (router_type, types, shared_types, rule, gating) in [
        (F32, [Q4K, Q4K, Q6K], None, RoutingRule::Softmax, Gating::Silu),
        (Q8_0, [Iq2S, Iq3S, Iq3S], Some([Iq1M, BF16, F32]), sigmoid, Gating::Gelu),
        (
            F32,
            [Mxfp4, Nvfp4, BF16],
            Some([Q8_0; 3]),
            RoutingRule::Softmax,
            Gating::Clamped { limit: 7.0 },
        ),
    ] {
        let [gate, up, down] = types.map(|ty| -> Result<_> {
            let stack = MatrixStack::new(vec![matrix(ty, 256)?; 8])?;
            Ok(stack.with_bias(vec![0.0; 8 * 256].into())?)
        });
        let mut router = Router::new(matrix(router_type, 8)?, 2);
        router.bias = Some(vec![0.0; 8].into());
        router.rule = rule;
        let mut mixture = Mixture::new(router, [gate?, up?, down?]);
        mixture.gating = gating;
        if let Some(types) = shared_types {
            let [gate, up, down] = types.map(|ty| matrix(ty, 256));
            let shared = mixture.shared.insert(SharedExpert::new([gate?, up?, down?]));
            shared.router = Some(matrix(F32, 1)?);
        }
        program.push(Experts::new(stream, Norm::new(vec![1.0; 256], 1e-5), mixture))?;
    }
    Ok(program)
}

fn cache_program(layouts: impl Iterator<Item = ([CacheType; 2], usize)>) -> Result<Program> {
    let mut program = Program::new(Limits::new(PAGE_TOKENS, 1));
    for ([key, value], head_size) in layouts {
        let cache = program.add_cache(CacheLayout::new(key, value, 3, head_size)?);
        let mut buffer = |heads: usize| program.add_buffer(Rows::Tokens, heads * head_size);
        let attention = Attention::new([buffer(6)?, buffer(3)?, buffer(3)?], cache, 6);
        let output = buffer(6)?;
        let rope = Rope::new(RopePairing::Halves, vec![1.0; head_size / 2]);
        let norms = [(); 2].map(|()| Norm::new(vec![1.0; head_size], 1e-6));
        program.push(Append::new(attention.clone(), rope).with_head_norms(norms))?;
        let learned = (head_size == 128).then(|| vec![0.0; 6].into());
        let lists = program.add_buffer(Rows::Tokens, 512)?;
        let attend = Attend::new(attention, 1.0, output).with_learned_logits(learned);
        program.push(attend.with_blocks(Some(lists)))?;
    }
    Ok(program)
}

#[test]
fn weight_kernels_translate() -> Result<()> {
    let programs = [weight_program()?, experts_program()?];
    for program in &programs {
        check_kernels(&Plan::without_weights(program, program.ops(), PORTABLE)?, 32 << 10);
        let traits = PORTABLE.like_apple();
        let plan = Plan::new(program, program.ops(), traits, &mut |stack| {
            let parts = weights::parts(stack, traits)?.into_iter();
            parts.map(|part| part.as_in_file(stack, 0, part.starts.clone())).collect()
        })?;
        check_kernels(&plan, 32 << 10);
    }
    Ok(())
}

#[test]
fn cooperative_kernels_fit_and_translate() -> Result<()> {
    use CacheType::{F16, Kv3, Kv4, Q4_0, Q8_0, Tbq3K};
    let layouts =
        [([Kv4; 2], 128), ([Kv3, Q8_0], 64), ([F16; 2], 256), ([Q4_0, Kv4], 80), ([Tbq3K; 2], 128)];
    let mut programs = vec![weight_program()?, experts_program()?];
    for layout in layouts.into_iter().chain([([Kv4; 2], 256)]) {
        programs.push(cache_program([layout].into_iter())?);
    }
    for (fragments, program) in
        [APPLE, NVIDIA, AMD].into_iter().flat_map(|f| programs.iter().map(move |p| (f, p)))
    {
        let traits = Traits { fragments: Some(fragments), ..PORTABLE };
        let mut plan = Plan::without_weights(program, program.ops(), traits)?;
        plan.dispatches.retain(|dispatch| dispatch.label.starts_with("cooperative"));
        check_kernels(&plan, fragments.workgroup_bytes as u32);
    }
    Ok(())
}

#[test]
fn row_and_recurrent_kernels_translate() -> Result<()> {
    let mut program = Program::new(Limits::new(8, 1));
    let mut buffer = |width| program.add_buffer(Rows::Tokens, width);
    let (inputs, output) = ([buffer(256)?, buffer(256)?, buffer(256)?, buffer(256)?], buffer(256)?);
    let (packed, gates) = (buffer(512)?, [buffer(2)?, buffer(2)?]);
    let [input, factor, addend, _] = inputs;
    for &activation in Activation::ALL {
        let op = Elementwise::new(input, activation, output);
        program.push(op.with_factor(factor).with_addend(addend))?;
    }
    program.push(Normalize::new(input, Norm::new(vec![1.0; 64], 1e-6), output).accumulating())?;
    program.push(Project::new(output, [(matrix(WeightType::Q8_0, 256)?, input)]))?;
    program.push(kvern_ops::Rotate::new(
        input,
        64,
        Rope::new(RopePairing::Halves, vec![1.0; 8]),
        output,
    ))?;
    let weights = program.add_buffer(Rows::Tokens, 2)?;
    let streams = [packed, program.add_buffer(Rows::Tokens, 512)?, output];
    program.push(Streams::new(StreamAction::Read, streams))?;
    program.push(Streams::new(StreamAction::Spread, streams))?;
    program.push(Streams::new(StreamAction::Add, [packed, weights, output]))?;
    let (index, rope) = (program.add_index(256), Rope::new(RopePairing::Halves, vec![1.0]));
    program.push(Indexer::new([packed, input], &rope, index, output))?;
    let [rows, linear, delta] = [3, 128, 128].map(|rows| program.add_state(rows * 256));
    program.push(Convolve::new(input, vec![1.0; 4 * 256].into(), rows, output))?;
    program.push(GatedLinearAttn::new(inputs, [2, 128], linear, output))?;
    let (inputs, rates) = ([packed, gates[0], gates[1]], vec![-1.0; 2].into());
    program.push(GatedDeltaNet::new(inputs, rates, [1, 128], delta, output))?;
    check_kernels(&Plan::without_weights(&program, program.ops(), PORTABLE)?, 32 << 10);
    Ok(())
}

#[test]
fn cache_kernels_translate() -> Result<()> {
    // Each type on each side, against itself and another family, up to the widest window.
    let types = CacheType::ALL;
    let layouts = types
        .iter()
        .enumerate()
        .flat_map(|(index, &ty)| [([ty, ty], 510), ([ty, types[(index + 5) % types.len()]], 128)]);
    // These take the most workgroup memory.
    use CacheType::{Kv4, Kv6, Q4_0, Tbq4K};
    let widest = [[Kv6, Q4_0], [Q4_0, Kv6], [Kv6, Tbq4K], [Tbq4K, Q4_0]].map(|types| (types, 510));
    let program = cache_program(layouts.chain(widest).chain([([Kv4; 2], 256)]))?;
    check_kernels(&Plan::without_weights(&program, program.ops(), PORTABLE)?, 32 << 10);
    Ok(())
}

#[test]
fn conversion_kernels_translate() -> Result<()> {
    let mut program = Program::new(Limits::new(1, 1));
    for &ty in CacheType::ALL {
        for float in [CacheType::F32, CacheType::F16] {
            let mut buffer = |ty| program.add_typed_buffer(Rows::Fixed(PAGE_TOKENS), 512, ty);
            let (source, target) = (buffer(float)?, buffer(ty)?);
            program.push(Op::Cpy { source, target, qjl: false })?;
            program.push(Op::Cpy { source: target, target: source, qjl: true })?;
        }
    }
    check_kernels(&Plan::without_weights(&program, program.ops(), PORTABLE)?, 32 << 10);
    Ok(())
}

#[test]
fn a_buffer_beyond_the_binding_limit_is_refused_with_its_size() -> Result<()> {
    let mut program = Program::new(Limits::new(1024, 1024));
    let input = program.add_buffer(Rows::Tokens, 65536)?;
    let output = program.add_buffer(Rows::Outputs, 65536)?;
    program.push(Op::SelectRows { input, output })?;
    let Err(Error::OutOfMemory(message)) = Plan::without_weights(&program, program.ops(), PORTABLE)
    else {
        panic!("the plan was not refused");
    };
    assert!(message.contains("256.0 MiB") && message.contains("128.0 MiB"), "{message}");
    Ok(())
}
