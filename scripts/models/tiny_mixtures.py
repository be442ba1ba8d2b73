"""What make_tiny_families.py does to a random model that has experts.

With a random router, some of a few hundred tokens always come near a tie, which any rounding can
flip. So the first values of the stream carry a ranking that each token has from its embedding.
Blocks write little there, and each layer's router reads those values in an order of its own.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

EXPERTS = 5
RANKING = np.linspace(-2, 2, EXPERTS)
# How much less blocks write to the ranking than to the rest: a power of two, for MXFP4's sake.
DAMPING_BITS = 6
# The least gap between the logits of the last expert chosen and the first one passed over.
LEAST_MARGIN = 0.1
ROUTERS = ("router.weight", "mlp.gate.weight")
# Gemma 4's router has a norm of its own, and its blocks end in norms, which then do the writing.
GEMMA_ROUTER = "router.proj.weight"
GEMMA_WRITERS = ("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")
WRITERS = ("o_proj", "out_proj", "down_proj", "output_linear")


def separate_routes(model: Any, norm_offset: int, rng: np.random.Generator) -> None:
    parameters = dict(model.named_parameters())
    is_gemma = any(name.endswith(GEMMA_ROUTER) for name in parameters)
    for name, parameter in parameters.items():
        values = parameter.data.numpy()
        if "visual" in name:
            continue
        if "embed_tokens" in name:
            rankings = np.tile(RANKING, (len(values), 1))
            values[:, :EXPERTS] = rng.permuted(rankings, axis=1)
        elif name.endswith(ROUTERS):
            layer = name.rsplit(".", 3)[0]
            # Qwen4 has no such norm.
            stored = parameters.get(f"{layer}.post_attention_layernorm.weight")
            norm = np.zeros(EXPERTS) if stored is None else stored.data.numpy()
            values *= 0.03
            for expert, column in enumerate(rng.permutation(EXPERTS)):
                values[expert, column] = 1 / (norm[column] + norm_offset)
        elif name.endswith(GEMMA_ROUTER):
            norm = parameters[name.replace("proj.weight", "scale")].data.numpy()
            values *= 0.03
            for expert, column in enumerate(rng.permutation(EXPERTS)):
                values[expert, column] = np.sqrt(len(norm)) / norm[column]
        elif is_gemma:
            if name.endswith(GEMMA_WRITERS):
                values[:EXPERTS] /= 2**DAMPING_BITS
        elif name.endswith("router.bias"):
            values[:] = rng.permutation(RANKING) * 0.05
        elif any(writer in name for writer in WRITERS):
            rows = values if name.endswith("bias") else values.swapaxes(-1, -2)
            rows[..., :EXPERTS] /= 2**DAMPING_BITS
        values[:] = values.astype(np.float16)


def watch_margins(model: Any) -> list[float]:
    """A list that gains each router's narrowest margin whenever the model runs."""
    margins: list[float] = []

    def record(router: Any, inputs: Any, _outputs: Any) -> None:
        bias = getattr(router, "bias", None)
        logits = torch.nn.functional.linear(inputs[0], router.weight, bias)
        best = logits.topk(router.top_k + 1).values
        margins.append(float((best[..., -2] - best[..., -1]).min()))

    def record_gemma(_projection: Any, _inputs: Any, logits: Any) -> None:
        best = logits.topk(model.config.top_k_experts + 1).values
        margins.append(float((best[..., -2] - best[..., -1]).min()))

    for name, module in model.named_modules():
        if f"{name}.weight".endswith(GEMMA_ROUTER):
            module.register_forward_hook(record_gemma)
        elif f"{name}.weight".endswith(ROUTERS) and hasattr(module, "weight"):
            module.register_forward_hook(record)
    return margins


def use_mxfp4(model: Any, rng: np.random.Generator) -> dict[str, torch.Tensor]:
    """Gives gpt-oss's experts random blocks, as transformers decodes them. Returns the blocks."""
    packed = {}
    for name, parameter in model.named_parameters():
        if not name.endswith(("gate_up_proj", "down_proj")):
            continue
        experts, cols, rows = parameter.shape
        shape = (experts, rows, cols // 32)
        blocks = rng.integers(0, 256, (*shape, 16), np.uint8)
        if name.endswith("gate_up_proj"):
            # Products have a spread of about 5, so that many pass the gate's limit of 7.
            scales = rng.integers(123, 127, shape, np.uint8)
        else:
            scales = rng.integers(118, 121, shape, np.uint8)
            scales[:, :EXPERTS] -= DAMPING_BITS
        pair = torch.from_numpy(blocks), torch.from_numpy(scales)
        parameter.data = convert_moe_packed_tensors(*pair, dtype=torch.float32)
        packed[f"{name}_blocks"], packed[f"{name}_scales"] = pair
    return packed


def store_mxfp4(folder: Path, packed: dict[str, torch.Tensor]) -> None:
    """Replaces the experts in a saved model by their blocks, as in OpenAI's own files."""
    tensors = load_file(folder / "model.safetensors")
    kept = {name: t for name, t in tensors.items() if f"{name}_blocks" not in packed}
    save_file(kept | packed, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
