"""Makes testdata/families/NAME/mtp: a random MTP block for the tiny Qwens, and its logits.

    python scripts/models/make_tiny_mtp.py LLAMA_CPP FOLDER_OF_LIBLLAMA

It needs what make_tiny_families.py does, and that script's output. llama.cpp converts and runs
Qwen3.5's blocks. It has none for Qwen4, whose logits come from transformers.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import make_tiny_families as families
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from tiny_mixtures import EXPERTS
from transformers.modeling_layers import MtpModel

# From this position on, the block reads its own hidden states.
CHAIN_START, POSITIONS = 200, 203
Tensors = dict[str, NDArray[Any]]


def random_block(family: str, model: Tensors, config: dict[str, Any]) -> Tensors:
    """Its layer is the model's last with attention, but for the queries."""
    rng = np.random.default_rng(3)
    width, streams = config["hidden_size"], config.get("hc_count", 1)
    last = max(
        i for i, kind in enumerate(config["layer_types"]) if "linear" not in kind
    )
    block = {
        re.sub(rf".*layers\.{last}\.", "mtp.layers.0.", name): values
        for name, values in model.items()
        if f"layers.{last}." in name and ".ple." not in name
    }
    queries = "mtp.layers.0.self_attn.q_proj.weight"
    shapes = {
        queries: block[queries].shape,
        "mtp.pre_fc_norm_embedding.weight": (width,),
        "mtp.pre_fc_norm_hidden.weight": (streams * width,),
    }
    if streams == 1:
        shapes |= {"mtp.fc.weight": (width, 2 * width), "mtp.norm.weight": (width,)}
    else:
        shapes |= {
            f"mtp.fc_{it}.weight": (width, width) for it in ["embedding", "hidden"]
        }
        shapes |= {
            re.sub(r".*(?=hyper_connection_mixer)", "mtp.", name, count=1): values.shape
            for name, values in model.items()
            if "hyper_connection_mixer" in name
        }
    for name, shape in shapes.items():
        block[name] = families.random_values(name, shape, family, rng).astype(
            np.float16
        )
    if "num_experts" in config:
        # The embedding's first values rank the experts, and must reach the router unmixed.
        block["mtp.pre_fc_norm_embedding.weight"][:EXPERTS] = 0
        for name in [it for it in block if it.startswith("mtp.fc")]:
            block[name][:EXPERTS] = 0
            if "hidden" not in name:
                block[name][range(EXPERTS), range(EXPERTS)] = 4
    if streams > 1:
        fuse_experts(block)
    return block


def fuse_experts(block: Tensors) -> None:
    """As Qwen4's own files have them, and as transformers needs them in this block."""
    prefix = "mtp.layers.0.mlp.experts"
    gate, up, down = (
        np.stack([block.pop(f"{prefix}.{i}.{it}_proj.weight") for i in range(EXPERTS)])
        for it in ["gate", "up", "down"]
    )
    block[f"{prefix}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
    block[f"{prefix}.down_proj"] = down


def convert(llama_cpp: Path, family: str, folder: Path, flags: list[str]) -> Path:
    with (
        mock.patch.object(families, "OUT", folder),
        mock.patch.object(families, "CONVERTER_FLAGS", {family: flags}),
    ):
        families.convert(llama_cpp, family)
    return folder / family / "model.gguf"


def transformers_logits(
    folder: Path, block: Tensors, tokens: list[int]
) -> NDArray[Any]:
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32
    )
    model.config.text_config.num_mtp_layers = 1
    model.config.text_config.mtp_layer_types = ["indexed_attention"]
    # It takes its kind of norm from the last layer, which must therefore have attention.
    decoder = model.get_decoder()
    attending = [layer for layer in decoder.layers if hasattr(layer, "self_attn")]
    with mock.patch.dict(decoder._modules, layers=torch.nn.ModuleList(attending)):
        mtp = MtpModel.from_pretrained(model).float()
    seen: list[torch.Tensor] = []
    for layer in [decoder.layers[-1], mtp.layers[0].mtp_block]:
        layer.register_forward_hook(lambda _layer, _inputs, output: seen.append(output))
    ids = torch.tensor([tokens])
    with torch.no_grad():
        model(ids)
        previous = seen[-1].roll(1, dims=1)
        previous[:, 0] = 0
        # Each round puts one more of the block's own hidden states in place.
        for position in range(CHAIN_START, POSITIONS):
            hidden = mtp.forward_layer(
                0, previous, torch.arange(POSITIONS)[None], None, input_ids=ids
            )
            previous[:, position + 1 : position + 2] = seen[-1][
                :, position : position + 1
            ]
        return np.asarray(mtp.shared_head(hidden)[0].numpy())


def make(family: str, llama_cpp: Path, runner: Path, scratch: Path) -> None:
    source, out = families.OUT / family, families.OUT / family / "mtp"
    folder = Path(shutil.copytree(source / "hf", scratch / family / "hf"))
    config = json.loads((folder / "config.json").read_text())
    text_config = config.get("text_config", config)
    model = load_file(folder / "model.safetensors")
    block = random_block(family, model, text_config)
    text_config["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model | block, folder / "model.safetensors", {"format": "pt"})

    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    save_file(block, out / "block.safetensors")
    tokens = load_file(source / "expected.safetensors")["tokens"][:POSITIONS]
    if family == "qwen4":
        logits = transformers_logits(folder, block, tokens.tolist())
    else:
        whole = convert(llama_cpp, family, scratch, [])
        command = [str(it) for it in [runner, whole, CHAIN_START, *tokens]]
        printed = subprocess.run(command, capture_output=True, check=True).stdout
        logits = np.frombuffer(printed, np.float32).reshape(POSITIONS, -1)
        # One family has its block in its own file, and the other in a file beside it.
        if family == "qwen35":
            shutil.copy(whole, out / "model.gguf")
        else:
            shutil.copy(
                convert(llama_cpp, family, scratch, ["--mtp"]), out / "mtp-model.gguf"
            )
    expected = {"tokens": tokens, "logits": logits[:, : families.KEPT_LOGITS].copy()}
    save_file(expected, out / "expected.safetensors")


def main(llama_cpp: Path, libraries: Path, scratch: Path) -> None:
    runner = scratch / "llama_cpp_mtp_logits"
    includes = [f"-I{llama_cpp / it}" for it in ["include", "src", "ggml/include"]]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    source = families.SCRIPTS / "llama_cpp_mtp_logits.cpp"
    subprocess.run(["c++", source, "-o", runner, *includes, *linking], check=True)
    for family in ["qwen4", "qwen35moe", "qwen35"]:
        make(family, llama_cpp, runner, scratch)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), Path(temporary))
