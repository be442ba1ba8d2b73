"""Makes testdata/weight-blocks.safetensors: random blocks of each quantised weight type, and the
values that the gguf package decodes them to. It has no decoder for Q2_0 and Q1_0, so those go
through ggml's own library, from a build of llama.cpp.

    pip install gguf safetensors
    python scripts/models/make_weight_blocks.py llama.cpp/build/bin/libggml-base.so
"""

import argparse
import ctypes
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

OUT = Path(__file__).resolve().parents[2] / "testdata" / "weight-blocks.safetensors"
BLOCKS = 8

# Where each type keeps its f16 scales in a block. Random bits there could be a NaN.
SCALE_BYTES = {
    "Q8_0": range(2),
    "Q4_0": range(2),
    "Q4_1": range(4),
    "Q5_0": range(2),
    "Q5_1": range(4),
    "Q4_K": range(4),
    "Q5_K": range(4),
    "Q6_K": range(208, 210),
    "Q2_K": range(80, 84),
    "Q3_K": range(108, 110),
    "IQ4_NL": range(2),
    "IQ4_XS": range(2),
    "IQ3_S": range(2),
    "IQ3_XXS": range(2),
    "IQ2_S": range(2),
    "IQ2_XS": range(2),
    "IQ2_XXS": range(2),
    "IQ1_S": range(2),
    "Q2_0": range(2),
    "Q1_0": range(2),
    "IQ1_M": range(0),
    "MXFP4": range(0),
    "NVFP4": range(0),
}
GRIDS = ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"]
# The values and the bytes in a block of the types that only ggml decodes.
GGML_SIZES = {"Q2_0": (64, 18), "Q1_0": (128, 18)}


def random_blocks(rng: np.random.Generator, name: str) -> NDArray[np.uint8]:
    _, block_bytes = (
        GGML_SIZES.get(name) or gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    )
    blocks = rng.integers(0, 256, (BLOCKS, block_bytes), dtype=np.uint8)
    scale_bytes = SCALE_BYTES[name]
    scales = rng.normal(0, 0.01, (BLOCKS, len(scale_bytes) // 2)).astype(np.float16)
    blocks[:, scale_bytes] = scales.view(np.uint8)
    if name == "IQ1_M":
        # The last byte has the top of the f16 scale's exponent. With this bit clear it is finite.
        blocks[:, -1] &= 0xBF
    elif name == "MXFP4":
        # The first two exponents give subnormal scales.
        blocks[:, 0] = [0, 1, 2, 100, 120, 127, 128, 250]
    elif name == "NVFP4":
        # Zero, a subnormal scale, the largest one, and the NaN.
        blocks[0, :4] = [0, 5, 0x7E, 0x7F]
    return blocks


def decode(
    ggml: ctypes.CDLL, name: str, blocks: NDArray[np.uint8]
) -> NDArray[np.float32]:
    if name not in GGML_SIZES:
        decoded = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
        return np.asarray(decoded, np.float32)
    values = np.empty((BLOCKS, GGML_SIZES[name][0]), np.float32)
    ggml[f"dequantize_row_{name.lower()}"](
        blocks.ctypes, values.ctypes, ctypes.c_int64(values.size)
    )
    return values


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Makes the weight types' known answers."
    )
    parser.add_argument("library", help="the path of libggml-base")
    ggml = ctypes.CDLL(parser.parse_args().library)
    rng = np.random.default_rng(0)
    tensors: dict[str, NDArray[np.generic]] = {}
    for name in SCALE_BYTES:
        blocks = random_blocks(rng, name)
        tensors[f"{name}.encoded"] = blocks
        tensors[f"{name}.decoded"] = decode(ggml, name, blocks)
    for name in GRIDS:
        # Decoding has made the package expand its grids.
        codec = getattr(gguf.quants, name)
        tensors[f"{name}.grid"] = codec.grid.reshape(codec.grid_shape).astype(np.int8)
    save_file(tensors, OUT)


if __name__ == "__main__":
    main()
