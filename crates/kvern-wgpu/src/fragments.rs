//! Cooperative matrices: which adapters have usable ones, and what kernels on them start with.

use wgpu::Features;

use crate::shader::{Shader, wgsl};

/// Square cooperative matrices with f16 factors and f32 sums, on subgroups of one known size.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Fragments {
    pub side: usize,
    pub subgroup_size: usize,
    /// The most workgroup memory that a kernel may have.
    pub workgroup_bytes: usize,
}

impl Fragments {
    pub const FEATURES: Features =
        Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16);
    /// The most in a workgroup.
    pub const SUBGROUPS: usize = 8;
    /// Each side, best first, with the workgroup memory that the matmuls need for it.
    const SIDES: [(u32, u32); 2] = [(16, 46 << 10), (8, 22 << 10)];
    /// The values after each line of f16 in workgroup memory, so that lines fall on different banks.
    pub const PADDING: usize = 8;

    pub fn of(adapter: &wgpu::Adapter) -> Option<Self> {
        if !adapter.features().contains(Self::FEATURES) {
            return None;
        }
        Self::choose(
            &adapter.get_info(),
            &adapter.limits(),
            &adapter.cooperative_matrix_properties(),
        )
    }

    fn choose(
        info: &wgpu::AdapterInfo,
        limits: &wgpu::Limits,
        shapes: &[wgpu::CooperativeMatrixProperties],
    ) -> Option<Self> {
        use wgpu::CooperativeScalarType::{F16, F32};
        // wgpu gives Metal's whole range of widths, but Apple's own GPUs have only one.
        let is_apple = info.backend == wgpu::Backend::Metal && info.name.starts_with("Apple");
        let is_fixed = info.subgroup_min_size == info.subgroup_max_size;
        let width = if is_apple { 32 } else { is_fixed.then_some(info.subgroup_max_size)? };
        let workgroup_bytes = limits.max_compute_workgroup_storage_size;
        // lavapipe offers its matrices at every width, and crashes unless a lane has one row.
        let widest = if info.device_type == wgpu::DeviceType::Cpu { 1 } else { 8 };
        let is_usable = |&(side, bytes): &(u32, u32)| {
            let is_offered = shapes.iter().any(|shape| {
                [shape.m_size, shape.n_size, shape.k_size] == [side; 3]
                    && (shape.ab_type, shape.cr_type) == (F16, F32)
            });
            is_offered
                && bytes <= workgroup_bytes
                && (side..=widest * side).contains(&width)
                && Self::SUBGROUPS as u32 * width <= limits.max_compute_invocations_per_workgroup
        };
        Self::SIDES.into_iter().find(is_usable).map(|(side, _)| Self {
            side: side as usize,
            subgroup_size: width as usize,
            workgroup_bytes: workgroup_bytes as usize,
        })
    }

    /// Metal's matrices are the 8 x 8 ones, and it loads them only from arrays of scalars.
    fn has_scalar_cells(self) -> bool {
        self.side == 8
    }

    /// Gives a shader this many subgroups, and the fragments' types.
    pub fn shader(self, shader: Shader, subgroups: usize) -> Shader {
        let fragment = |ty: &str| format!("coop_mat{0}x{0}<{ty}>", self.side);
        // naga cannot see that a branch is uniform when its condition came from memory.
        let directives = "enable f16;\nenable wgpu_cooperative_matrix;\n\
                          diagnostic(off, derivative_uniformity);\n";
        shader
            .with_directives(directives)
            .with_threads(subgroups * self.subgroup_size)
            .alias("LeftFragment", fragment("f16, A"))
            .alias("RightFragment", fragment("f16, B"))
            .alias("SumFragment", fragment("f32, C"))
            .count("FRAGMENT", self.side)
            .count("SUBGROUPS", subgroups)
            .count("SUBGROUP_SIZE", self.subgroup_size)
            .count("PADDING", Self::PADDING)
            .count("CELL", if self.has_scalar_cells() { 1 } else { 4 })
    }

    /// Adds workgroup memory for `values` of a scalar type, as `shaders/cells` describes.
    pub fn cells(self, shader: Shader, name: &'static str, ty: &str, values: usize) -> Shader {
        let file =
            if self.has_scalar_cells() { wgsl!("cells/scalars") } else { wgsl!("cells/vectors") };
        shader
            .alias(&format!("{name}_Value"), ty)
            .count(format_args!("{name}_VALUES"), values)
            .file_as(name, file)
    }
}

#[cfg(test)]
mod tests {
    use wgpu::CooperativeScalarType::{F16, F32};
    use wgpu::{AdapterInfo, Backend, CooperativeMatrixProperties, DeviceType, Limits};

    use super::Fragments;

    /// The side and the subgroups' width for an adapter that offers matrices of one side.
    fn chosen(
        backend: Backend,
        name: &str,
        widths: [u32; 2],
        side: u32,
        kib: u32,
    ) -> Option<[usize; 2]> {
        let mut info = AdapterInfo::new(DeviceType::IntegratedGpu, backend);
        (info.name, [info.subgroup_min_size, info.subgroup_max_size]) = (name.to_owned(), widths);
        let limits = Limits { max_compute_workgroup_storage_size: kib << 10, ..Limits::default() };
        let shape = CooperativeMatrixProperties {
            m_size: side,
            n_size: side,
            k_size: side,
            ab_type: F16,
            cr_type: F32,
            saturating_accumulation: false,
        };
        Fragments::choose(&info, &limits, &[shape]).map(|found| [found.side, found.subgroup_size])
    }

    #[test]
    fn matrices_are_used_where_the_width_is_known_and_the_tiles_fit() {
        assert_eq!(chosen(Backend::Metal, "Apple M2", [4, 64], 8, 32), Some([8, 32]));
        assert_eq!(chosen(Backend::Metal, "AMD Radeon Pro 5500M", [4, 64], 8, 64), None);
        assert_eq!(chosen(Backend::Vulkan, "NVIDIA H100", [32, 32], 16, 48), Some([16, 32]));
        assert_eq!(chosen(Backend::Vulkan, "NVIDIA H100", [32, 32], 16, 32), None);
    }
}
