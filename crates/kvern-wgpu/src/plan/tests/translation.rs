//! Translating kernels for Metal and DX12.
//!
//! With `KVERN_MSL_DIR` or `KVERN_HLSL_DIR` set, each is also written to that folder, for the
//! platform's own compiler.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;

use naga::back::hlsl;
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use crate::plan::Plan;

/// Checks that each of a plan's kernels is valid, has all its buffers, fits in this much workgroup
/// memory, and translates for the APIs that could be given it.
pub fn check_kernels(plan: &Plan, workgroup_bytes: u32) {
    let mut seen = HashSet::new();
    for dispatch in plan.dispatches.iter().filter(|dispatch| seen.insert(&dispatch.shader)) {
        let ((source, slots), label) = (dispatch.shader.expand(true), &dispatch.label);
        assert!(slots.len() <= 12, "{label} binds {} buffers", slots.len());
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
        let sizes =
            shared.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx()));
        let sizes: Vec<u32> = sizes.collect();
        let bytes: u32 = sizes.iter().sum();
        assert!(bytes <= workgroup_bytes, "{label} takes {bytes} bytes of workgroup memory");
        if label.starts_with("cooperative") {
            // Drivers pack the variables, and fragments load rightly only from multiples of 16.
            assert!(sizes.iter().all(|size| size.is_multiple_of(16)), "{label} is misaligned");
        } else {
            keep("KVERN_HLSL_DIR", label, "hlsl", &to_hlsl(label, &module, &info));
        }
        if !source.contains("coop_mat16x16") {
            keep("KVERN_MSL_DIR", label, "metal", &to_metal(label, &source));
        }
    }
    assert!(!seen.is_empty());
}

fn to_metal(label: &str, source: &str) -> String {
    let metal = crate::msl::translate(source).unwrap_or_else(|error| panic!("{label}: {error}"));
    let (_, kernel) = metal.split_once("kernel void").expect("there is a kernel");
    let (parameters, _) = kernel.split_once(") {").expect("it has a body");
    assert!(parameters.lines().skip(1).all(|line| line.contains("[[")), "{label}: {parameters}");
    assert!(!metal.contains("_buffer_sizes."), "{label} asks for a buffer's length");
    if metal.contains("simdgroup_half8x8") {
        assert!(!source.contains("_cells: array<vec4"), "Metal could not load {label}'s cells");
    }
    metal
}

fn to_hlsl(label: &str, module: &naga::Module, info: &ModuleInfo) -> String {
    let constants = |register| Some(hlsl::BindTarget { space: 1, register, ..Default::default() });
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_6,
        immediates_target: constants(0),
        special_constants_binding: constants(1),
        zero_initialize_workgroup_memory: false,
        restrict_indexing: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let mut hlsl = String::new();
    let written =
        hlsl::Writer::new(&mut hlsl, &options, &Default::default()).write(module, info, None);
    let names = written.unwrap_or_else(|error| panic!("{label}: {error}")).entry_point_names;
    assert!(names[0].is_ok(), "{label}: {names:?}");
    // naga leaves the members of such a struct without semantics, and DXC refuses that.
    let arguments = &module.entry_points[0].function.arguments;
    assert!(arguments.iter().all(|it| it.binding.is_some()), "{label} takes a struct");
    hlsl
}

/// Variants share a label, so a hash tells them apart.
fn keep(variable: &str, label: &str, extension: &str, source: &str) {
    let Some(folder) = std::env::var_os(variable) else { return };
    let name = label.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(source);
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(Path::new(&folder).join(format!("{name}-{hash:016x}.{extension}")), source)
        .unwrap();
}
