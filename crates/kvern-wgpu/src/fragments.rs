//! Cooperative matrices, and what kernels on them start with.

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
    /// The most in a workgroup.
    pub const SUBGROUPS: usize = 8;
    /// Each side, best first, with the workgroup memory that the matmuls need for it.
    pub const SIDES: [(u32, u32); 2] = [(16, 46 << 10), (8, 22 << 10)];
    /// The values after each line of f16 in workgroup memory, so that lines fall on different banks.
    pub const PADDING: usize = 8;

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
