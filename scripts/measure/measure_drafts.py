"""Measures what drafts gain, through the server, in generated tokens a second.

    python scripts/measure/measure_drafts.py KVERN MODEL [--llama-server PATH] [-- SERVER_FLAGS]
    python scripts/measure/measure_drafts.py KVERN MODEL --synthetic 0,130048 [-- SERVER_FLAGS]
    python scripts/measure/measure_drafts.py KVERN MODEL --prose-in-turns [-- SERVER_FLAGS]

The first has a real model copy a passage, edit a file and write prose, greedily, with no drafts and
with the default ones. kvern's two texts must be the same. llama-server runs with no drafts, and with
each of its look-ups.

The second is for a random model with an MTP block, at some depths. Three tokens are drafted and
accepted at random, for a mean of three tokens from a step, so its figures are synthetic.

The third finds what drafts cost where they cannot help, which is less than a shared machine's noise.
So two servers take turns at one short story after another, and it gives the median of their ratios.
"""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from servers import Server, serve

SCRIPTS = Path(__file__).resolve().parent
NO_DRAFTS = ["--spec-type", "none"]
SYNTHETIC = ["--spec-type", "draft-mtp", "--spec-synth-len", "3"]
LLAMA_LOOKUPS = ["ngram-simple", "ngram-mod"]


def tasks() -> dict[str, str]:
    passage = (SCRIPTS.parents[1] / "LICENSE-MIT").read_text()
    source = (SCRIPTS / "servers.py").read_text()
    source = source[source.index("@dataclass") : source.index("@contextmanager\ndef")]
    return {
        "copy": f"Repeat this text exactly, and say nothing else:\n\n{passage}",
        "edit": "Rename the variable `link` to `connection` and the method `text` to `fetch` in this "
        f"code. Answer with the whole code.\n\n```python\n{source}```",
        "prose": "Write a story about a lighthouse keeper who finds something strange.",
    }


def answer(server: Server, prompt: str, tokens: int) -> tuple[str, dict[str, Any]]:
    reply = server.call(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": prompt}],
        chat_template_kwargs={"enable_thinking": False},
        temperature=0,
        max_tokens=tokens,
    )
    return reply["choices"][0]["message"]["content"], reply["timings"]


def describe(timings: list[dict[str, Any]]) -> str:
    speed = statistics.median(it["predicted_per_second"] for it in timings)
    drafted, accepted = (
        sum(it.get(name, 0) for it in timings)
        for name in ["draft_n", "draft_n_accepted"]
    )
    return f"{speed:.1f}, with {accepted} of {drafted} drafted tokens accepted"


def real_texts(arguments: argparse.Namespace, kvern: list[str]) -> None:
    commands = {"kvern, no drafts": [*kvern, *NO_DRAFTS], "kvern": kvern}
    if arguments.llama_server:
        peer = [arguments.llama_server, *kvern[2:]]
        commands["llama-server, no drafts"] = peer
        for lookup in LLAMA_LOOKUPS:
            commands[f"llama-server, {lookup}"] = [*peer, "--spec-type", lookup]
    results: dict[tuple[str, str], list[tuple[str, dict[str, Any]]]] = {}
    # Each round has new servers, since llama-server would draft from its last answer to the same task.
    for _ in range(arguments.rounds):
        for name, command in commands.items():
            with serve(command) as server:
                for task, prompt in tasks().items():
                    result = answer(server, prompt, arguments.tokens)
                    results.setdefault((task, name), []).append(result)
    for task in tasks():
        for name in commands:
            print(f"{task}, {name}: {describe([it for _, it in results[task, name]])}")
        if results[task, "kvern"][0][0] != results[task, "kvern, no drafts"][0][0]:
            sys.exit(f"drafts changed kvern's text for {task}")


def prose_in_turns(arguments: argparse.Namespace, kvern: list[str]) -> None:
    with serve([*kvern, *NO_DRAFTS]) as plain, serve(kvern) as drafting:
        ratios, drafted = [], []
        for index in range(arguments.rounds):
            prompt = f"Write a story about a village of {index + 20} houses."
            # Each goes first in every other round.
            order = [plain, drafting] if index % 2 else [drafting, plain]
            timings = {it.port: answer(it, prompt, arguments.tokens)[1] for it in order}
            without, with_drafts = timings[plain.port], timings[drafting.port]
            ratios.append(without["predicted_ms"] / with_drafts["predicted_ms"])
            drafted.append(with_drafts)
    print(f"kvern: {describe(drafted)}")
    print(f"over no drafts: {statistics.median(ratios):.3f}")


def synthetic(arguments: argparse.Namespace, kvern: list[str], folder: str) -> None:
    """A deep prompt is computed once, and the second server restores it."""
    depths = [int(depth) for depth in arguments.synthetic.split(",")]
    draw = random.Random(0)
    ids = [draw.randrange(300, 30000) for _ in range(max(depths) + 32)]
    context = len(ids) + arguments.tokens + 128
    kvern = [*kvern, "-c", str(context), "--slot-save-path", folder]
    for name, flags in [("no drafts", NO_DRAFTS), ("synthetic MTP", SYNTHETIC)]:
        with serve([*kvern, *flags]) as server:
            for depth in depths:
                if flags is SYNTHETIC:
                    server.call("/slots/0?action=restore", filename=str(depth))
                request = {"prompt": ids[: depth + 32], "ignore_eos": True}
                timings = [
                    server.call("/completion", n_predict=arguments.tokens, **request)[
                        "timings"
                    ]
                    for _ in range(arguments.rounds)
                ]
                print(f"depth {depth}, {name}: {describe(timings)}", flush=True)
                if flags is NO_DRAFTS:
                    server.call("/slots/0?action=save", filename=str(depth))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kvern", help="the binary")
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for every server")
    parser.add_argument("--llama-server")
    parser.add_argument("--synthetic", metavar="DEPTHS")
    parser.add_argument("--prose-in-turns", action="store_true")
    parser.add_argument("--rounds", type=int, default=3, help="whose median is given")
    parser.add_argument("--tokens", type=int, default=200, help="to generate")
    arguments = parser.parse_intermixed_args()
    kvern = [
        arguments.kvern,
        "serve",
        "-m",
        arguments.model,
        "-np",
        "1",
        *arguments.flags,
    ]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.synthetic:
            synthetic(arguments, kvern, folder)
        elif arguments.prose_in_turns:
            prose_in_turns(arguments, kvern)
        else:
            real_texts(arguments, kvern)


if __name__ == "__main__":
    main()
