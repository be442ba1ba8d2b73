"""Writes a GGUF with a real model's shape and random weights, for speed runs.

    python scripts/models/random_gguf.py llama-3.1-8b OUT.gguf [LAYERS] [--type IQ3_S] [--mtp]

llama.cpp loads it too (Qwen4 is untried), so both engines can be timed on one file where the real weights
cannot be had. Its vocabulary is made up, and it says nothing about quality. It needs
only numpy.

Gemma needs 6 layers or more, the Qwens from 3.5 on need 4 and gpt-oss 2, so that one of them
attends globally.

A token's experts depend on little but its id, so time a mixture on varied ids, as
`kvern bench` does. They then spread evenly over the experts, which real text does not.

To add a shape, add a row to SHAPES. A new family also needs a function that lists the
tensors of one layer.
"""

import argparse
import math
import shutil
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Value = str | int | float | list[int] | list[float] | list[str]
Metadata = dict[str, Value]


class WideIntegers(list[int]):
    """An array that is stored in 64 bits."""


@dataclass(frozen=True)
class WeightType:
    id: int
    block_values: int
    block_bytes: int
    # The standard deviation of a block of random codes whose scale is 1.
    unit_deviation: float


F32 = WeightType(0, 1, 4, 1)
Q8_0 = WeightType(8, 32, 34, 74)
Q4_K = WeightType(12, 256, 144, 100)
Q6_K = WeightType(14, 256, 210, 1370)
IQ2_XXS = WeightType(16, 256, 66, 53.5)
IQ2_XS = WeightType(17, 256, 74, 56)
IQ3_XXS = WeightType(18, 256, 98, 142)
IQ4_NL = WeightType(20, 32, 18, 68)
IQ3_S = WeightType(21, 256, 110, 140)
IQ2_S = WeightType(22, 256, 82, 56.5)
MXFP4 = WeightType(39, 32, 17, 2.93)


@dataclass(frozen=True)
class Mix:
    """The type that each kind of matrix takes."""

    file_type: int
    main: WeightType
    # These two alternate from layer to layer where they list more than one type.
    values: tuple[WeightType, ...]
    down: tuple[WeightType, ...]
    output: WeightType = Q6_K


def low_bit_mix(file_type: int, main: WeightType) -> Mix:
    """llama-quantize's IQ3_S mix, with any type in the place of IQ3_S.

    It keeps the values finer only where four or more heads share them: see `mix_for`.
    """
    return Mix(file_type, main, values=(Q4_K,), down=(main,))


MIXES = {
    "Q4_K_M": Mix(15, Q4_K, values=(Q4_K, Q6_K), down=(Q4_K, Q6_K)),
    "IQ3_S": low_bit_mix(26, IQ3_S),
    "IQ3_XXS": low_bit_mix(23, IQ3_XXS),
    "IQ2_S": low_bit_mix(28, IQ2_S),
    "IQ2_XS": low_bit_mix(20, IQ2_XS),
    "IQ2_XXS": low_bit_mix(19, IQ2_XXS),
    "MXFP4": low_bit_mix(38, MXFP4),
}
# The types of gpt-oss's official file, apart from its experts, which are MXFP4.
GPT_OSS_MIX = Mix(38, Q8_0, values=(Q8_0,), down=(Q8_0,), output=Q8_0)


@dataclass(frozen=True)
class Tensor:
    name: str
    # In GGUF's order, which starts with the length of a row.
    dimensions: tuple[int, ...]
    type: WeightType = F32
    # The value of every element, for a tensor that is not random.
    constant: float | None = None
    # The standard deviation, where it is not 1 / sqrt(the length of a row).
    fixed_deviation: float | None = None

    @property
    def deviation(self) -> float:
        return self.fixed_deviation or 1 / math.sqrt(self.dimensions[0])

    @property
    def size(self) -> int:
        blocks = math.prod(self.dimensions) // self.type.block_values
        return blocks * self.type.block_bytes


@dataclass(frozen=True)
class LayerTypes:
    """The types of one layer's matrices."""

    main: WeightType
    values: WeightType
    down: WeightType


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden_size: int
    # In a mixture, the width of one expert.
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied_embeddings: bool = False
    experts: int = 0
    experts_used: int = 0
    shared_expert: int = 0
    delta_value_heads: int = 0
    # Keys under the architecture's name, which add to the usual ones or replace them.
    settings: Metadata = field(default_factory=dict)


DELTA_KEY_HEADS = 16
DELTA_HEAD_SIZE = 128
DELTA_TAPS = 4
FULL_ATTENTION_INTERVAL = 4
# Each sixth layer of Gemma 4 has no window, and one KV head of this size.
GEMMA_INTERVAL = 6
GEMMA4_FULL_HEAD_SIZE = 512

QWEN3_SETTINGS: Metadata = {
    "context_length": 262144,
    "rope.freq_base": 1e7,
    "attention.layer_norm_rms_epsilon": 1e-6,
}
QWEN35_SETTINGS: Metadata = QWEN3_SETTINGS | {
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "full_attention_interval": FULL_ATTENTION_INTERVAL,
    "ssm.conv_kernel": DELTA_TAPS,
    "ssm.state_size": DELTA_HEAD_SIZE,
    "ssm.group_count": DELTA_KEY_HEADS,
}
# The rank and the indexer's sizes are transformers' defaults. The n-gram table takes 11.5 GB.
STREAMS, STREAM_RANK = 4, 320
INDEX_HEADS, INDEX_SIZE = 4, 256
NGRAM_LAYER, NGRAM_HEADS, NGRAM_HEAD_ROWS = 1, 16, 10_000_019

SHAPES = {
    "llama-3.1-8b": Shape(
        "llama",
        layers=32,
        hidden_size=4096,
        feed_forward=14336,
        heads=32,
        kv_heads=8,
        head_size=128,
        vocabulary=128256,
    ),
    "llama-3.2-1b": Shape(
        "llama",
        layers=16,
        hidden_size=2048,
        feed_forward=8192,
        heads=32,
        kv_heads=8,
        head_size=64,
        vocabulary=128256,
        tied_embeddings=True,
    ),
    "gemma-3-4b": Shape(
        "gemma3",
        layers=34,
        hidden_size=2560,
        feed_forward=10240,
        heads=8,
        kv_heads=4,
        head_size=256,
        vocabulary=262144,
        tied_embeddings=True,
        settings={"attention.sliding_window": 1024},
    ),
    "gemma-4-12b": Shape(
        "gemma4",
        layers=48,
        hidden_size=3840,
        feed_forward=15360,
        heads=16,
        kv_heads=8,
        head_size=256,
        vocabulary=262144,
        tied_embeddings=True,
        settings={"attention.sliding_window": 1024, "final_logit_softcapping": 30.0},
    ),
    "qwen3.8-27b": Shape(
        "qwen35",
        layers=64,
        hidden_size=5120,
        feed_forward=17408,
        heads=24,
        kv_heads=4,
        head_size=256,
        vocabulary=248320,
        delta_value_heads=48,
        settings=QWEN35_SETTINGS,
    ),
    "qwen3-30b-a3b": Shape(
        "qwen3moe",
        layers=48,
        hidden_size=2048,
        feed_forward=768,
        heads=32,
        kv_heads=4,
        head_size=128,
        vocabulary=151936,
        experts=128,
        experts_used=8,
        # The real file states this dense width, though no layer has it.
        settings=QWEN3_SETTINGS | {"feed_forward_length": 6144},
    ),
    "qwen3.5-35b-a3b": Shape(
        "qwen35moe",
        layers=40,
        hidden_size=2048,
        feed_forward=512,
        heads=16,
        kv_heads=2,
        head_size=256,
        vocabulary=248320,
        experts=256,
        experts_used=8,
        shared_expert=512,
        delta_value_heads=32,
        settings=QWEN35_SETTINGS,
    ),
    "gpt-oss-20b": Shape(
        "gpt-oss",
        layers=24,
        hidden_size=2880,
        feed_forward=2880,
        heads=64,
        kv_heads=8,
        head_size=64,
        vocabulary=201088,
        experts=32,
        experts_used=4,
        settings={
            "attention.sliding_window": 128,
            "rope.freq_base": 150000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        },
    ),
}
SHAPES["qwen4-35b-a3b"] = replace(SHAPES["qwen3.5-35b-a3b"], architecture="qwen4exp")


# The parts that layers are made of.


def norms(length: int, *names: str) -> list[Tensor]:
    return [Tensor(f"{name}.weight", (length,), constant=1) for name in names]


def attention(shape: Shape, types: LayerTypes, gated: bool = False) -> list[Tensor]:
    """A gate doubles the rows of the queries' matrix."""
    hidden = shape.hidden_size
    queries = shape.heads * shape.head_size
    keys = shape.kv_heads * shape.head_size
    return [
        Tensor("attn_q.weight", (hidden, queries * (2 if gated else 1)), types.main),
        Tensor("attn_k.weight", (hidden, keys), types.main),
        Tensor("attn_v.weight", (hidden, keys), types.values),
        Tensor("attn_output.weight", (queries, hidden), types.main),
    ]


def delta_net(shape: Shape, types: LayerTypes) -> list[Tensor]:
    hidden = shape.hidden_size
    heads = shape.delta_value_heads
    values = heads * DELTA_HEAD_SIZE
    channels = 2 * DELTA_KEY_HEADS * DELTA_HEAD_SIZE + values
    return [
        *norms(DELTA_HEAD_SIZE, "ssm_norm"),
        Tensor("ssm_a", (heads,), constant=-0.1),
        Tensor("ssm_dt.bias", (heads,)),
        Tensor("attn_qkv.weight", (hidden, channels), types.values),
        Tensor("attn_gate.weight", (hidden, values), types.main),
        Tensor("ssm_alpha.weight", (hidden, heads), types.main),
        Tensor("ssm_beta.weight", (hidden, heads), types.main),
        Tensor("ssm_conv1d.weight", (DELTA_TAPS, channels)),
        Tensor("ssm_out.weight", (values, hidden), types.main),
    ]


def gated_matrices(
    suffix: str, hidden: int, width: int, types: LayerTypes, *experts: int
) -> list[Tensor]:
    return [
        Tensor(f"ffn_gate{suffix}.weight", (hidden, width, *experts), types.main),
        Tensor(f"ffn_up{suffix}.weight", (hidden, width, *experts), types.main),
        Tensor(f"ffn_down{suffix}.weight", (width, hidden, *experts), types.down),
    ]


def feed_forward(shape: Shape, types: LayerTypes) -> list[Tensor]:
    """A dense block, or a router and its experts."""
    hidden = shape.hidden_size
    if not shape.experts:
        return gated_matrices("", hidden, shape.feed_forward, types)
    tensors = [Tensor("ffn_gate_inp.weight", (hidden, shape.experts))]
    tensors += gated_matrices("_exps", hidden, shape.feed_forward, types, shape.experts)
    if shape.shared_expert:
        tensors.append(Tensor("ffn_gate_inp_shexp.weight", (hidden,)))
        tensors += gated_matrices("_shexp", hidden, shape.shared_expert, types)
    return tensors


def stream_gate(shape: Shape, main: WeightType, name: str) -> list[Tensor]:
    """The rows of `up` are too short for a K-quant."""
    streams = STREAMS * shape.hidden_size
    return [
        *norms(streams, f"{name}_norm"),
        Tensor(f"{name}_down.weight", (streams, STREAM_RANK), main),
        Tensor(f"{name}_up.weight", (STREAM_RANK, streams), Q8_0),
    ]


def bias_of(matrix: Tensor) -> Tensor:
    # A router's bias is zero, so that it favours no expert.
    constant = 0 if matrix.name == "ffn_gate_inp.weight" else None
    name = matrix.name.replace(".weight", ".bias")
    return Tensor(name, matrix.dimensions[1:], constant=constant)


# One layer of each family.


def llama_layer(shape: Shape, types: LayerTypes, _index: int) -> list[Tensor]:
    return [
        *norms(shape.hidden_size, "attn_norm", "ffn_norm"),
        *attention(shape, types),
        *feed_forward(shape, types),
    ]


def qwen3_layer(shape: Shape, types: LayerTypes, index: int) -> list[Tensor]:
    head_norms = norms(shape.head_size, "attn_q_norm", "attn_k_norm")
    return head_norms + llama_layer(shape, types, index)


def gemma3_layer(shape: Shape, types: LayerTypes, index: int) -> list[Tensor]:
    post_norms = norms(shape.hidden_size, "post_attention_norm", "post_ffw_norm")
    return post_norms + qwen3_layer(shape, types, index)


def gemma4_layer(shape: Shape, types: LayerTypes, index: int) -> list[Tensor]:
    is_full = (index + 1) % GEMMA_INTERVAL == 0
    if is_full:
        shape = replace(shape, kv_heads=1, head_size=GEMMA4_FULL_HEAD_SIZE)
    # A full layer's values are its keys. The queries' norm holds the scale of the scores.
    left_out = ["attn_q_norm.weight", *(["attn_v.weight"] if is_full else [])]
    return [
        Tensor(
            "attn_q_norm.weight", (shape.head_size,), constant=shape.head_size**-0.5
        ),
        Tensor("layer_output_scale.weight", (1,), constant=0.9),
        *(it for it in gemma3_layer(shape, types, index) if it.name not in left_out),
    ]


def qwen35_layer(shape: Shape, types: LayerTypes, index: int) -> list[Tensor]:
    tensors = norms(shape.hidden_size, "attn_norm", "post_attention_norm")
    if (index + 1) % FULL_ATTENTION_INTERVAL == 0:
        tensors += norms(shape.head_size, "attn_q_norm", "attn_k_norm")
        tensors += attention(shape, types, gated=True)
    else:
        tensors += delta_net(shape, types)
    return tensors + feed_forward(shape, types)


def qwen4_layer(shape: Shape, types: LayerTypes, index: int) -> list[Tensor]:
    hidden, streams = shape.hidden_size, STREAMS * shape.hidden_size
    replaced = norms(hidden, "attn_norm", "post_attention_norm")
    tensors = [it for it in qwen35_layer(shape, types, index) if it not in replaced]
    for name in ["hc_attn", "hc_ffn"]:
        tensors += stream_gate(shape, types.main, name)
        tensors.append(Tensor(f"{name}_inject.weight", (streams, STREAMS), types.main))
    if (index + 1) % FULL_ATTENTION_INTERVAL == 0:
        queries = INDEX_HEADS * INDEX_SIZE
        tensors += [
            *norms(INDEX_SIZE, "indexer.q_norm", "indexer.k_norm"),
            Tensor("indexer.q_proj.weight", (hidden, queries), types.main),
            Tensor("indexer.k_proj.weight", (hidden, INDEX_SIZE), types.main),
        ]
    if index == NGRAM_LAYER:
        tensors += [
            *norms(streams, "ple_norm_key", "ple_norm_query", "ple_norm_conv"),
            Tensor("ple_key.weight", (hidden, streams), types.main),
            Tensor("ple_value.weight", (hidden, hidden), types.main),
            Tensor("ple_conv1d.weight", (DELTA_TAPS, streams)),
        ]
    return tensors


def gpt_oss_layer(shape: Shape, types: LayerTypes, _index: int) -> list[Tensor]:
    expert_types = replace(types, main=MXFP4, down=MXFP4)
    matrices = attention(shape, types) + feed_forward(shape, expert_types)
    return [
        *norms(shape.hidden_size, "attn_norm", "post_attention_norm"),
        Tensor("attn_sinks.weight", (shape.heads,)),
        *matrices,
        *map(bias_of, matrices),
    ]


FAMILIES: dict[str, Callable[[Shape, LayerTypes, int], list[Tensor]]] = {
    "llama": llama_layer,
    "gemma3": gemma3_layer,
    "gemma4": gemma4_layer,
    "qwen3moe": qwen3_layer,
    "qwen35": qwen35_layer,
    "qwen35moe": qwen35_layer,
    "qwen4exp": qwen4_layer,
    "gpt-oss": gpt_oss_layer,
}


# The whole model.


def mix_for(shape: Shape, name: str) -> Mix:
    if shape.architecture == "gpt-oss":
        return GPT_OSS_MIX
    mix = MIXES[name]
    if name != "Q4_K_M" and shape.heads < 4 * shape.kv_heads:
        return replace(mix, values=(mix.main,))
    return mix


def model_tensors(shape: Shape, mix: Mix) -> list[Tensor]:
    table = (shape.hidden_size, shape.vocabulary)
    embedding = Tensor(
        "token_embd.weight",
        table,
        mix.output if shape.tied_embeddings else mix.main,
        # In a mixture the embedding outweighs what the layers add to all tokens alike,
        # which would favour a few experts.
        fixed_deviation=16 if shape.experts else None,
    )
    if shape.architecture == "qwen4exp":
        ngrams = (shape.hidden_size // NGRAM_HEADS, NGRAM_HEADS * NGRAM_HEAD_ROWS)
        tensors = [*stream_gate(shape, mix.main, "output_hc"), embedding]
        tensors.append(Tensor("per_layer_token_embd.weight", ngrams, IQ4_NL))
    else:
        tensors = [*norms(shape.hidden_size, "output_norm"), embedding]
    if not shape.tied_embeddings:
        tensors.append(Tensor("output.weight", table, mix.output))
    if shape.architecture == "gemma4":
        pairs = GEMMA4_FULL_HEAD_SIZE // 2
        tensors.append(Tensor("rope_freqs.weight", (pairs,), constant=1))
    for index in range(shape.layers):
        types = LayerTypes(
            mix.main,
            values=mix.values[index % len(mix.values)],
            down=mix.down[index % len(mix.down)],
        )
        for tensor in FAMILIES[shape.architecture](shape, types, index):
            tensors.append(replace(tensor, name=f"blk.{index}.{tensor.name}"))
    return tensors


def mtp_tensors(shape: Shape, mix: Mix) -> list[Tensor]:
    """One more layer, with attention, and what leads into it and out of it."""
    hidden = shape.hidden_size
    types = LayerTypes(mix.main, mix.values[0], mix.down[0])
    tensors = FAMILIES[shape.architecture](shape, types, FULL_ATTENTION_INTERVAL - 1)
    tensors.append(Tensor("nextn.eh_proj.weight", (2 * hidden, hidden), Q8_0))
    tensors += norms(hidden, "nextn.enorm")
    if shape.architecture == "qwen4exp":
        tensors += norms(STREAMS * hidden, "nextn.hnorm")
        tensors += stream_gate(shape, mix.main, "nextn.hc_head")
    else:
        tensors += norms(hidden, "nextn.hnorm", "nextn.shared_head_norm")
    return [replace(it, name=f"blk.{shape.layers}.{it.name}") for it in tensors]


def gemma4_settings(shape: Shape) -> Metadata:
    windows = [int((index + 1) % GEMMA_INTERVAL > 0) for index in range(shape.layers)]
    return {
        "attention.sliding_window_pattern": windows,
        "attention.head_count_kv": [shape.kv_heads if it else 1 for it in windows],
        "attention.key_length": GEMMA4_FULL_HEAD_SIZE,
        "attention.value_length": GEMMA4_FULL_HEAD_SIZE,
        "attention.key_length_swa": shape.head_size,
        "attention.value_length_swa": shape.head_size,
        "rope.dimension_count": GEMMA4_FULL_HEAD_SIZE,
        "rope.dimension_count_swa": shape.head_size,
        "embedding_length_per_layer_input": 0,
    }


def qwen4_settings(shape: Shape) -> Metadata:
    layers = range(1, shape.layers + 1)
    return {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": STREAM_RANK,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_SIZE,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [
            0 if layer % FULL_ATTENTION_INTERVAL else 4 for layer in layers
        ],
        "embedding_length_per_layer_input": shape.hidden_size // NGRAM_HEADS,
        "ple.layers": [NGRAM_LAYER],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": NGRAM_HEADS // 2,
        "ple.conv_kernel": DELTA_TAPS,
        "ple.eos_token_id": 2,
        "ple.layer_multipliers": WideIntegers([3**27, 5**19, 7**15]),
        "ple.head_vocab_sizes": WideIntegers([NGRAM_HEAD_ROWS] * NGRAM_HEADS),
        "ple.head_offsets": WideIntegers(
            head * NGRAM_HEAD_ROWS for head in range(NGRAM_HEADS)
        ),
    }


def model_settings(shape: Shape) -> Metadata:
    settings: Metadata = {
        "block_count": shape.layers,
        "context_length": 131072,
        "embedding_length": shape.hidden_size,
        "feed_forward_length": shape.feed_forward,
        "vocab_size": shape.vocabulary,
        "rope.freq_base": 500000.0,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    if shape.experts:
        settings["expert_count"] = shape.experts
        settings["expert_used_count"] = shape.experts_used
        settings["expert_feed_forward_length"] = shape.feed_forward
    if shape.shared_expert:
        settings["expert_shared_feed_forward_length"] = shape.shared_expert
    if shape.delta_value_heads:
        settings["ssm.time_step_rank"] = shape.delta_value_heads
        settings["ssm.inner_size"] = shape.delta_value_heads * DELTA_HEAD_SIZE
    if shape.architecture == "gemma4":
        settings |= gemma4_settings(shape)
    if shape.architecture == "qwen4exp":
        settings |= qwen4_settings(shape)
    settings |= shape.settings
    return {f"{shape.architecture}.{key}": value for key, value in settings.items()}


def vocabulary(size: int) -> Metadata:
    """SentencePiece's three special tokens, the 256 bytes, and numbered words."""
    normal, unknown, control, byte = 1, 2, 3, 6
    tokens = ["<unk>", "<s>", "</s>"] + [f"<0x{value:02X}>" for value in range(256)]
    kinds = [unknown, control, control] + [byte] * 256
    tokens += [f"▁w{number}" for number in range(len(tokens), size)]
    kinds += [normal] * (size - len(kinds))
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * size,
        "tokenizer.ggml.token_type": kinds,
    }


# Random weights.

# Making random bytes is slower than copying them, so quantised tensors are cut from a
# ring of this many blocks, each from its own start. The number is a prime above any
# vocabulary's size, so that no two rows of a matrix start at the same block.
RING_BLOCKS = 262147


def f16_bytes(*values: float) -> Bytes:
    return np.array(values, np.float16).view(np.uint8)


def random_ring(kind: WeightType, deviation: float) -> Bytes:
    """Random codes under fixed scales, with a mean of zero and about this deviation."""
    generator = np.random.default_rng(kind.id)
    blocks = generator.integers(
        256, size=(RING_BLOCKS, kind.block_bytes), dtype=np.uint8
    )
    scale = deviation / kind.unit_deviation
    if kind == Q4_K:
        blocks[:, :4] = f16_bytes(scale, 7.5 * scale)
        blocks[:, 4:16] = 0x55  # Every 6-bit scale and minimum is 21.
    elif kind == Q6_K:
        blocks[:, -2:] = f16_bytes(scale)
    elif kind == MXFP4:
        blocks[:, 0] = 127 + round(math.log2(scale))
    else:
        blocks[:, :2] = f16_bytes(scale)
    return blocks.reshape(-1)


def fill_floats(target: Bytes, tensor: Tensor, seed: int) -> None:
    values = target.view(np.float32)
    if tensor.constant is not None:
        values[:] = tensor.constant
        return
    # Only the signs are random, so that no row of a router is longer than another.
    choices = np.array([-tensor.deviation, tensor.deviation], np.float32)
    values[:] = np.random.default_rng(seed).choice(choices, values.size)


def fill_blocks(target: Bytes, tensor: Tensor, seed: int, ring: Bytes) -> None:
    first_block = int(np.random.default_rng(seed).integers(RING_BLOCKS))
    source = ring[first_block * tensor.type.block_bytes :]
    while target.size:
        count = min(source.size, target.size)
        target[:count] = source[:count]
        target = target[count:]
        source = ring


# The GGUF container.

ALIGNMENT = 32
UINT32, INT32, FLOAT32, STRING, ARRAY, UINT64 = 4, 5, 6, 8, 9, 10


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def encode_string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def encode_value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + encode_string(value)
    if isinstance(value, int):
        return struct.pack("<II", UINT32, value)
    if isinstance(value, float):
        return struct.pack("<If", FLOAT32, value)
    count = len(value)
    if isinstance(value, WideIntegers):
        return struct.pack(f"<IIQ{count}Q", ARRAY, UINT64, count, *value)
    if isinstance(value[0], int):
        return struct.pack(f"<IIQ{count}i", ARRAY, INT32, count, *value)
    if isinstance(value[0], float):
        return struct.pack(f"<IIQ{count}f", ARRAY, FLOAT32, count, *value)
    items = b"".join(encode_string(str(item)) for item in value)
    return struct.pack("<IIQ", ARRAY, STRING, count) + items


def encode_header(metadata: Metadata, tensors: list[Tensor]) -> bytes:
    version = 3
    parts = [b"GGUF", struct.pack("<IQQ", version, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [encode_string(key), encode_value(value)]
    offset = 0
    for tensor in tensors:
        rank = len(tensor.dimensions)
        parts.append(encode_string(tensor.name))
        parts.append(struct.pack(f"<I{rank}Q", rank, *tensor.dimensions))
        parts.append(struct.pack("<IQ", tensor.type.id, offset))
        offset += aligned(tensor.size)
    return b"".join(parts)


def create_mapped(path: Path, size: int) -> Bytes:
    """Threads can fill a mapped file side by side, while calls to write take turns."""
    path.write_bytes(b"")
    # Running out of room under a mapping would end the process with no message.
    free = shutil.disk_usage(path).free
    if size > free:
        raise SystemExit(f"{path} needs {size:,} bytes, and only {free:,} are free")
    return np.memmap(path, np.uint8, "w+", shape=size)


def write(path: Path, metadata: Metadata, tensors: list[Tensor]) -> None:
    header = encode_header(metadata, tensors)
    offset = aligned(len(header))
    file = create_mapped(path, offset + sum(aligned(tensor.size) for tensor in tensors))
    file[: len(header)] = np.frombuffer(header, np.uint8)

    with ThreadPoolExecutor() as pool:
        kinds = {(each.type, each.deviation) for each in tensors if each.type != F32}
        rings = {kind: pool.submit(random_ring, *kind) for kind in kinds}
        jobs = []
        for seed, tensor in enumerate(tensors):
            target = file[offset : offset + tensor.size]
            offset += aligned(tensor.size)
            if tensor.type == F32:
                jobs.append(pool.submit(fill_floats, target, tensor, seed))
            else:
                ring = rings[tensor.type, tensor.deviation].result()
                jobs.append(pool.submit(fill_blocks, target, tensor, seed, ring))
        for job in jobs:
            job.result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("output", type=Path)
    parser.add_argument("layers", type=int, nargs="?", help="default: the real model's")
    parser.add_argument(
        "--type",
        type=str.upper,
        choices=MIXES,
        help="Q4_K_M by default. The others follow llama-quantize's IQ3_S mix, with the "
        "named type as the main one. gpt-oss always has its official file's types.",
    )
    parser.add_argument("--mtp", action="store_true", help="add a Qwen's MTP block")
    args = parser.parse_args()

    shape = SHAPES[args.shape]
    if args.layers is not None:
        if args.layers < 1:
            parser.error("a model needs at least one layer")
        shape = replace(shape, layers=args.layers)
    if shape.architecture == "gpt-oss" and args.type not in (None, "MXFP4"):
        parser.error(f"gpt-oss's rows do not divide into the blocks of {args.type}")
    mix = mix_for(shape, args.type or "Q4_K_M")
    metadata: Metadata = {
        "general.architecture": shape.architecture,
        "general.name": f"random {args.shape}",
        "general.file_type": mix.file_type,
    }
    tensors = model_tensors(shape, mix)
    if args.mtp:
        if not shape.delta_value_heads:
            parser.error("only the Qwens from 3.5 on have an MTP block")
        tensors += mtp_tensors(shape, mix)
        settings = shape.settings | {"nextn_predict_layers": 1}
        shape = replace(shape, layers=shape.layers + 1, settings=settings)
    metadata |= vocabulary(shape.vocabulary) | model_settings(shape)
    write(args.output, metadata, tensors)


if __name__ == "__main__":
    main()
