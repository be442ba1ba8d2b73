//! `set_rows` and `cpy`, on buffers in the published layouts.

use kvern_formats::{BlockFormat, DenseType, Encoding, PAGE_TOKENS, Rotation};
use kvern_ops::{BufferId, BufferSpec, Program};

use crate::arena::{Arena, Disjoint, Needs};
use crate::cache::{Sealer, copy_finite};
use crate::isa::{Isa, vectorized};
use crate::rotate::Rotator;
use crate::team::Team;
use crate::vector::{decode_dense, encode_dense, for_dense_type};

/// A page's rows in f16, and their encoder.
type Sealing<'a> = (&'a mut [u8], Sealer<'a>);

/// Rows on their way from one buffer to another, through f32.
pub struct Conversion {
    source: BufferSpec,
    target: BufferSpec,
    /// The rotation of whichever type has one.
    rotator: Rotator,
    /// The width of a row, padded to whole blocks.
    padded: usize,
}

impl Conversion {
    pub fn new(program: &Program, source: BufferId, target: BufferId) -> Self {
        let (source, target) = (program.buffers()[source.0], program.buffers()[target.0]);
        let (rotation, padded) =
            match (source.ty.encoding(), target.ty.encoding(), target.sealed_page()) {
                (Encoding::Blocks(format), ..) | (_, Encoding::Blocks(format), _) => {
                    (format.rotation, source.width.next_multiple_of(format.values))
                }
                (.., Some(page)) => (page.rotation(), page.stride()),
                _ => (Rotation::Identity, source.width),
            };
        Self { source, target, rotator: Rotator::new(rotation), padded }
    }

    pub fn needs(&self) -> Needs {
        Needs { shared: 0, each_thread: Arena::measure(|arena| self.carve(arena)) }
    }

    /// Two rows of f32, and what a sealed target needs.
    fn carve<'a>(&self, arena: &mut Arena<'a>) -> ([&'a mut [f32]; 2], Option<Sealing<'a>>) {
        let sealing = self
            .target
            .sealed_page()
            .map(|page| (arena.take(2 * PAGE_TOKENS * self.padded), Sealer::new(arena, &page)));
        ([arena.take(self.padded), arena.take(self.padded)], sealing)
    }

    /// Encodes source row `i` into target row `indices[i]`.
    pub fn scatter<S: Isa>(
        &self,
        team: &mut Team<'_, S>,
        from: &[u8],
        indices: &[u32],
        to: &mut [u8],
    ) {
        self.convert_rows(team, from, false, to, indices.len(), |row| indices[row] as usize);
    }

    /// Converts all the rows of `from`.
    pub fn copy<S: Isa>(&self, team: &mut Team<'_, S>, from: &[u8], qjl: bool, to: &mut [u8]) {
        let Some(page) = self.target.sealed_page() else {
            let rows = to.len() / self.target.bytes_of(1);
            return self.convert_rows(team, from, qjl, to, rows, |row| row);
        };
        let (simd, pages, to) = (team.simd, to.len() / page.page_bytes(), Disjoint::new(to));
        team.for_each(pages, |worker, index| {
            let ([values, _], Some((halves, mut sealer))) = self.carve(&mut worker.arena()) else {
                return;
            };
            for (row, halves) in halves.chunks_exact_mut(2 * self.padded).enumerate() {
                let values = self.decode(simd, from, index * PAGE_TOKENS + row, false, values);
                vectorized!(simd, encode_dense(simd, DenseType::F16, values, halves));
            }
            // SAFETY: each item takes its own page.
            let to =
                Disjoint::new(unsafe { to.part(index * page.page_bytes(), page.page_bytes()) });
            sealer.encode(simd, &self.rotator, halves, 0, None);
            // SAFETY: nothing else has this page.
            unsafe { sealer.store(simd, &to, 0, 0) };
        });
    }

    /// `target_row` must give each row a different place.
    fn convert_rows<S: Isa>(
        &self,
        team: &mut Team<'_, S>,
        from: &[u8],
        qjl: bool,
        to: &mut [u8],
        rows: usize,
        target_row: impl Fn(usize) -> usize + Sync,
    ) {
        let (simd, to, row_bytes) = (team.simd, Disjoint::new(to), self.target.bytes_of(1));
        team.for_each(rows, |worker, row| {
            let ([values, rotated], _) = self.carve(&mut worker.arena());
            let values = self.decode(simd, from, row, qjl, values);
            // SAFETY: a batch names no target row twice.
            let to = unsafe { to.part(target_row(row) * row_bytes, row_bytes) };
            vectorized!(
                simd,
                match self.target.ty.encoding() {
                    Encoding::Dense(ty) => for_dense_type!(ty, encode_dense(simd, ty, values, to)),
                    Encoding::Blocks(format) => {
                        copy_finite(values, rotated);
                        self.rotator.forward(simd, rotated);
                        let codes = &mut [0; BlockFormat::MAX_VALUES][..format.values];
                        for (rotated, block) in rotated
                            .chunks_exact(format.values)
                            .zip(to.chunks_exact_mut(format.bytes))
                        {
                            let scale = format.quantize(rotated, codes);
                            format.pack(codes, scale, block);
                        }
                    }
                    Encoding::Sealed(_) =>
                        unreachable!("sealed types are written a page at a time"),
                }
            );
        });
    }

    /// One source row. `values` has room for its padding.
    fn decode<'v, S: Isa>(
        &self,
        simd: S,
        from: &[u8],
        row: usize,
        qjl: bool,
        values: &'v mut [f32],
    ) -> &'v [f32] {
        let (bytes, width) = (&from[self.source.bytes_of(row)..], self.source.width);
        match (self.source.ty.encoding(), self.source.sealed_page()) {
            (Encoding::Dense(ty), _) => vectorized!(
                simd,
                for_dense_type!(ty, decode_dense(simd, ty, bytes, &mut values[..width]))
            ),
            (Encoding::Blocks(format), _) => {
                let codes = &mut [0; BlockFormat::MAX_VALUES][..format.values];
                for (rotated, block) in
                    values.chunks_exact_mut(format.values).zip(bytes.chunks_exact(format.bytes))
                {
                    let scale = format.unpack(block, codes);
                    format.dequantize(codes, scale, qjl, rotated);
                }
                self.rotator.inverse(simd, values);
            }
            (Encoding::Sealed(_), page) => page.expect("a sealed buffer has pages").read_row(
                bytes,
                row % PAGE_TOKENS,
                &mut values[..width],
            ),
        }
        &values[..width]
    }
}
