"""Makes testdata/families: a tiny random model of each family, and the logits that another
implementation gives for it.

    pip install torch transformers sentencepiece protobuf LLAMA_CPP/gguf-py
    python scripts/models/make_tiny_families.py LLAMA_CPP FOLDER_OF_LIBLLAMA [FAMILY...]

transformers saves each model and gives its logits. llama.cpp's own converter makes the GGUF, and
llama.cpp must then agree with those logits. For QRWKV6 and Spark, llama.cpp alone gives them. It is
not asked about Qwen4, for which it warns against itself. With no family named, it makes them all.
"""

import copy
import math
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import make_tiny_llama as llama
import numpy as np
import random_qrwkv
import tiny_mixtures
import tiny_qwen4
import tiny_spark
import torch
import transformers
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tiny_settings import CONVERTER_FLAGS, FAMILIES, QRWKV_SHAPES
from tiny_tokenizers import write_tokenizer

SCRIPTS = Path(__file__).resolve().parent
OUT = SCRIPTS.parent / "testdata" / "families"
# Three pages and a part. Any few logits depend on the whole of the last hidden state.
POSITIONS, KEPT_LOGITS = 420, 32
# llama.cpp rounds activations to F16 for F16 weights.
SECOND_OPINION_ERROR = 3e-3
# For MXFP4 weights it rounds them to 8 bits.
SECOND_OPINION_ERROR_MXFP4 = 2e-2


def has_norms_less_one(family: str) -> bool:
    return family in ("gemma3", "qwen35", "qwen35moe", "qwen4", "muse-glimmer")


def random_values(
    name: str, shape: tuple[int, ...], family: str, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Norms and biases are far from 1 and 0, and attention is far from uniform."""
    if name.endswith("A_log"):
        return np.linspace(-5, 1, shape[0])
    if "ngram_embedding" in name:
        return rng.normal(0, 1, shape)
    if "embed_tokens" in name and not family.startswith("gemma"):
        return rng.normal(0, 1, shape)
    if name.endswith("sinks"):
        return np.linspace(3, 6, shape[0])
    if name.endswith("bias"):
        return rng.normal(0, 0.5, shape)
    if len(shape) == 1:
        is_stored_whole = "linear_attn" in name or (
            family == "muse-glimmer" and "layernorm" not in name
        )
        is_stored_less_one = has_norms_less_one(family) and not is_stored_whole
        # Gemma 4 leaves the scale of its scores to these weights.
        if family.startswith("gemma4") and "q_norm" in name:
            return rng.integers(150, 400, shape) / 256 / math.sqrt(shape[0])
        # Few enough bits that the converter can add the 1 in F16.
        return rng.integers(150, 400, shape) / 256 - is_stored_less_one
    gain = 1.4 if "q_proj" in name or "k_proj" in name else 1.0
    return rng.normal(0, gain / np.sqrt(shape[-1]), shape)


def make_model(family: str, changes: dict[str, Any]) -> Any:
    class_name, settings = FAMILIES[family]
    settings = copy.deepcopy(settings | changes)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**settings)).eval()
    rng = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        values = random_values(name, tuple(parameter.shape), family, rng)
        parameter.data = torch.from_numpy(values.astype(np.float16).astype(np.float32))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(rng.integers(150, 400) / 256)
    if any("experts" in name for name, _ in model.named_parameters()):
        tiny_mixtures.separate_routes(model, has_norms_less_one(family), rng)
    if family == tiny_qwen4.NAME:
        tiny_qwen4.separate_routes(model)
    return model


def transformers_logits(model: Any, tokens: NDArray[np.uint32]) -> NDArray[np.float32]:
    margins = tiny_mixtures.watch_margins(model)
    with torch.no_grad():
        logits = model(torch.tensor(tokens[None].astype(np.int64))).logits[0]
    if margins:
        print(f"the narrowest margin of a router is {min(margins):.2f}")
        if min(margins) < tiny_mixtures.LEAST_MARGIN:
            raise ValueError("a router comes too near a tie")
    return np.asarray(logits.numpy(), np.float32)


def convert(llama_cpp: Path, family: str) -> None:
    """Runs llama.cpp's converter, telling it what it could not know of so small a model."""
    sys.path.insert(0, str(llama_cpp))
    import conversion.base

    text_model = conversion.base.TextModel
    prepare_metadata = text_model.prepare_metadata

    def with_pattern(self: Any, vocab_only: bool) -> None:
        if family == tiny_qwen4.NAME:
            # transformers renames these layers, and the converter knows only the makers' name.
            self.hparams["layer_types"] = [
                kind.replace("indexed", "full") for kind in self.hparams["layer_types"]
            ]
        prepare_metadata(self, vocab_only)
        if family == "gemma3":
            self.gguf_writer.add_sliding_window_pattern(2)

    pre_tokenizer = "gpt-4o" if family == "gpt-oss" else "llama-bpe"
    folder = OUT / family
    arguments = [
        "",
        str(folder / "hf"),
        "--outtype",
        "f16",
        "--outfile",
        str(folder / "model.gguf"),
    ]
    arguments += ["--model-name", f"tiny-{family}", *CONVERTER_FLAGS.get(family, [])]
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.object(text_model, "prepare_metadata", with_pattern),
        mock.patch.object(text_model, "get_vocab_base_pre", return_value=pre_tokenizer),
    ):
        runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


def llama_cpp_logits(
    runner: Path, model: Path, tokens: NDArray[np.uint32]
) -> NDArray[np.float32]:
    command = [str(runner), str(model), *map(str, tokens)]
    result = subprocess.run(command, capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError(result.stderr.decode(errors="replace")[-2000:])
    return np.frombuffer(result.stdout, np.float32).reshape(len(tokens), -1)


def write_expected(
    family: str,
    tokens: NDArray[np.uint32],
    logits: NDArray[np.float32],
    sample: tuple[str, list[int]] | None = None,
) -> None:
    tensors = {"tokens": tokens, "logits": logits[:, :KEPT_LOGITS].copy()}
    metadata = None
    if sample:
        text, ids = sample
        tensors["sample"] = np.array(ids, np.uint32)
        metadata = {"sample": text}
    save_file(tensors, OUT / family / "expected.safetensors", metadata)


def make_family(
    family: str, tokens: NDArray[np.uint32], llama_cpp: Path, runner: Path
) -> None:
    model = make_model(family, {})
    folder = OUT / family / "hf"
    packed = {}
    if family == "gpt-oss":
        packed = tiny_mixtures.use_mxfp4(model, np.random.default_rng(2))
    if family == tiny_qwen4.NAME:
        tokens = tiny_qwen4.clear_text(model, tokens)
    logits = transformers_logits(model, tokens)
    wanted_opinion, bound = logits, SECOND_OPINION_ERROR
    if family == "gpt-oss":
        # llama.cpp always rounds the ends of YaRN's ramp.
        rope = model.config.rope_parameters | {"truncate": True}
        rounding = make_model(family, {"rope_parameters": rope})
        rounding.load_state_dict(model.state_dict())
        wanted_opinion = transformers_logits(rounding, tokens)
        bound = SECOND_OPINION_ERROR_MXFP4

    for name, parameter in model.named_parameters():
        if not name.endswith("A_log"):
            parameter.data = parameter.data.half()
    model.save_pretrained(folder)
    if packed:
        shutil.copytree(folder, folder.with_name("hf-unpacked"))
        tiny_mixtures.store_mxfp4(folder, packed)
    sample = write_tokenizer(family, folder)
    convert(llama_cpp, family)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    write_expected(family, tokens, logits, sample)
    if family == tiny_qwen4.NAME:
        tiny_qwen4.join_first_layer(OUT / family / "model.gguf")
        return

    opinion = llama_cpp_logits(runner, OUT / family / "model.gguf", tokens)
    error = np.linalg.norm(opinion - wanted_opinion) / np.linalg.norm(wanted_opinion)
    print(f"{family}: llama.cpp is {error:.1e} from transformers")
    if not error <= bound:
        raise ValueError(f"llama.cpp and transformers disagree on {family}")


def main(llama_cpp: Path, libraries: Path, names: list[str], scratch: Path) -> None:
    runner = scratch / "llama_cpp_logits"
    includes = [f"-I{llama_cpp / folder}" for folder in ["include", "ggml/include"]]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    subprocess.run(
        ["cc", SCRIPTS / "llama_cpp_logits.c", "-o", runner, *includes, *linking],
        check=True,
    )
    for name in names:
        shutil.rmtree(OUT / name, ignore_errors=True)
    # With a tied output, a token's own logit is large and says little. None of those is kept.
    tokens = np.random.default_rng(1).integers(
        KEPT_LOGITS, llama.VOCAB, POSITIONS, np.uint32
    )

    for family in names:
        if family in FAMILIES:
            make_family(family, tokens, llama_cpp, runner)

    if tiny_spark.NAME in names:
        folder = OUT / tiny_spark.NAME
        folder.mkdir()
        tiny_spark.write(folder / "model.gguf", np.float16)
        tiny_spark.write(scratch / "exact.gguf", np.float32)
        logits = llama_cpp_logits(runner, scratch / "exact.gguf", tokens)
        write_expected(tiny_spark.NAME, tokens, logits)

    for family, shape in QRWKV_SHAPES.items():
        tokens = KEPT_LOGITS + tokens % (shape.vocab - KEPT_LOGITS)
        if family not in names:
            continue
        (OUT / family).mkdir()
        random_qrwkv.write(OUT / family / "model.gguf", shape)
        # The same values in F32, with which llama.cpp rounds nothing.
        random_qrwkv.write(scratch / "exact.gguf", shape, np.float32)
        write_expected(
            family, tokens, llama_cpp_logits(runner, scratch / "exact.gguf", tokens)
        )


if __name__ == "__main__":
    known = [*FAMILIES, tiny_spark.NAME, *QRWKV_SHAPES]
    chosen = sys.argv[3:] or known
    if len(sys.argv) < 3 or not set(chosen) <= set(known):
        sys.exit(f"{__doc__}\nThe families are {', '.join(known)}.")
    with tempfile.TemporaryDirectory() as temporary:
        main(
            Path(sys.argv[1]).resolve(),
            Path(sys.argv[2]).resolve(),
            chosen,
            Path(temporary),
        )
