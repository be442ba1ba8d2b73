"""Compares kvern's CPU speed with llama.cpp's, and kvern's published cache formats with its f16.

    python scripts/measure/compare_llama_cpp.py target/release/kvern llama.cpp/build/bin models/ -t 2

The models are one network with Q8_0, Q4_0 and Q4_K_M weights. Every round runs each contender
once, in the opposite order to the round before, and a figure is the median of all its samples.
Prints Markdown tables, and exits with 1 if a target is missed and with 2 if a run fails.

The targets are set for SmolLM2-360M, 2 threads and the default depth.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

WEIGHTS = ["Q8_0", "Q4_0", "Q4_K_M"]
LLAMA_CACHES = ["f16", "q8_0", "q4_0"]
PUBLISHED_CACHES = ["tbq3_0", "tbq4_0", "tbq3_k", "tbq4_k", "q4_polar"]
PREFILL_TOKENS = 512
# After the first round, a llama.cpp cache runs a test again only while it has this share of the
# best one's speed. That spares the hopeless ones their fills, which are the slowest.
CONTENDING_SHARE = 0.8


class RunError(Exception):
    """A model is missing, or an engine failed."""


@dataclass(frozen=True)
class Test:
    weights: str
    prefill: bool
    depth: int

    def __str__(self) -> str:
        return f"{self.weights} {'prefill' if self.prefill else 'decode'} at depth {self.depth:,}"


@dataclass(frozen=True)
class Contender:
    engine: str
    cache: str


class Bench:
    """Runs the engines, and keeps every sample in tokens a second."""

    def __init__(self, args: argparse.Namespace, models: dict[str, Path]) -> None:
        self.commands = {
            "kvern": [args.kvern, "bench", "--device", "cpu"],
            "llama.cpp": [str(args.llama_bin / "llama-bench"), "-fa", "1", "-ngl", "0"],
        }
        self.flags = [
            "-t",
            str(args.threads),
            "-r",
            str(args.repetitions),
            "-o",
            "json",
        ]
        self.decode_tokens: int = args.n_gen
        self.models = models
        self.samples: dict[tuple[Contender, Test], list[float]] = defaultdict(list)

    def run(self, contender: Contender, tests: Sequence[Test]) -> None:
        """Runs tests that share their weights and depth.

        llama-bench keeps the state of its last fill, and restores it while the depth and the cache
        types stay the same. So in both engines, one process fills once for all of these.
        """
        weights, depth = tests[0].weights, tests[0].depth
        line = [
            *self.commands[contender.engine],
            *self.flags,
            "-m",
            str(self.models[weights]),
        ]
        line += ["-ctk", contender.cache, "-ctv", contender.cache, "-d", str(depth)]
        line += [
            "-p",
            str(PREFILL_TOKENS if any(test.prefill for test in tests) else 0),
        ]
        line += [
            "-n",
            str(0 if all(test.prefill for test in tests) else self.decode_tokens),
        ]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RunError(
                f"this command failed: {shlex.join(line)}\n{done.stderr.rstrip()}"
            )
        for report in json.loads(done.stdout):
            test = Test(weights, report["n_prompt"] > 0, depth)
            self.samples[contender, test] += report["samples_ts"]
            speed = f"{report['avg_ts']:.1f} t/s"
            print(
                f"{test}, {contender.engine} {contender.cache}: {speed}",
                file=sys.stderr,
            )

    def speed(self, contender: Contender, test: Test) -> float:
        return statistics.median(self.samples[contender, test])

    def fastest(self, contenders: Iterable[Contender], test: Test) -> Contender:
        return max(contenders, key=lambda contender: self.speed(contender, test))

    def contends(
        self, contender: Contender, rivals: Iterable[Contender], test: Test
    ) -> bool:
        best = self.speed(self.fastest(rivals, test), test)
        return self.speed(contender, test) >= CONTENDING_SHARE * best

    def cell(self, contender: Contender, test: Test) -> str:
        samples = self.samples[contender, test]
        return f"{self.speed(contender, test):.1f} ({min(samples):.1f} to {max(samples):.1f})"


def in_turn(contenders: list[Contender], round_index: int) -> list[Contender]:
    """Reverses every other round, so that a machine that drifts favours nobody."""
    return contenders[::-1] if round_index % 2 else contenders


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |", flush=True)


def compare_engines(bench: Bench, rounds: int, depth: int, caches: list[str]) -> bool:
    """Sets kvern's kv4 against llama.cpp's best cache for each test. True if all targets hold."""
    targets = {
        Test("Q8_0", prefill=False, depth=0): 1.0,
        Test("Q8_0", prefill=False, depth=depth): 2.5,
        Test("Q4_0", prefill=False, depth=0): 1.0,
        Test("Q4_K_M", prefill=False, depth=0): 1.0,
        Test("Q8_0", prefill=True, depth=0): 1.3,
        Test("Q8_0", prefill=True, depth=depth): 2.0,
    }
    fills: dict[tuple[str, int], list[Test]] = defaultdict(list)
    for test in targets:
        fills[test.weights, test.depth].append(test)
    kvern = Contender("kvern", "kv4")
    rivals = [Contender("llama.cpp", cache) for cache in caches]

    for round_index in range(rounds):
        for tests in fills.values():
            for contender in in_turn([kvern, *rivals], round_index):
                exempt = round_index == 0 or contender == kvern
                due = [
                    test
                    for test in tests
                    if exempt or bench.contends(contender, rivals, test)
                ]
                if due:
                    bench.run(contender, due)

    rows, all_met = [], True
    for test, target in targets.items():
        rival = bench.fastest(rivals, test)
        ratio = bench.speed(kvern, test) / bench.speed(rival, test)
        met = ratio >= target
        all_met &= met
        speeds = [bench.cell(kvern, test), bench.cell(rival, test), f"`{rival.cache}`"]
        rows.append(
            [
                str(test),
                *speeds,
                f"{ratio:.2f}×",
                f"{target}×",
                "met" if met else "MISSED",
            ]
        )
    header = [
        "Test",
        "kvern, `kv4`",
        "llama.cpp",
        "Its best cache",
        "Ratio",
        "Target",
        "Result",
    ]
    print_table(header, rows)
    return all_met


def compare_formats(bench: Bench, rounds: int, depth: int) -> bool:
    """Sets each published cache format against kvern's own f16. True if all targets hold."""
    targets = {
        Test("Q8_0", prefill=False, depth=0): 0.9,
        Test("Q8_0", prefill=False, depth=depth): 1.0,
    }
    f16 = Contender("kvern", "f16")
    formats = [Contender("kvern", cache) for cache in PUBLISHED_CACHES]

    for round_index in range(rounds):
        for test in targets:
            for contender in in_turn([f16, *formats], round_index):
                bench.run(contender, [test])

    rows, all_met = [], True
    for test, target in targets.items():
        for contender in formats:
            ratio = bench.speed(contender, test) / bench.speed(f16, test)
            met = ratio >= target
            all_met &= met
            row = [str(test), f"`{contender.cache}`", bench.cell(contender, test)]
            row += [bench.cell(f16, test), f"{ratio:.2f}×", f"{target}×"]
            rows.append([*row, "met" if met else "MISSED"])
    print_table(
        ["Test", "Cache", "kvern", "kvern, `f16`", "Ratio", "Target", "Result"], rows
    )
    return all_met


def find_model(paths: list[Path], weights: str) -> Path:
    """The one GGUF among these files and folders that has the weight type in its name."""
    files = [
        file
        for path in paths
        for file in (path.glob("*.gguf") if path.is_dir() else [path])
    ]
    word = re.compile(rf"(?<![a-z0-9]){weights}(?![a-z0-9_])", re.IGNORECASE)
    found = [file for file in files if word.search(file.name)]
    if len(found) != 1:
        raise RunError(
            f"{len(found)} GGUF files have {weights} in their name: give exactly one"
        )
    return found[0]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, "(default: %(default)s)"
    add("kvern", help="the kvern binary")
    add("llama_bin", type=Path, help="the folder that holds llama-bench")
    add("models", type=Path, nargs="+", help="GGUF files, or a folder of them")
    add("-t", "--threads", type=positive, default=2, help=default)
    add("--rounds", type=positive, default=3, help=default)
    add(
        "-r",
        "--repetitions",
        type=positive,
        default=3,
        help=f"samples a round {default}",
    )
    add(
        "-d",
        "--depth",
        type=positive,
        default=7168,
        help=f"of the deep tests {default}",
    )
    add(
        "-n",
        "--n-gen",
        type=positive,
        default=64,
        help=f"tokens in a decode sample {default}",
    )
    add(
        "--llama-caches",
        nargs="+",
        choices=LLAMA_CACHES,
        default=LLAMA_CACHES,
        help="the caches that llama.cpp may use (default: all)",
    )
    add("--only", choices=["engines", "formats"], help="run one of the two comparisons")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    needed = ["Q8_0"] if args.only == "formats" else WEIGHTS
    bench = Bench(
        args, {weights: find_model(args.models, weights) for weights in needed}
    )
    print(
        f"Tokens a second, as median (lowest to highest). Threads: {args.threads}. "
        f"Rounds: {args.rounds}. Samples a round: {args.repetitions}. "
        f"A sample prefills {PREFILL_TOKENS} tokens or decodes {args.n_gen}.",
        flush=True,
    )
    all_met = True
    if args.only != "formats":
        all_met &= compare_engines(bench, args.rounds, args.depth, args.llama_caches)
    if args.only != "engines":
        all_met &= compare_formats(bench, args.rounds, args.depth)
    return 0 if all_met else 1


def run_script(main: Callable[[], int]) -> None:
    """Exits with the status that `main` returns, or with 2 if a run fails."""
    try:
        sys.exit(main())
    except (RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    run_script(main)
