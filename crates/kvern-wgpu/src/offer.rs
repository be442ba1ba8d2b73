//! Which adapters have cooperative matrices that the kernels can use.

use kvern_ops::Result;
use wgpu::Features;

use crate::fragments::Fragments;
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

    /// Where the driver may choose among widths, as Apple's, AMD's and Intel's may, `measure` says
    /// which it takes for a kernel on some fragments. wgpu has no way to ask for one.
    pub fn fragments(
        &self,
        measure: impl FnOnce(Fragments) -> Result<u32>,
    ) -> Result<Option<Fragments>> {
        let [narrowest, widest] = self.widths;
        if narrowest == widest {
            return Ok(self.at_width(widest));
        }
        let Some(guess) = self.at_width(32.clamp(narrowest, widest)) else { return Ok(None) };
        Ok(self.at_width(measure(guess)?))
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
