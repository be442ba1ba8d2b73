// The vocabulary of the cache formats.

// The families of cache type.
const DENSE = 0u;
const BLOCKS = 1u;
const SEALED = 2u;

// How a block's scale is chosen.
const ABS_MAX = 0u;
const SIGNED_MAX = 1u;
const RMS = 2u;
const LENGTH = 3u;
const POLAR = 4u;

const SMALLEST_LENGTH = 1e-10f;

// The levels of four codes of six or eight bits, a byte each. A code is the top bits of its level.
fn grid_levels(bits: u32, codes: u32) -> vec4<f32> {
    return vec4<f32>(unpack4xI8(select(codes, (codes << 2u) | 0x02020202u, bits == 6u)));
}

// The direction that PolarQuant's residual bit measures.
fn qjl_sign(column: u32) -> f32 {
    return select(1.0, -1.0, ((QJL_NEGATED[column / 32u % 4u] >> (column % 32u)) & 1u) == 1u);
}
