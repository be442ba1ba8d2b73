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

// The direction that PolarQuant's residual bit measures.
fn qjl_sign(column: u32) -> f32 {
    return select(1.0, -1.0, ((QJL_NEGATED[column / 32u % 4u] >> (column % 32u)) & 1u) == 1u);
}
