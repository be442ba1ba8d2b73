"""The random Spark-X2.5 of make_tiny_families.py, which transformers does not have."""

from pathlib import Path

import gguf
import numpy as np
from tiny_settings import VOCAB

NAME = "spark2_5"
WIDTH, HEADS, HEAD_SIZE = 32, 2, 64
HAS_WINDOW = [True, False, True]


def write(path: Path, matrix_type: type[np.floating]) -> None:
    """It has no vocabulary. The values are those of F16 whatever type stores them."""
    writer = gguf.GGUFWriter(path, NAME)
    writer.add_name(f"tiny-{NAME}")
    writer.add_block_count(len(HAS_WINDOW))
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(1)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_sliding_window(100)
    writer.add_sliding_window_pattern(HAS_WINDOW)
    writer.add_rope_freq_base(5e6)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_rope_dimension_count(HEAD_SIZE // 4)
    writer.add_rope_dimension_count_swa(HEAD_SIZE)
    writer.add_vocab_size(VOCAB)
    writer.add_tokenizer_model("none")
    rng = np.random.default_rng(0)

    def add_matrix(name: str, rows: int, cols: int, gain: float = 1.0) -> None:
        values = rng.normal(0, gain / np.sqrt(cols), (rows, cols)).astype(np.float16)
        writer.add_tensor(f"{name}.weight", values.astype(matrix_type))

    def add_norm(name: str) -> None:
        values = rng.uniform(0.5, 1.5, WIDTH)
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))

    add_matrix("token_embd", VOCAB, WIDTH, np.sqrt(WIDTH))
    add_norm("output_norm")
    for layer in range(len(HAS_WINDOW)):
        add_norm(f"blk.{layer}.attn_norm")
        add_matrix(f"blk.{layer}.attn_qkv", (HEADS + 2) * HEAD_SIZE, WIDTH, 1.4)
        add_matrix(f"blk.{layer}.attn_gate", HEADS, WIDTH)
        add_matrix(f"blk.{layer}.attn_output", WIDTH, HEADS * HEAD_SIZE)
        add_norm(f"blk.{layer}.ffn_norm")
        for name in ["gate", "up", "down"]:
            add_matrix(f"blk.{layer}.ffn_{name}", WIDTH, WIDTH)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
