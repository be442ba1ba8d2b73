"""Measures how the time to load and to tokenize grows with ten times the input.

    python scripts/measure/measure_scaling.py target/release/kvern

Each figure is the least CPU time of several runs, less that of the same command on a tiny input.
With --instructions, valgrind counts those instead, which leaves out the processor's caches.
docs/security.md has the results.
"""

import argparse
import json
import random
import resource
import struct
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
BYTE_LEVEL = TESTDATA / "tiny-llama" / "hf"
SENTENCEPIECE = TESTDATA / "families" / "gemma3" / "model.gguf"
WIDTH = 32

Value = int | float | str | list[str]
# Writes an input of some size into a folder, and returns the arguments that load it.
Case = Callable[[Path, int], list[str]]


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def encode(value: Value) -> bytes:
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(string, value))
    if isinstance(value, str):
        return struct.pack("<I", 8) + string(value)
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    return struct.pack("<If", 6, value)


def write_gguf(folder: Path, layers: int, extra: Mapping[str, Value]) -> str:
    """A Llama whose weights are zeros."""
    keys: dict[str, Value] = {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": 128,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        **extra,
    }
    shapes = {"token_embd": [WIDTH, WIDTH], "output_norm": [WIDTH]}
    attention = ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"]
    names = [*attention, "ffn_norm", "ffn_gate", "ffn_up", "ffn_down"]
    for layer, name in product(range(layers), names):
        shapes[f"blk.{layer}.{name}"] = [WIDTH] * (1 if "norm" in name else 2)
    header = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(keys)))
    for key, value in keys.items():
        header += string(key) + encode(value)
    offset = 0
    for name, shape in shapes.items():
        record = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)
        header += string(f"{name}.weight") + record
        offset += 4 * WIDTH ** len(shape)
    with (folder / "model.gguf").open("wb") as file:
        file.write(header)
        file.truncate(-(-len(header) // 32) * 32 + offset)
        return file.name


def plan(model: str) -> list[str]:
    return ["plan", "-m", model, "--device", "cpu", "-t", "1", "-ctk=f16", "-ctv=f16"]


def tensors(folder: Path, size: int) -> list[str]:
    return plan(write_gguf(folder, max(1, size // 9), {}))


def metadata(folder: Path, size: int) -> list[str]:
    return plan(write_gguf(folder, 1, {f"spare.{key}": key for key in range(size)}))


def vocabulary(size: int) -> tuple[list[str], list[str]]:
    words = (word for n in range(1, 6) for word in product(ascii_lowercase, repeat=n))
    tokens = ["".join(word) for word in islice(words, size)]
    return tokens, [f"{token[:-1]} {token[-1]}" for token in tokens if len(token) > 1]


def gguf_vocabulary(folder: Path, size: int) -> list[str]:
    tokens, merges = vocabulary(size)
    keys: dict[str, Value] = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": merges,
    }
    return ["tokenize", "-m", write_gguf(folder, 1, keys), "-p", "a"]


def json_vocabulary(folder: Path, size: int) -> list[str]:
    tokens, merges = vocabulary(size)
    ids = {token: index for index, token in enumerate(tokens)}
    file = {"model": {"vocab": ids, "merges": merges}}
    (folder / "tokenizer.json").write_text(json.dumps(file))
    return ["tokenize", "-m", str(folder), "-p", "a"]


def text(model: Path, parts: list[str]) -> Case:
    def case(folder: Path, size: int) -> list[str]:
        path = folder / "text.txt"
        path.write_text("".join(random.Random(0).choices(parts, k=size))[:size])
        return ["tokenize", "-m", str(model), "-f", str(path), "--ids"]

    return case


WORDS = ["the", "stone", "turns", "and", "grain", "at", "weather"]
SPACED = [f" {word}" for word in WORDS]
CASES: list[tuple[str, int, Case]] = [
    ("Tensors", 6_000, tensors),
    ("Metadata keys", 6_000, metadata),
    ("Tokens in a GGUF", 50_000, gguf_vocabulary),
    ("Tokens in `tokenizer.json`", 50_000, json_vocabulary),
    ("Bytes of words, byte-level", 200_000, text(BYTE_LEVEL, SPACED)),
    ("Bytes of words, SentencePiece", 200_000, text(SENTENCEPIECE, SPACED)),
    ("Bytes with no spaces, byte-level", 200_000, text(BYTE_LEVEL, WORDS)),
    ("Bytes with no spaces, SentencePiece", 200_000, text(SENTENCEPIECE, WORDS)),
    ("Spaces alone, byte-level", 200_000, text(BYTE_LEVEL, [" "])),
]


def milliseconds(command: list[str], runs: int) -> float:
    def run() -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return 1000 * min(run() for _ in range(runs))


def million_instructions(command: list[str], folder: Path) -> float:
    counts = folder / "counts"
    valgrind = ["valgrind", "--tool=cachegrind", "--cache-sim=no"]
    valgrind.append(f"--cachegrind-out-file={counts}")
    subprocess.run([*valgrind, *command], check=True, capture_output=True)
    return int(counts.read_text().split("summary:")[1]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures cost against input size.")
    parser.add_argument("kvern", help="the binary to measure")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--instructions", action="store_true")
    args = parser.parse_args()
    unit = "Million instructions" if args.instructions else "ms"
    print(f"| Input | Size | {unit} | For ten times the size | Ratio |")
    print("|---|--:|--:|--:|--:|")
    for name, size, case in CASES:
        costs = []
        for count in [30, size, 10 * size]:
            with tempfile.TemporaryDirectory() as folder:
                command = [args.kvern, *case(Path(folder), count)]
                if args.instructions:
                    costs.append(million_instructions(command, Path(folder)))
                else:
                    costs.append(milliseconds(command, args.runs))
        once, tenfold = (cost - costs[0] for cost in costs[1:])
        print(
            f"| {name} | {size:,} | {once:.1f} | {tenfold:.0f} | {tenfold / once:.1f} |"
        )


if __name__ == "__main__":
    main()
