//! Cooperative matrices: which adapters have usable ones, and what kernels on them start with.

use kvern_ops::Result;
use wgpu::Features;

use crate::gpu::Gpu;
use crate::shader::{Shader, wgsl};
use crate::traits::is_like_apple;

/// The workgroup memory of Apple's GPUs.
const APPLE_WORKGROUP_BYTES: u32 = 32 << 10;

/// The cooperative matrices that an adapter lists, and that our tiles have room for.
pub(crate) struct Offer {
    side: u32,
    /// The widths that its subgroups may have.
    widths: [u32; 2],
    /// How many lanes may share a row of a fragment.
    most_lanes: u32,
    most_threads: u32,
    workgroup_bytes: u32,
}

impl Offer {
    pub fn of(adapter: &wgpu::Adapter) -> Option<Self> {
        let needed = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16;
        let mut limits = adapter.limits();
        if is_like_apple() {
            let bytes = &mut limits.max_compute_workgroup_storage_size;
            *bytes = APPLE_WORKGROUP_BYTES.min(*bytes);
        }
        let shapes = adapter.cooperative_matrix_properties();
        Self::choose(&adapter.get_info(), &limits, &shapes)
            .filter(|_| adapter.features().contains(needed))
    }

    fn choose(
        info: &wgpu::AdapterInfo,
        limits: &wgpu::Limits,
        shapes: &[wgpu::CooperativeMatrixProperties],
    ) -> Option<Self> {
        use wgpu::CooperativeScalarType::{F16, F32};
        // wgpu lists them for AMD's and Intel's GPUs in Macs too, and Apple does not.
        if info.backend == wgpu::Backend::Metal && !info.name.starts_with("Apple") {
            return None;
        }
        let workgroup_bytes = limits.max_compute_workgroup_storage_size;
        let is_usable = |&(side, bytes): &(u32, u32)| {
            let is_offered = shapes.iter().any(|shape| {
                [shape.m_size, shape.n_size, shape.k_size] == [side; 3]
                    && (shape.ab_type, shape.cr_type) == (F16, F32)
            });
            is_offered && bytes <= workgroup_bytes
        };
        Fragments::SIDES.into_iter().find(is_usable).map(|(side, _)| Self {
            side,
            widths: [info.subgroup_min_size, info.subgroup_max_size],
            // lavapipe offers its matrices at every width, and crashes unless a lane has one row.
            most_lanes: if info.name.starts_with("llvmpipe") { 1 } else { 8 },
            most_threads: limits.max_compute_invocations_per_workgroup,
            workgroup_bytes,
        })
    }

    /// Where the driver may choose among widths, as Apple's, AMD's and Intel's may, this runs a
    /// kernel to see which it takes. wgpu has no way to ask for one.
    pub fn fragments(&self, gpu: &Gpu) -> Result<Option<Fragments>> {
        let [narrowest, widest] = self.widths;
        if narrowest == widest {
            return Ok(self.at_width(widest));
        }
        let Some(guess) = self.at_width(32.clamp(narrowest, widest)) else { return Ok(None) };
        let shader =
            guess.shader(Shader::new(), Fragments::SUBGROUPS).file(wgsl!("subgroup_width"));
        let kernel = gpu.kernel("subgroup width", &shader)?;
        let report = gpu.allocate("a report", 4 * u64::from(4 + self.side * self.side))?;
        gpu.attempt("finding its subgroups' width", || {
            let buffers = kernel.bind(gpu, "subgroup width", [&report]);
            let mut encoder = gpu.device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            kernel.dispatch(&mut pass, &buffers, &[], [1; 3]);
            drop(pass);
            gpu.queue.submit([encoder.finish()]);
            Ok(())
        })?;
        let mut width = [0; 4];
        gpu.download(&[(&report, 0..4)], &gpu.allocate_readback(4)?, &mut width)?;
        match f32::from_le_bytes(width) as u32 {
            0 => Err(gpu.interruption()),
            width => Ok(self.at_width(width)),
        }
    }

    fn at_width(&self, width: u32) -> Option<Fragments> {
        let fits = (self.side..=self.most_lanes * self.side).contains(&width)
            && Fragments::SUBGROUPS as u32 * width <= self.most_threads;
        fits.then_some(Fragments {
            side: self.side as usize,
            subgroup_size: width as usize,
            workgroup_bytes: self.workgroup_bytes as usize,
        })
    }
}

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
    const SIDES: [(u32, u32); 2] = [(16, 46 << 10), (8, 22 << 10)];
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

#[cfg(test)]
mod tests {
    use wgpu::CooperativeScalarType::{F16, F32};
    use wgpu::{AdapterInfo, Backend, CooperativeMatrixProperties, DeviceType, Limits};

    use super::Offer;

    /// Whether an adapter's matrices of one side are used, if its subgroups have this width.
    fn is_used(backend: Backend, name: &str, width: u32, side: u32, kib: u32) -> bool {
        let mut info = AdapterInfo::new(DeviceType::IntegratedGpu, backend);
        info.name = name.to_owned();
        let limits = Limits {
            max_compute_workgroup_storage_size: kib << 10,
            max_compute_invocations_per_workgroup: 1024,
            ..Limits::default()
        };
        let shape = CooperativeMatrixProperties {
            m_size: side,
            n_size: side,
            k_size: side,
            ab_type: F16,
            cr_type: F32,
            saturating_accumulation: false,
        };
        Offer::choose(&info, &limits, &[shape]).and_then(|offer| offer.at_width(width)).is_some()
    }

    #[test]
    fn matrices_are_used_where_the_width_suits_them_and_the_tiles_fit() {
        assert!(is_used(Backend::Metal, "Apple M2", 32, 8, 32));
        assert!(!is_used(Backend::Metal, "AMD Radeon Pro 5500M", 32, 8, 64));
        assert!(is_used(Backend::Vulkan, "NVIDIA H100", 32, 16, 48));
        assert!(!is_used(Backend::Vulkan, "NVIDIA H100", 32, 16, 32));
        assert!(is_used(Backend::Vulkan, "AMD Radeon 780M", 64, 16, 64));
        assert!(!is_used(Backend::Vulkan, "Intel Arc", 8, 16, 64));
        assert!(!is_used(Backend::Vulkan, "llvmpipe", 16, 8, 32));
    }
}
