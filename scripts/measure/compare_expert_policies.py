"""Compares policies for which experts a card holds, on the routing of a real mixture.

    pip install torch transformers numpy
    python scripts/measure/compare_expert_policies.py GRANITE_FOLDER TEXT... [--tokens N]

The model reads the start of each text in turn, and each policy then sees its choices a token at a
time. A *hit* is a use of an expert that the card holds. An upload reads as much RAM as a miss does,
so what a policy saves is its hits less its uploads.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer

# As in crates/kvern-cuda/src/offload/residents.rs.
HALF_LIFE = 32
LEAD = 5.0

Choices = NDArray[np.int64]
# From one layer's `[tokens, used]` choices, its experts and the card's places, to hits and uploads.
Policy = Callable[[Choices, int, int], tuple[int, int]]


def routing(folder: str, texts: list[str], tokens: int) -> tuple[Choices, int]:
    """`[layers, tokens, used]` for every second layer, and the number of experts."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    found: list[list[Choices]] = []
    for layer in model.model.layers[::2]:
        found.append([])

        def record(_: Any, __: Any, result: Any, own: Any = found[-1]) -> None:
            own.append(result[2].numpy())

        layer.block_sparse_moe.router.register_forward_hook(record)
    for text in texts:
        ids = tokenizer(text[: 20 * tokens], return_tensors="pt").input_ids
        with torch.no_grad():
            model.model(ids[:, :tokens])
    return np.stack(
        [np.concatenate(it) for it in found]
    ), model.config.num_local_experts


def first(choices: Choices, experts: int, places: int) -> tuple[int, int]:
    return int((choices < places).sum()), 0


def commonest_at_first(choices: Choices, experts: int, places: int) -> tuple[int, int]:
    counts = np.bincount(choices[:1024].ravel(), minlength=experts)
    return int(np.isin(choices, np.argsort(-counts)[:places]).sum()), 0


def latest(choices: Choices, experts: int, places: int) -> tuple[int, int]:
    held, hits = list(range(places)), 0
    for chosen in choices.tolist():
        hits += len(set(chosen) & set(held))
        held = ([it for it in held if it not in chosen] + chosen)[-places:]
    return hits, choices.size - hits


def commonest_lately(half_life: float, lead: float) -> Policy:
    def policy(choices: Choices, experts: int, places: int) -> tuple[int, int]:
        uses, is_held = np.zeros(experts), np.arange(experts) < places
        hits = uploads = 0
        for chosen in choices:
            hits += int(is_held[chosen].sum())
            uses *= 0.5 ** (1 / half_life)
            uses[chosen] += 1
            best = np.where(is_held, -1, uses).argmax()
            worst = np.where(is_held, uses, np.inf).argmin()
            if uses[best] > uses[worst] + lead:
                is_held[best], is_held[worst] = True, False
                uploads += 1
        return hits, uploads

    return policy


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    arguments = parser.parse_args()
    texts = [path.read_text() for path in arguments.texts]
    layers, experts = routing(arguments.folder, texts, arguments.tokens)
    policies = {
        "fixed: the first": first,
        "fixed: the commonest in the first 1,024 tokens": commonest_at_first,
        "the latest used": latest,
        "kvern: the commonest lately": commonest_lately(HALF_LIFE, LEAD),
    }
    for places in [experts // 4, experts // 2]:
        for name, policy in policies.items():
            counts = np.sum([policy(it, experts, places) for it in layers], axis=0)
            hits, uploads = 100 * counts / layers.size
            print(
                f"{places} of {experts}, {name}: {hits:.1f}% hits, {uploads:.1f}% uploads"
            )


if __name__ == "__main__":
    main()
