"""What make_tiny_families.py does for Qwen4.

Its indexer ranks up to a hundred blocks for each token, so in a random text some token always comes
near a tie, which any rounding can flip. The text is therefore drawn again wherever that happens.
"""

from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from tiny_mixtures import DAMPING_BITS, EXPERTS
from transformers.models.qwen4_exp import modeling_qwen4_exp

NAME = "qwen4"
# The least gap between the last block chosen and the first one passed over, as a share of the best score.
LEAST_MARGIN = 0.01
# The end of text cuts an n-gram's history: in a prompt, at the end of a step, and in decoding.
ENDS_OF_TEXT = [1, 50, 51, 299, 380]
# Newer converters join these matrices, which read the same input.
JOINED = {
    "hc_attn_down_inject": ["hc_attn_down", "hc_attn_inject"],
    "hc_ffn_down_inject": ["hc_ffn_down", "hc_ffn_inject"],
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
}


def separate_routes(model: Any) -> None:
    """Lets the ranking that tiny_mixtures.py puts in the stream pass the gates unchanged."""
    width = model.config.text_config.hidden_size
    for name, parameter in model.named_parameters():
        values = parameter.data.numpy()
        if name.endswith("mlp_hyper_connection.hc_norm.weight"):
            values.reshape(-1, width)[:, :EXPERTS] = 1
        elif name.endswith("mlp_hyper_connection.input_mix_weight_up.weight"):
            values.reshape(-1, width, values.shape[-1])[:, :EXPERTS] = 0
        elif name.endswith("ple.value_proj.weight"):
            values[:EXPERTS] = (values[:EXPERTS] / 2**DAMPING_BITS).astype(np.float16)
        elif name.endswith("self_attn.o_proj.weight"):
            # The logits must show which blocks were chosen.
            values[EXPERTS:] *= 4


def first_near_tie(model: Any, tokens: NDArray[np.uint32]) -> int | None:
    select = modeling_qwen4_exp.select_topk_indices
    positions: list[int] = []

    def watch(scores: torch.Tensor, budget: int, **options: Any) -> Any:
        best = scores[0].sort(descending=True).values
        if best.shape[-1] > budget:
            gaps = best[:, budget - 1] - best[:, budget]
            positions.extend(torch.where(gaps <= LEAST_MARGIN * best[:, 0])[0].tolist())
        return select(scores, budget, **options)

    with (
        mock.patch.object(modeling_qwen4_exp, "select_topk_indices", watch),
        torch.no_grad(),
    ):
        model(torch.tensor(tokens[None].astype(np.int64)))
    return min(positions, default=None)


def clear_text(model: Any, given: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A text like the given one, in which the indexer has no near tie."""
    rng = np.random.default_rng(3)
    tokens = given.copy()
    tokens[ENDS_OF_TEXT] = model.config.text_config.eos_token_id
    for end in [*range(16, len(tokens), 16), len(tokens)]:
        while (position := first_near_tie(model, tokens[:end])) is not None:
            tokens[position - (position in ENDS_OF_TEXT)] = rng.choice(given)
    return tokens


def join_first_layer(path: Path) -> None:
    """Rewrites a GGUF so that it has both layouts of the matrices in JOINED."""
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    for joined, parts in JOINED.items():
        matrices = [tensors.pop(f"blk.0.{part}.weight") for part in parts]
        tensors[f"blk.0.{joined}.weight"] = np.concatenate(matrices)
    writer = gguf.GGUFWriter(path, "qwen4exp")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    del reader
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
