"""Compares the throughput of `kvern serve` and llama-server on the CPU, with 8 clients at once.

    python scripts/measure/compare_servers.py target/release/kvern llama.cpp/build/bin model.gguf -t 2

Each client sends a different prompt, which opens with a code word and ends by asking for it, and
takes a fixed number of greedy tokens. Throughput is all prompt and generated tokens over the time
from the first request to the last answer. Every round starts each server afresh, in the opposite
order to the round before, and a figure is the median of the rounds.

An answer is the client's own if it has that client's word and no other's. Once, off the clock,
kvern also gets each prompt alone and uncached, and the answers that are the same then are counted.

Prints a Markdown table, and exits with 1 if the target is missed or one of kvern's answers is not
the client's own, and with 2 if a run fails. The target is set for SmolLM2-360M Q8_0, 2 threads
and the default lengths.
"""

import argparse
import random
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from compare_llama_cpp import (
    LLAMA_CACHES,
    Contender,
    RunError,
    in_turn,
    positive,
    print_table,
    run_script,
)
from servers import Server, filler, serve

WORDS = [
    "falcon",
    "violin",
    "glacier",
    "pumpkin",
    "lantern",
    "dolphin",
    "cactus",
    "anchor",
]
TARGET = 1.5
KVERN = Contender("kvern", "kv4")


@dataclass(frozen=True)
class Round:
    seconds: float
    answers: list[str]

    def own_answers(self) -> int:
        return sum(
            [word for word in WORDS if word in answer.lower()] == [own]
            for own, answer in zip(WORDS, self.answers)
        )


def command(args: argparse.Namespace, contender: Contender) -> list[str]:
    if contender == KVERN:
        line = [args.kvern, "serve", "--device", "cpu"]
    else:
        line = [str(args.llama_bin / "llama-server"), "-fa", "on", "-ngl", "0"]
    # Room for every client at once, in the multiples of 256 that llama-server's slots come in.
    context = len(WORDS) * ((args.n_prompt + args.n_gen) // 256 + 1) * 256
    line += ["-m", str(args.model), "-t", str(args.threads)]
    line += ["-np", str(len(WORDS)), "-c", str(context)]
    return [*line, "-ctk", contender.cache, "-ctv", contender.cache]


def make_prompt(server: Server, word: str, length: int) -> list[int]:
    opening = f'"{word}" is the code word. Remember: the code word is "{word}".\n\n'
    head = server.tokenize(
        opening + filler(random.Random(word), length // 4), add_special=True
    )
    tail = server.tokenize('\n\nAs was said at the start, the code word is "')
    return head[: length - len(tail)] + tail


def ask(server: Server, prompt: list[int], n_gen: int) -> str:
    fields = {"temperature": 0, "ignore_eos": True, "cache_prompt": False}
    reply = server.call("/completion", prompt=prompt, n_predict=n_gen, **fields)
    work = reply["timings"]["prompt_n"], reply["tokens_predicted"]
    if work != (len(prompt), n_gen):
        raise RunError(
            f"asked for {len(prompt)} + {n_gen} tokens, and {work} were computed"
        )
    return str(reply["content"])


def ask_together(server: Server, prompts: list[list[int]], n_gen: int) -> Round:
    # Untimed, so that the weights are in memory and the kernels have run.
    ask(server, prompts[0][-32:], 4)
    with ThreadPoolExecutor(len(prompts)) as clients:
        start = time.perf_counter()
        answers = list(clients.map(lambda prompt: ask(server, prompt, n_gen), prompts))
        return Round(time.perf_counter() - start, answers)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, "(default: %(default)s)"
    add("kvern", help="the kvern binary")
    add("llama_bin", type=Path, help="the folder that holds llama-server")
    add("model", type=Path, help="a GGUF file")
    add("-t", "--threads", type=positive, default=2, help=default)
    add("--rounds", type=positive, default=3, help=default)
    add(
        "-p",
        "--n-prompt",
        type=positive,
        default=2000,
        help=f"for each client {default}",
    )
    add("-n", "--n-gen", type=positive, default=128, help=f"for each client {default}")
    add(
        "--llama-caches",
        nargs="+",
        choices=LLAMA_CACHES,
        default=["f16"],
        help="the caches to try llama-server with, of which the best counts (default: f16)",
    )
    args = parser.parse_args()
    if args.n_prompt < 64:
        parser.error("a prompt needs at least 64 tokens")
    return args


def main() -> int:
    args = parse_arguments()
    rivals = [Contender("llama-server", cache) for cache in args.llama_caches]
    rounds: dict[Contender, list[Round]] = defaultdict(list)
    with serve(command(args, KVERN)) as server:
        prompts = [make_prompt(server, word, args.n_prompt) for word in WORDS]
        alone = [ask(server, prompt, args.n_gen) for prompt in prompts]
    for round_index in range(args.rounds):
        for contender in in_turn([KVERN, *rivals], round_index):
            with serve(command(args, contender)) as server:
                done = ask_together(server, prompts, args.n_gen)
            rounds[contender].append(done)
            print(
                f"{contender.engine} {contender.cache}: {done.seconds:.1f} s",
                file=sys.stderr,
            )

    tokens, asked = len(WORDS) * (args.n_prompt + args.n_gen), len(WORDS) * args.rounds
    speeds, own, rows = {}, {}, []
    for contender, runs in rounds.items():
        samples = [tokens / run.seconds for run in runs]
        speeds[contender] = statistics.median(samples)
        own[contender] = sum(run.own_answers() for run in runs)
        cell = f"{speeds[contender]:.1f} ({min(samples):.1f} to {max(samples):.1f})"
        rows.append(
            [
                contender.engine,
                f"`{contender.cache}`",
                cell,
                f"{own[contender]} of {asked}",
            ]
        )
    print(
        f"{len(WORDS)} clients, each with {args.n_prompt:,} prompt tokens and {args.n_gen} "
        f"generated. Threads: {args.threads}. Rounds: {args.rounds}."
    )
    print_table(
        ["Server", "Cache", "Tokens a second (lowest to highest)", "Own answers"], rows
    )

    same = sum(a == b for run in rounds[KVERN] for a, b in zip(run.answers, alone))
    ratio = speeds[KVERN] / max(speeds[rival] for rival in rivals)
    print(f"\nkvern's answers that are the same as when asked alone: {same} of {asked}")
    print(
        f"Ratio: {ratio:.2f}×. Target: {TARGET}×, {'met' if ratio >= TARGET else 'MISSED'}."
    )
    return 0 if ratio >= TARGET and own[KVERN] == asked else 1


if __name__ == "__main__":
    run_script(main)
