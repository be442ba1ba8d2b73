"""Makes testdata/weight-blocks.safetensors: random blocks of each quantised weight type, and the
values that the gguf package decodes them to.

    pip install gguf safetensors
    python scripts/make_weight_blocks.py
"""

from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

OUT = Path(__file__).resolve().parent.parent / "testdata" / "weight-blocks.safetensors"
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
}


def main() -> None:
    rng = np.random.default_rng(0)
    tensors = {}
    for name, scale_bytes in SCALE_BYTES.items():
        weight_type = gguf.GGMLQuantizationType[name]
        _, block_bytes = gguf.GGML_QUANT_SIZES[weight_type]
        blocks = rng.integers(0, 256, (BLOCKS, block_bytes), dtype=np.uint8)
        scales = rng.normal(0, 0.01, (BLOCKS, len(scale_bytes) // 2)).astype(np.float16)
        blocks[:, scale_bytes] = scales.view(np.uint8)
        tensors[f"{name}.encoded"] = blocks
        tensors[f"{name}.decoded"] = gguf.dequantize(blocks, weight_type)
    save_file(tensors, OUT)


if __name__ == "__main__":
    main()
