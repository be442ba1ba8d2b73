// `cpy` and `set_rows`, on buffers in the published layouts. A warp takes a span of a row's columns.
// A sealed target is filled in two steps: this kernel writes its rows to spare slots, for `seal.cu`.
#include <cache/pages.cuh>

struct RowsParameters {
    PagesParameters pages;
    u64 row_bytes;
};

// The source has the constants of the keys, and the target those of the values.
struct Rows {
    Pages pages;  // `start` and `codec`; the rest only for a sealed type
    u64 row_bytes;
    u32 block_bytes, scale_offset, codes_offset;
    u32 residual_offset;  // `NONE` where there is none
    u32 has_halves;       // whether byte `i` holds codes `i` and `i + 16`

    DEVICE Rows(const RowsParameters& given, u32 side)
        : pages(given.pages, side),
          row_bytes(given.row_bytes),
          block_bytes(OF_SIDE(side, block_bytes)),
          scale_offset(OF_SIDE(side, scale_offset)),
          codes_offset(OF_SIDE(side, codes_offset)),
          residual_offset(OF_SIDE(side, residual_offset)),
          has_halves(OF_SIDE(side, has_halves)) {}

    DEVICE u8* block(u32 row, u32 column) const {
        return pages.start + row * row_bytes + u64(pages.codec.block_of(column)) * block_bytes;
    }

    DEVICE u32 code_bit(u32 index) const {
        return has_halves ? index % 16 * 8 + index / 16 * 4 : pages.codec.coding.bits * index;
    }
};

struct Convert {
    RowsParameters source, target;
    const u32* row_indices;  // the target's, or null
    u8* spare_slots;
    u32 padding;
    u32 rows, width, span, spans, applies_qjl;
};

DEVICE void decode(const Convert& p, u32 row, u32 start, u32 count, float* values) {
    const Rows source(p.source, KEYS);
    const Codec& codec = source.pages.codec;
    const u32 family = codec.coding.family, bits = codec.coding.bits;
    const u8* page = family == SEALED ? source.pages.page(row / PAGE_TOKENS) : nullptr;
    UNROLL_2 for (u32 i = lane(); i < count; i += WARP) {
        if (family == DENSE) {
            values[i] = start + i < p.width
                            ? finite(load_dense(codec.coding, source.pages.start + row * source.row_bytes, start + i))
                            : 0.0f;
        } else if (family == SEALED) {
            const float scale =
                load<float>(page + source.pages.unit(0)) * page[source.pages.scales_offset + row % PAGE_TOKENS];
            values[i] = scale * codec.level(read_code(page, VALUES, bits, row % PAGE_TOKENS, i));
        } else {
            const u8* block = source.block(row, start + i);
            const u32 index = (start + i) & (codec.block_values - 1),
                      bit = 8 * source.codes_offset + source.code_bit(index);
            const u32 next_byte = bit % 8 + bits > 8 ? block[bit / 8 + 1] : 0;
            float level = codec.level((block[bit / 8] | next_byte << 8) >> bit % 8 & ((1 << bits) - 1));
            if (p.applies_qjl && source.residual_offset != NONE) {
                level += (block[source.residual_offset] & 1 ? 0.5f : -0.5f) * rsqrtf(codec.block_values) *
                         codec.qjl_sign(index);
            }
            values[i] = level * (from_f16(load<u16>(block + source.scale_offset)) * codec.gain);
        }
    }
    codec.rotation.apply(values, count, true);
    for (u32 i = lane(); i < count && family == SEALED; i += WARP)
        values[i] += from_f16(load<u16>(page + source.pages.mean(0) + 2 * i));
}

DEVICE void encode_blocks(const Rows& target, u32 row, u32 start, u32 count, float* values) {
    const Codec& codec = target.pages.codec;
    const u32 bits = codec.coding.bits;
    codec.rotation.apply(values, count, false);
    ROLLED for (u32 first = 0; first < count; first += codec.block_values) {
        const BlockScale scale = codec.quantize(values + first);
        __syncwarp();
        const auto code = [&](u32 index) { return __float_as_uint(values[first + index]); };
        u8* block = target.block(row, start + first);
        ROLLED for (u32 byte = lane(); byte < target.block_bytes; byte += WARP) {
            const u32 in_codes = byte - target.codes_offset, in_scale = byte - target.scale_offset;
            u32 value = byte == target.residual_offset ? scale.residual : in_scale < 2 ? scale.d >> 8 * in_scale : 0;
            if (in_codes < codec.block_values * bits / 8 && target.has_halves) {
                value = code(in_codes) | code(in_codes + 16) << 4;
            } else if (in_codes < codec.block_values * bits / 8) {
                // Each code that has a bit in this byte, lined up one byte higher.
                for (u32 index = 8 * in_codes / bits; index * bits < 8 * in_codes + 8; index++) {
                    value |= code(index) << (index * bits + 8 - 8 * in_codes) >> 8;
                }
            }
            block[byte] = value;
        }
    }
}

KERNEL(convert, Convert) {
    wait_for_inputs();
    const u64 job = u64(blockIdx.x) * warps() + warp();
    const u32 row = job / p.spans, start = job % p.spans * p.span;
    if (row >= p.rows) return;
    const Rows target(p.target, VALUES);
    const Codec& codec = target.pages.codec;
    const u32 whole = max(max(codec.block_values, 1u << CONSTANT(key_block_bits)), STRIP);
    const u32 count = min(p.span, divide_up(p.width - start, whole) * whole),
              target_row = p.row_indices ? p.row_indices[row] : row;
    float* values = (float*)shared_memory() + warp() * p.span;
    decode(p, row, start, count, values);
    if (codec.coding.family == BLOCKS) return encode_blocks(target, target_row, start, count, values);
    for (u32 i = lane(); i < count; i += WARP) {
        if (codec.coding.family == SEALED) {
            u8* slot = p.spare_slots + u64(row / PAGE_TOKENS) * Cache::slot_bytes();
            store(slot + target.pages.open_row(0, row % PAGE_TOKENS) + 2 * i, to_f16(values[i]));
        } else if (start + i < p.width) {
            store_dense(codec.coding, target.pages.start + target_row * target.row_bytes, start + i, values[i]);
        }
    }
}
