//! The cache formats' tables and offsets, handed from `kvern_formats` to shaders as constants.
//!
//! Each function declares its constants after a name, as in `KEY_BITS`, and includes its files
//! under that name.

use kvern_formats::{
    BlockFormat, CacheLayout, CacheType, DenseType, Encoding, Packing, PageLayout, Rotation,
    SCALE_TRIALS, ScaleRule, SealedFormat, Side, low_bits, qjl_signs,
};

use crate::shader::{Shader, THREADS, wgsl};

pub(super) const SIDES: [(&str, Side); 2] = [("key", Side::Key), ("value", Side::Value)];

/// A storage type as `common.wgsl` names it. What is not dense has its floats in f16.
pub(super) fn float_name(ty: Option<DenseType>) -> &'static str {
    match ty {
        Some(DenseType::F32) => "F32",
        Some(DenseType::BF16) => "BF16",
        Some(DenseType::F16) | None => "F16",
    }
}

/// The columns that an encoder of blocks takes at a time.
pub(super) fn chunk_columns(format: &BlockFormat, rotation: Rotation) -> usize {
    format.values.max(rotation.block()).max(THREADS)
}

impl Shader {
    /// The start of any kernel over cache formats.
    pub(super) fn for_formats() -> Self {
        Self::new().signs("QJL_NEGATED", &qjl_signs()).file(wgsl!("codec/formats"))
    }

    /// The start of any kernel over a layer's cache.
    pub(super) fn for_cache(layout: &CacheLayout, group: usize) -> Self {
        let shader = Self::for_formats()
            .count("KV_HEADS", layout.kv_heads())
            .count("HEAD_SIZE", layout.head_size())
            .count("GROUP", group)
            .count("SLOT_BYTES", layout.slot_bytes())
            .count("KEPT_QUERIES", layout.query_offset(0, 0))
            .file(wgsl!("cache/segment"));
        SIDES.into_iter().fold(shader, |shader, (name, side)| {
            shader
                .page(name, layout.page(side))
                .count(format_args!("{name}_SINKS"), layout.sinks_offset(side, 0))
                .file_as(name, wgsl!("cache/slot"))
        })
    }

    /// A type's family and tables.
    pub(super) fn cache_type(self, name: &str, ty: CacheType) -> Self {
        let (family, float, block, gain) = match ty.encoding() {
            Encoding::Dense(dense) => ("DENSE", Some(dense), 1, 1.0),
            Encoding::Blocks(format) => ("BLOCKS", None, format.values, format.gain),
            Encoding::Sealed(_) => ("SEALED", None, 1, 1.0),
        };
        self.constant(format_args!("{name}_FAMILY"), family)
            .constant(format_args!("{name}_FLOAT"), float_name(float))
            .count(format_args!("{name}_BITS"), ty.bits())
            // The bits of a code that lie together in a strip, and those in later words.
            .count(format_args!("{name}_LOW_BITS"), low_bits(ty.bits()).min(8))
            .count(format_args!("{name}_HIGH_BITS"), ty.bits() - low_bits(ty.bits()))
            .count(format_args!("{name}_BLOCK"), block)
            .float(format_args!("{name}_GAIN"), gain)
            .float(format_args!("{name}_TOP"), ty.encoding().largest_level())
            .table(format_args!("{name}_LEVELS"), ty.encoding().levels())
    }

    /// A page's type and offsets. Those that its family lacks are never used.
    pub(super) fn page(self, name: &str, page: &PageLayout) -> Self {
        let counts = [
            ("STRIDE", page.stride()),
            ("COLUMNS", page.columns()),
            ("PAGE_BYTES", page.page_bytes()),
            ("STRIP_BYTES", page.strip_bytes()),
            ("SCALES", page.scales_offset(0)),
            ("RESIDUALS", page.residuals_offset(0)),
            ("MEANS", page.mean_offset(0)),
            ("UNITS", page.unit_offset(0)),
        ];
        let shader = self.cache_type(name, page.ty());
        let shader = shader.constant(format_args!("{name}_IS_KEY"), page.side() == Side::Key);
        counts.into_iter().fold(shader, |shader, (what, count)| {
            shader.count(format_args!("{name}_{what}"), count)
        })
    }

    /// The workgroup memory that rotations work in.
    pub(super) fn rotating(self, columns: usize) -> Self {
        self.count("ROTATING_COLUMNS", columns.max(1)).file(wgsl!("codec/rotating"))
    }

    pub(super) fn rotation(self, name: &'static str, rotation: Rotation) -> Self {
        if rotation == Rotation::Householder {
            return self.file_as(name, wgsl!("codec/householder"));
        }
        let block = rotation.block();
        let signs: Vec<_> = (0..block).map(|index| rotation.sign(index)).collect();
        self.count(format_args!("{name}_ROTATION_BLOCK"), block)
            .count(format_args!("{name}_SIGN_WORDS"), block.div_ceil(32))
            .signs(format_args!("{name}_NEGATED"), &signs)
            .float(format_args!("{name}_NORMALISER"), rotation.normaliser())
            .file_as(name, wgsl!("codec/hadamard"))
    }

    /// A block format's rule and published layout.
    pub(super) fn block_format(self, name: &str, format: &BlockFormat) -> Self {
        let rule = match format.rule {
            ScaleRule::AbsMax => "ABS_MAX",
            ScaleRule::SignedMax => "SIGNED_MAX",
            ScaleRule::Rms => "RMS",
            ScaleRule::Length => "LENGTH",
            ScaleRule::Polar => "POLAR",
        };
        self.constant(format_args!("{name}_RULE"), rule)
            .constant(format_args!("{name}_IN_HALVES"), format.packing == Packing::Halves)
            .count(format_args!("{name}_BLOCK_BYTES"), format.bytes)
            .count(format_args!("{name}_SCALE_OFFSET"), format.scale_offset)
            .count(format_args!("{name}_CODES_OFFSET"), format.codes_offset)
            .count(format_args!("{name}_RESIDUAL_OFFSET"), format.residual_offset.unwrap_or(0))
    }

    /// The encoder of blocks, over `chunk` columns at a time.
    pub(super) fn quantizer(self, name: &'static str, format: &BlockFormat, chunk: usize) -> Self {
        self.block_format(name, format)
            .count(format_args!("{name}_CHUNK"), chunk)
            .count(format_args!("{name}_CUT_COUNT"), format.cuts.len())
            .table(format_args!("{name}_CUTS"), format.cuts.iter().copied())
            .file_as(name, wgsl!("codec/quantize"))
    }

    /// What the sealers of one kernel share, for heads of this stride.
    pub(super) fn sealing(self, stride: usize) -> Self {
        self.rotating(0)
            .count("SEALED_COLUMNS", stride)
            .count("TRIAL_COUNT", SCALE_TRIALS.len())
            .table("SCALE_TRIALS", SCALE_TRIALS)
            .file(wgsl!("codec/seal_memory"))
    }

    /// How a sealed type's codes and scales are chosen and stored.
    pub(super) fn sealed_fields(self, name: &'static str, format: &SealedFormat) -> Self {
        let cuts = format.cuts();
        self.float(format_args!("{name}_STEP"), format.step)
            .count(format_args!("{name}_CUT_COUNT"), cuts.len())
            .table(format_args!("{name}_CUTS"), cuts)
            .file_as(name, wgsl!("codec/seal_fields"))
    }

    /// The encoder of sealed pages that needs no metric.
    pub(super) fn sealer(
        self,
        name: &'static str,
        format: &SealedFormat,
        page: &PageLayout,
    ) -> Self {
        self.rotation(name, page.rotation())
            .sealed_fields(name, format)
            .file_as(name, wgsl!("codec/seal_rows"))
            .file_as(name, wgsl!("codec/seal"))
    }
}
