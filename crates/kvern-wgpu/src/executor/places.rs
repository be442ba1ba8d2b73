//! Where ranges of a program's caches lie.

use std::ops::Range;

use kvern_ops::{CacheRange, HostCache, Result};

use super::GpuExecutor;

pub(super) enum Place<'a> {
    Host(&'a HostCache, &'a CacheRange),
    /// Neighbouring ranges, which one transfer can take.
    Device(Vec<(&'a wgpu::Buffer, Range<usize>)>),
}

impl GpuExecutor {
    /// Checks some ranges, and gives their places in order, each with its bytes.
    pub(super) fn places<'a>(
        &'a self,
        ranges: &'a [CacheRange],
    ) -> Result<Vec<(Place<'a>, usize)>> {
        let mut places = Vec::new();
        for range in ranges {
            let (cache, len) = (self.cache(range.cache)?, range.bytes.len());
            range.region.check(&cache.spec.shape, self.capacity, range.bytes.start, len)?;
            let piece = cache.buffer(range.region).map(|buffer| (buffer, range.bytes.clone()));
            match (&cache.spec.host, places.last_mut()) {
                (Some(host), _) => places.push((Place::Host(host, range), len)),
                (None, Some((Place::Device(pieces), total))) => {
                    pieces.extend(piece);
                    *total += len;
                }
                (None, _) => places.push((Place::Device(Vec::from_iter(piece)), len)),
            }
        }
        Ok(places)
    }
}
