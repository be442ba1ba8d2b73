//! What can be checked of the kernels without a device.

use std::collections::HashSet;

use kvern_formats::{
    CacheLayout, CacheType, Matrix, Norm, PAGE_TOKENS, Rope, RopePairing, WeightType,
};
use kvern_ops::{
    Append, Attend, Attention, Embed, Error, GatedProject, Limits, Op, Program, Project, Result,
    Rows,
};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::Plan;
use crate::gpu::{Fragments, Traits};
use crate::weights::{self, Part};

const PORTABLE: Traits =
    Traits { binding_bytes: 128 << 20, wide_threads: 512, fragments: None, is_software: false };

/// Checks that each of a plan's kernels is valid, has all its buffers, fits in this much workgroup
/// memory, and translates to Metal's language.
fn check_kernels(plan: &Plan, workgroup_bytes: u32) {
    let mut seen = HashSet::new();
    for dispatch in plan.dispatches.iter().filter(|dispatch| seen.insert(&dispatch.shader)) {
        let ((source, slots), label) = (dispatch.shader.expand(true), &dispatch.label);
        slots.iter().for_each(|slot| _ = dispatch.binding(&slot.name));
        let module = naga::front::wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{label}: {}", error.emit_to_string(&source)));
        let info = Validator::new(ValidationFlags::all(), Capabilities::all())
            .validate(&module)
            .unwrap_or_else(|error| panic!("{label}: {}", error.emit_to_string(&source)));

        let shared = module.global_variables.iter().filter(|(handle, variable)| {
            variable.space == naga::AddressSpace::WorkGroup
                && !info.get_entry_point(0)[*handle].is_empty()
        });
        let bytes: u32 =
            shared.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx())).sum();
        assert!(bytes <= workgroup_bytes, "{label} takes {bytes} bytes of workgroup memory");

        let options = naga::back::msl::Options { lang_version: (2, 4), ..Default::default() };
        let (metal, translation) =
            naga::back::msl::write_string(&module, &info, &options, &Default::default())
                .unwrap_or_else(|error| panic!("{label}: {error}"));
        assert!(
            translation.entry_point_names[0].is_ok(),
            "{label}: {:?}",
            translation.entry_point_names
        );
        assert!(metal.contains("kernel void"), "{label} gave no kernel");
    }
    assert!(!seen.is_empty());
}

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
        let targets = vec![(weights.clone(), output)];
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

fn cache_program(layouts: impl Iterator<Item = ([CacheType; 2], usize)>) -> Result<Program> {
    let mut program = Program::new(Limits::new(PAGE_TOKENS, 1));
    for ([key, value], head_size) in layouts {
        let cache = program.add_cache(CacheLayout::new(key, value, 3, head_size)?);
        let mut buffer = |heads: usize| program.add_buffer(Rows::Tokens, heads * head_size);
        let attention = Attention::new([buffer(6)?, buffer(3)?, buffer(3)?], cache, 6);
        let output = buffer(6)?;
        let rope = Rope::new(RopePairing::Halves, vec![1.0; head_size / 2]);
        program.push(Append::new(attention.clone(), rope))?;
        program.push(Attend::new(attention, 1.0, output))?;
    }
    Ok(program)
}

#[test]
fn weight_kernels_translate_to_metal() -> Result<()> {
    let program = weight_program()?;
    for is_aligned in [true, false] {
        let plan = Plan::new(&program, program.ops(), PORTABLE, &mut |matrix| {
            let parts = weights::parts(matrix, PORTABLE)?.into_iter();
            Ok(parts.map(|part| Part { is_aligned, ..part }).collect())
        })?;
        check_kernels(&plan, 32 << 10);
    }
    Ok(())
}

#[test]
fn cooperative_kernels_translate_to_metal() -> Result<()> {
    // Metal's matrices are 8 x 8.
    let traits = Traits { fragments: Some(Fragments { side: 8, subgroup_size: 32 }), ..PORTABLE };
    let program = weight_program()?;
    let mut plan = Plan::without_weights(&program, program.ops(), traits)?;
    plan.dispatches.retain(|dispatch| !dispatch.label.starts_with("matvec"));
    check_kernels(&plan, 32 << 10);
    Ok(())
}

#[test]
fn cache_kernels_translate_to_metal() -> Result<()> {
    // Each type on each side, against itself and another family, up to the widest window.
    let types = CacheType::ALL;
    let layouts = types
        .iter()
        .enumerate()
        .flat_map(|(index, &ty)| [([ty, ty], 510), ([ty, types[(index + 5) % types.len()]], 128)]);
    let program = cache_program(layouts)?;
    check_kernels(&Plan::without_weights(&program, program.ops(), PORTABLE)?, 32 << 10);
    Ok(())
}

#[test]
fn conversion_kernels_translate_to_metal() -> Result<()> {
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
