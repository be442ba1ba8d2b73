"""Writes a GGUF of a random `rwkv6qwen2` model with no vocabulary, which llama.cpp loads too.

    pip install gguf
    python scripts/models/random_qrwkv.py OUT.gguf [LAYERS]

From the command line it has the layers of Qwen2.5-1.5B, in F16, for `llama-quantize` and then for
speed runs. make_tiny_families.py uses it for small ones.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray


@dataclass
class Shape:
    layers: int = 28
    heads: int = 12
    kv_heads: int = 2
    head_size: int = 128
    hidden: int = 8960
    vocab: int = 151_936
    rank: int = 32
    decay_rank: int = 64


def write(
    path: Path, shape: Shape, matrix_type: type[np.floating] = np.float16
) -> None:
    """The values are those of F16 whatever `matrix_type` stores them."""
    width, kv_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    writer = gguf.GGUFWriter(path, "rwkv6qwen2")
    writer.add_name("random-qrwkv")
    writer.add_block_count(shape.layers)
    writer.add_context_length(1 << 20)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(0)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_wkv_head_size(shape.head_size)
    writer.add_time_mix_extra_dim(shape.rank)
    writer.add_time_decay_extra_dim(shape.decay_rank)
    writer.add_token_shift_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(shape.vocab)
    writer.add_tokenizer_model("none")
    rng = np.random.default_rng(0)

    def normal(size: tuple[int, ...], gain: float = 1.0) -> NDArray[np.float16]:
        values = rng.standard_normal(size, np.float32) * (gain * size[-1] ** -0.5)
        return np.asarray(values, np.float16)

    def add_matrix(name: str, rows: int, cols: int, gain: float = 1.0) -> None:
        writer.add_tensor(
            f"{name}.weight", normal((rows, cols), gain).astype(matrix_type)
        )

    def add_f32(name: str, values: NDArray[np.floating]) -> None:
        writer.add_tensor(name, values.astype(np.float32))

    add_matrix("token_embd", shape.vocab, width, width**0.5)
    add_matrix("output", shape.vocab, width)
    add_f32("output_norm.weight", rng.uniform(0.5, 1.5, width))
    for layer in range(shape.layers):
        block, mix = f"blk.{layer}.", f"blk.{layer}.time_mix_"
        for norm in ["attn_norm", "ffn_norm"]:
            add_f32(f"{block}{norm}.weight", rng.uniform(0.5, 1.5, width))
        # llama.cpp's converter keeps these six in F32.
        add_f32(f"{mix}lerp_x.weight", rng.uniform(0, 1, width))
        add_f32(f"{mix}lerp_fused.weight", rng.uniform(0, 1, (5, 1, 1, width)))
        add_f32(f"{mix}w1.weight", normal((5 * shape.rank, width)))
        add_f32(f"{mix}w2.weight", normal((5, width, shape.rank), 0.5))
        add_f32(f"{mix}decay_w1.weight", normal((shape.decay_rank, width)))
        add_f32(f"{mix}decay_w2.weight", normal((width, shape.decay_rank)))
        # Gates run from a memory of hundreds of tokens to exactly 0.
        add_f32(f"{mix}decay.weight", rng.uniform(-6, 5, width))
        for name, rows in [
            ("receptance", width),
            ("key", kv_width),
            ("value", kv_width),
        ]:
            add_matrix(mix + name, rows, width, 1.4)
            add_f32(f"{mix}{name}.bias", rng.normal(0, 0.5, rows))
        add_matrix(f"{mix}gate", width, width)
        add_matrix(f"{mix}output", width, width)
        add_matrix(f"{block}ffn_gate", shape.hidden, width)
        add_matrix(f"{block}ffn_up", shape.hidden, width)
        add_matrix(f"{block}ffn_down", width, shape.hidden)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    write(Path(sys.argv[1]), Shape(*map(int, sys.argv[2:])))
