"""A tiny GGUF that says two fixed texts, to test what lies between a model and its clients.

Each text is cut into tokens of its own, and each of those predicts the next. The chat template ends
with a cue for the first text, or after a tool's result with one for the second.
"""

from pathlib import Path

import numpy as np
from random_gguf import Metadata, Tensor, aligned, encode_header

WIDTH = 128
PIECE = 7
CONTROL = ["<|im_end|>", "<|im_start|>", "<|first|>", "<|second|>", "<|note|>"]
END, FIRST, SECOND = 0, 2, 3
CONTROL += ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]

# It takes one system message, as Qwen3.5's does, and writes calls as Qwen3's does.
TEMPLATE = r"""
{%- macro cue(before) %}{{ '<|second|>' if before.role == 'tool' else '<|first|>' }}{% endmacro %}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}
        {{- raise_exception('A system message must come first.') }}
    {%- endif %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if loop.first and tools %}{{ tools | tojson + '\n' }}{% endif %}
    {%- if message.role == 'assistant' %}{{ cue(loop.previtem or message) }}{% endif %}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {%- if message.content or not loop.first %}{{ '\n' }}{% endif %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' + cue(messages[-1]) }}{% endif %}
"""


def byte_spellings() -> list[str]:
    """How a byte-level vocabulary spells each byte."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    return [
        chr(byte if byte in visible else 256 + others.index(byte))
        for byte in range(256)
    ]


def chain(text: str, tokens: list[str]) -> list[int]:
    """Adds tokens for the text, each unlike any other. A control token's name is that token."""
    ids = []
    while text:
        control = next((name for name in CONTROL if text.startswith(name)), None)
        run = min(text.find(name) % (len(text) + 1) for name in CONTROL)
        size = PIECE if run >= 2 * PIECE else run
        while text[:size] in tokens and size < run:
            size += 1
        piece = control or text[:size]
        if not control:
            if piece in tokens:
                raise ValueError(f"the text repeats {piece!r}")
            tokens.append(piece)
        ids.append(tokens.index(piece))
        text = text[len(piece) :]
    return ids


def write_parrot(
    path: Path, first: str, second: str = "", more: Metadata | None = None
) -> Path:
    """A prompt that ends in no cue gets the first text too. `more` is further metadata."""
    tokens = [*CONTROL, *byte_spellings(), "ĀĀ"]
    plain = len(tokens)
    chains = [[FIRST, *chain(first, tokens)], [SECOND, *chain(second, tokens)]]
    steps = [step for ids in chains for step in zip(ids, [*ids[1:], END], strict=True)]

    # Each token of a chain has a dimension to itself. The first cue's is every other token's too.
    embedding = np.zeros((len(tokens), WIDTH), np.float32)
    output = np.zeros_like(embedding)
    embedding[:, 0] = 1
    for dimension, (token, following) in enumerate(steps):
        embedding[token] = np.eye(WIDTH)[dimension]
        output[following, dimension] = 3
    weights: dict[str, np.ndarray] = {"token_embd": embedding, "output": output}
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        weights[name] = np.ones(WIDTH, np.float32)
    for name in ["attn_q", "attn_k", "attn_v", "attn_output"]:
        weights[f"blk.0.{name}"] = np.zeros((WIDTH, WIDTH), np.float32)
    for name in ["ffn_gate", "ffn_up", "ffn_down"]:
        weights[f"blk.0.{name}"] = np.zeros((WIDTH, WIDTH), np.float32)

    # The texts' tokens are added ones, so that a reply which is sent back has the same tokens.
    kinds = [3] * len(CONTROL) + [1] * (plain - len(CONTROL))
    metadata: Metadata = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 131072,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": kinds + [4] * (len(tokens) - plain),
        "tokenizer.ggml.merges": ["Ā Ā"],
        "tokenizer.ggml.eos_token_id": END,
        "tokenizer.chat_template": TEMPLATE,
    }
    tensors = [
        Tensor(f"{name}.weight", values.shape[::-1]) for name, values in weights.items()
    ]
    header = encode_header(metadata | (more or {}), tensors)
    body = b"".join(values.tobytes() for values in weights.values())
    path.write_bytes(header.ljust(aligned(len(header)), b"\0") + body)
    return path
