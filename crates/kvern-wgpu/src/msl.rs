//! From WGSL to the source that Metal compiles.
//!
//! wgpu could do this itself. But naga passes workgroup variables to a kernel as references, and
//! Apple's compiler then moves loads from them across barriers. So we translate, declare those
//! variables inside the kernel, and have wgpu pass the source through.

use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};

/// naga's name for `main`.
pub(crate) const ENTRY_POINT: &str = "main_";

/// naga gives each kernel the lengths of its buffers. wgpu binds none for a source that it passes
/// through, and our kernels ask for none.
const LENGTHS: &str = "constant _mslBufferSizes& _buffer_sizes";
const NO_LENGTHS: &str = "constant _mslBufferSizes _buffer_sizes = {};";

pub(crate) fn translate(wgsl: &str) -> Result<String, String> {
    let module = naga::front::wgsl::parse_str(wgsl).map_err(|error| error.emit_to_string(wgsl))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all())
        .validate(&module)
        .map_err(|error| error.emit_to_string(wgsl))?;
    let (source, _) = msl::write_string(&module, &info, &options(&module), &Default::default())
        .map_err(|error| error.to_string())?;
    declare_inside(&source).ok_or_else(|| "naga wrote no kernel that we can read".to_owned())
}

/// No checks, and the slots that wgpu binds: the immediates, and then the buffers in order.
fn options(module: &naga::Module) -> msl::Options {
    let variables = module.global_variables.iter().map(|(_, variable)| variable);
    let resources = variables.filter_map(|variable| {
        let binding = variable.binding?;
        let mutable = variable.space.access().contains(naga::StorageAccess::STORE);
        let buffer = Some(1 + binding.binding as msl::Slot);
        Some((binding, msl::BindTarget { buffer, mutable, ..Default::default() }))
    });
    let resources: msl::BindingMap = resources.collect();
    let sizes_buffer = Some(1 + resources.len() as msl::Slot);
    let slots = msl::EntryPointResources { resources, immediates_buffer: Some(0), sizes_buffer };
    msl::Options {
        lang_version: (3, 0),
        per_entry_point_map: [("main".to_owned(), slots)].into(),
        fake_missing_bindings: false,
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..Default::default()
    }
}

/// Moves the kernel's `threadgroup` parameters into its body, and drops the one for lengths. naga
/// writes each parameter on a line, after a comma.
fn declare_inside(source: &str) -> Option<String> {
    let (before, rest) = source.split_once(&format!("kernel void {ENTRY_POINT}(\n"))?;
    let (helpers, attribute) = before.rsplit_once('\n')?;
    let (parameters, body) = rest.split_once(") {\n")?;
    let (mut kept, mut variables, mut lengths) = (Vec::new(), String::new(), "");
    for parameter in parameters.lines().map(|line| line.trim_start_matches([' ', ','])) {
        if parameter.starts_with("threadgroup ") {
            variables += &format!("    {};\n", parameter.replacen('&', "", 1));
        } else if parameter.starts_with(LENGTHS) {
            lengths = NO_LENGTHS;
        } else {
            kept.push(parameter);
        }
    }
    let parameters = kept.join(",\n    ");
    Some(format!(
        "{helpers}\n{lengths}\n\n\
         {attribute}kernel void {ENTRY_POINT}(\n    {parameters}\n) {{\n{variables}{body}"
    ))
}
