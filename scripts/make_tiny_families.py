"""Makes testdata/families: a tiny random model of each family, and the logits that another
implementation gives for it.

    pip install torch transformers sentencepiece protobuf LLAMA_CPP/gguf-py
    python scripts/make_tiny_families.py LLAMA_CPP FOLDER_OF_LIBLLAMA

transformers saves each model and gives its logits. llama.cpp's own converter makes the GGUF, and
llama.cpp must then agree with those logits. For QRWKV6, llama.cpp alone gives them.
"""

import io
import json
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
import sentencepiece
import torch
import transformers
from numpy.typing import NDArray
from safetensors.numpy import save_file

SCRIPTS = Path(__file__).resolve().parent
OUT = SCRIPTS.parent / "testdata" / "families"
# Three pages and a part. Any few logits depend on the whole of the last hidden state.
POSITIONS, KEPT_LOGITS = 420, 32
# llama.cpp rounds activations to F16 for F16 weights.
SECOND_OPINION_ERROR = 3e-3
# As in real models, there are spare rows, where transformers may add tokens of its own.
VOCAB, GEMMA_VOCAB = llama.VOCAB + 16, 384

COMMON = {
    "vocab_size": VOCAB,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
GEMMA_TEXT = COMMON | {
    "vocab_size": GEMMA_VOCAB,
    "hidden_size": 32,
    "head_dim": 256,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 100,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
    },
}
QWEN35_TEXT = COMMON | {
    "hidden_size": 32,
    "head_dim": 128,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}

# By folder: the class in transformers, and its settings. Two are saved as their makers save them,
# with a part for images.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": (
        "MistralForCausalLM",
        COMMON
        | {
            "hidden_size": 32,
            "head_dim": 64,
            "sliding_window": None,
            "tie_word_embeddings": False,
        },
    ),
    "qwen2": ("Qwen2ForCausalLM", COMMON | {"hidden_size": 128, "rope_theta": 1e6}),
    "qwen3": ("Qwen3ForCausalLM", COMMON | {"hidden_size": 32, "head_dim": 128}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GEMMA_TEXT,
            "vision_config": VISION
            | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4},
            "mm_tokens_per_image": 1,
        },
    ),
    "qwen35": (
        "Qwen3_5ForConditionalGeneration",
        {
            "text_config": QWEN35_TEXT,
            "vision_config": VISION
            | {
                "depth": 1,
                "num_heads": 1,
                "out_hidden_size": 32,
                "num_position_embeddings": 4,
            },
            "tie_word_embeddings": True,
        },
    ),
}
QRWKV_SHAPES = {
    "rwkv6qwen2": random_qrwkv.Shape(2, 2, 1, 64, 32, 64, 8, 16),
    # A head size that no GPU kernel takes, and enough heads to show which share their keys.
    "rwkv6qwen2-16": random_qrwkv.Shape(2, 4, 2, 16, 32, 64, 4, 8),
}

GEMMA_SPECIAL = [
    "<pad>",
    "<eos>",
    "<bos>",
    "<unk>",
    "<mask>",
    "<start_of_turn>",
    "<end_of_turn>",
]
# Gemma's vocabulary has runs of spaces and of newlines as tokens that match whole.
GEMMA_WHOLE = ["\n", "\n\n", "▁▁", "▁▁▁▁", "<b>"]
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>{{ message.role }}\n"
    "{{ message.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
GEMMA_SAMPLE = llama.TEXT + "  if x:\n\n\n       <b>the stone</b>\t🙂 "


def random_values(
    name: str, shape: tuple[int, ...], family: str, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Norms and biases are far from 1 and 0, and attention is far from uniform."""
    if name.endswith("A_log"):
        return np.linspace(-5, 1, shape[0])
    if "embed_tokens" in name and family != "gemma3":
        return rng.normal(0, 1, shape)
    if name.endswith("bias"):
        return rng.normal(0, 0.5, shape)
    if len(shape) == 1:
        is_stored_less_one = (
            family in ("gemma3", "qwen35") and "linear_attn" not in name
        )
        # Few enough bits that the converter can add the 1 in F16.
        return rng.integers(150, 400, shape) / 256 - is_stored_less_one
    gain = 1.4 if "q_proj" in name or "k_proj" in name else 1.0
    return rng.normal(0, gain / np.sqrt(shape[-1]), shape)


def make_model(family: str) -> Any:
    class_name, settings = FAMILIES[family]
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**settings)).eval()
    rng = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        values = random_values(name, tuple(parameter.shape), family, rng)
        parameter.data = torch.from_numpy(values.astype(np.float16).astype(np.float32))
    return model


def write_byte_level_tokenizer(folder: Path) -> None:
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        shutil.copy(llama.OUT / "hf" / name, folder)


def write_sentencepiece_tokenizer(folder: Path) -> list[int]:
    """Trains one with Gemma's settings. Returns SentencePiece's own ids for the sample."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(llama.TEXT.splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=GEMMA_VOCAB,
        byte_fallback=True,
        split_digits=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=GEMMA_SPECIAL[4:] + GEMMA_WHOLE,
        **{f"{role}_id": i for i, role in enumerate(["pad", "eos", "bos", "unk"])},
        eos_piece="<eos>",
        bos_piece="<bos>",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    tokenizer = transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": GEMMA_SPECIAL[5:]})
    tokenizer.chat_template = GEMMA_TEMPLATE
    tokenizer.save_pretrained(folder)
    # The converter takes the kinds of tokens from here, where Google's files list them.
    config = json.loads((folder / "tokenizer_config.json").read_text())
    del config["vocab_file"]
    config["added_tokens_decoder"] = {
        str(i): {"content": token, "special": token in GEMMA_SPECIAL}
        for i, token in enumerate(GEMMA_SPECIAL + GEMMA_WHOLE)
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
    processor = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    return list(processor.encode(GEMMA_SAMPLE))


def convert(llama_cpp: Path, family: str) -> None:
    """Runs llama.cpp's converter, telling it what it could not know of so small a model."""
    sys.path.insert(0, str(llama_cpp))
    import conversion.base

    text_model = conversion.base.TextModel
    prepare_metadata = text_model.prepare_metadata

    def with_pattern(self: Any, vocab_only: bool) -> None:
        prepare_metadata(self, vocab_only)
        if family == "gemma3":
            self.gguf_writer.add_sliding_window_pattern(2)

    folder = OUT / family
    arguments = [
        "",
        str(folder / "hf"),
        "--outtype",
        "f16",
        "--outfile",
        str(folder / "model.gguf"),
    ]
    arguments += ["--model-name", f"tiny-{family}"] + ["--no-mtp"] * (
        family == "qwen35"
    )
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.object(text_model, "prepare_metadata", with_pattern),
        mock.patch.object(text_model, "get_vocab_base_pre", return_value="llama-bpe"),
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
    sample: list[int],
) -> None:
    tensors = {"tokens": tokens, "logits": logits[:, :KEPT_LOGITS].copy()}
    if sample:
        tensors["sample"] = np.array(sample, np.uint32)
    metadata = {"sample": GEMMA_SAMPLE} if sample else None
    save_file(tensors, OUT / family / "expected.safetensors", metadata)


def main(llama_cpp: Path, libraries: Path, scratch: Path) -> None:
    runner = scratch / "llama_cpp_logits"
    includes = [f"-I{llama_cpp / folder}" for folder in ["include", "ggml/include"]]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    subprocess.run(
        ["cc", SCRIPTS / "llama_cpp_logits.c", "-o", runner, *includes, *linking],
        check=True,
    )
    shutil.rmtree(OUT, ignore_errors=True)
    # With a tied output, a token's own logit is large and says little. None of those is kept.
    tokens = np.random.default_rng(1).integers(
        KEPT_LOGITS, llama.VOCAB, POSITIONS, np.uint32
    )

    for family in FAMILIES:
        model, folder = make_model(family), OUT / family / "hf"
        with torch.no_grad():
            logits = (
                model(torch.tensor(tokens[None].astype(np.int64))).logits[0].numpy()
            )
        for name, parameter in model.named_parameters():
            if not name.endswith("A_log"):
                parameter.data = parameter.data.half()
        model.save_pretrained(folder)
        sample = []
        if family == "gemma3":
            sample = write_sentencepiece_tokenizer(folder)
        else:
            write_byte_level_tokenizer(folder)
        convert(llama_cpp, family)
        (folder / "tokenizer.model").unlink(missing_ok=True)
        write_expected(family, tokens, logits, sample)

        opinion = llama_cpp_logits(runner, OUT / family / "model.gguf", tokens)
        error = np.linalg.norm(opinion - logits) / np.linalg.norm(logits)
        print(f"{family}: llama.cpp is {error:.1e} from transformers")
        if not error <= SECOND_OPINION_ERROR:
            raise ValueError(f"llama.cpp and transformers disagree on {family}")

    for family, shape in QRWKV_SHAPES.items():
        (OUT / family).mkdir()
        tokens = KEPT_LOGITS + tokens % (shape.vocab - KEPT_LOGITS)
        random_qrwkv.write(OUT / family / "model.gguf", shape)
        # The same values in F32, with which llama.cpp rounds nothing.
        random_qrwkv.write(scratch / "exact.gguf", shape, np.float32)
        write_expected(
            family, tokens, llama_cpp_logits(runner, scratch / "exact.gguf", tokens), []
        )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), Path(temporary))
