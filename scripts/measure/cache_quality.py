"""Measures what each cache type costs in quality, on ordinary text and on a repeated passage.

    pip install matplotlib
    python scripts/measure/cache_quality.py target/release/kvern model.gguf wiki.txt

Prints Markdown tables, writes every figure to a JSON file, and draws docs/cache-formats.svg.
"""

import argparse
import json
import random
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

PLOT = Path(__file__).resolve().parents[2] / "docs" / "cache-formats.svg"
CONTEXT = 2048

OWN = ["kv6", "kv4", "kv3", "kv2"]
# A block's bits over its values, without the padding that a narrow model adds.
PUBLISHED_BITS = {
    "q8_0": 8.5,
    "q4_polar": 5.125,
    "q4_0": 4.5,
    "tbq4_0": 4.5,
    "tbq4_k": 4.0625,
    "tbq3_0": 3.5,
    "tbq3_k": 3.0625,
}
# f16 is what the others are compared with.
FLOATS = ["f32", "bf16"]
TYPES = FLOATS + OWN + list(PUBLISHED_BITS)

# The foot of the plot. What lies below it is rounding noise, and is drawn there with an arrow.
FLOOR = 1e-5
# In points from the marker, for the labels that would collide at the default place.
LABEL_OFFSETS = {
    "q4_0": (6, -8),
    "tbq4_0": (0, 14),
    "tbq4_k": (-7, -3),
    "tbq3_k": (-7, 0),
    "kv6": (-7, -5),
    "kv4": (-7, -5),
    "kv3": (-7, -5),
    "kv2": (-7, -5),
    "f32": (-7, 0),
}


@dataclass(frozen=True)
class Score:
    """The fields of `kvern perplexity -o json` that are reported."""

    ppl: float
    ppl_f16: float
    kld_mean: float
    kld_p99: float
    top1: float
    bits_per_value: float
    page_bits_per_value: float


@dataclass(frozen=True)
class Result:
    type_k: str
    type_v: str
    ordinary: Score
    repeated: Score

    @property
    def name(self) -> str:
        if self.type_k == self.type_v:
            return f"`{self.type_k}`"
        return f"`-ctk {self.type_k} -ctv {self.type_v}`"

    @property
    def nominal_bits(self) -> float:
        """For one type on both sides: the bits a value with no padding and no f16 rows."""
        return PUBLISHED_BITS.get(self.type_k, self.ordinary.page_bits_per_value)


@dataclass(frozen=True)
class Kvern:
    binary: str
    model: Path
    device: str
    chunks: int

    def run(self, command: str, *arguments: object) -> str:
        line = [self.binary, command, "-m", str(self.model), *map(str, arguments)]
        done = subprocess.run(line, capture_output=True, encoding="utf-8", check=False)
        if done.returncode:
            sys.exit(f"{done.stderr}error: this command failed: {shlex.join(line)}")
        return done.stdout

    def score(self, text: Path, type_k: str, type_v: str) -> Score:
        output = self.run(
            "perplexity",
            *(
                "-f",
                text,
                "-c",
                CONTEXT,
                "--chunks",
                self.chunks,
                "-ctk",
                type_k,
                "-ctv",
                type_v,
            ),
            *("--device", self.device, "--kld", "-o", "json"),
        )
        report = json.loads(output)
        print(
            f"{text.name}, {type_k}/{type_v}: KLD {report['kld_mean']:.6f}",
            file=sys.stderr,
        )
        return Score(**{field: report[field] for field in Score.__annotations__})


def one_token_words(kvern: Kvern, text: Path) -> list[str]:
    """The text's lower-case words of three letters or more that are one token after a space."""
    pieces = re.findall(
        r'-> " ([a-z]{3,})"$', kvern.run("tokenize", "-f", text), re.MULTILINE
    )
    return sorted(set(pieces) & set(text.read_text(encoding="utf-8").split()))


def write_repeated_passage(kvern: Kvern, text: Path, seed: int, passage: Path) -> None:
    """Fills each chunk with different random words for its first half, and the same words again
    for its second. Only looking half a chunk back can predict a scored token."""
    half = CONTEXT // 2
    vocabulary = one_token_words(kvern, text)
    if len(vocabulary) < half:
        sys.exit(
            f"error: {text} has {len(vocabulary)} usable words of {half}: use a longer text"
        )
    rng = random.Random(seed)
    words = [
        word for _ in range(kvern.chunks) for word in 2 * rng.sample(vocabulary, half)
    ]

    def write_from(start: int) -> list[int]:
        passage.write_text(
            "".join(f" {word}" for word in words[start:]), encoding="utf-8"
        )
        tokens: list[int] = json.loads(kvern.run("tokenize", "-f", passage, "--ids"))
        return tokens

    # Whatever the tokenizer puts in front, such as a BOS token, takes the place of the first words.
    prefix = len(write_from(0)) - len(words)
    tokens = write_from(prefix)
    recurs = all(
        tokens[start + prefix : start + half]
        == tokens[start + half + prefix : start + CONTEXT]
        for start in range(0, len(words), CONTEXT)
    )
    if not (0 <= prefix < half and len(tokens) == len(words) and recurs):
        sys.exit(
            "error: this tokenizer does not keep the repeated passage at one token a word"
        )


def table(results: list[Result], *, nominal: bool) -> str:
    def divergence(value: float) -> str:
        return f"{value:#.3g}" if value >= 1e-4 else f"{value:.6f}"

    header = ["Cache", *(["Bits, nominal"] if nominal else []), "Bits, all in"]
    header += ["KLD", "KLD, p99", "Same top", "Perplexity"]
    header += ["Repeat: KLD", "Repeat: same top", "Repeat: perplexity"]
    rows = [header, ["---"] + ["--:"] * (len(header) - 1)]
    for result in results:
        ordinary, repeated = result.ordinary, result.repeated
        rows.append(
            [
                result.name,
                *([f"{result.nominal_bits:.2f}"] if nominal else []),
                f"{ordinary.bits_per_value:.2f}",
                divergence(ordinary.kld_mean),
                divergence(ordinary.kld_p99),
                f"{ordinary.top1:.1%}",
                f"{ordinary.ppl:.2f}",
                divergence(repeated.kld_mean),
                f"{repeated.top1:.1%}",
                f"{repeated.ppl:.2f}",
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw_panel(axes: Axes, title: str, points: dict[str, tuple[float, float]]) -> None:
    families = [
        ("kvern's own", OWN, "#c2410c", "o-"),
        ("Published blocks", list(PUBLISHED_BITS), "#1d4ed8", "s"),
        ("Floating point", FLOATS, "#57534e", "D"),
    ]
    shown = {name: (bits, max(kld, FLOOR)) for name, (bits, kld) in points.items()}
    for family, names, color, style in families:
        bits, divergences = zip(*(shown[name] for name in names), strict=True)
        axes.plot(
            bits,
            divergences,
            style,
            color=color,
            label=family,
            markersize=5,
            linewidth=1,
        )
        for name in names:
            across, up = LABEL_OFFSETS.get(name, (7, 0))
            axes.annotate(
                name if points[name] == shown[name] else f"{name} ↓",
                shown[name],
                xytext=(across, up),
                textcoords="offset points",
                color=color,
                ha="left" if across > 0 else "right" if across < 0 else "center",
                va="center",
            )
    axes.set(
        title=title,
        xlabel="Nominal bits a value",
        xscale="log",
        yscale="log",
        xlim=(1.7, 36),
    )
    ticks = [2, 3, 4, 5, 6, 8, 16, 32]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(color="#e7e5e4", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: list[Result], path: Path) -> None:
    # With a fixed salt and no date, the same figures give the same file.
    matplotlib.rcParams.update({"font.size": 9, "svg.hashsalt": "kvern"})
    figure = Figure(figsize=(10, 5), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    ordinary = {
        each.type_k: (each.nominal_bits, each.ordinary.kld_mean) for each in results
    }
    repeated = {
        each.type_k: (each.nominal_bits, each.repeated.kld_mean) for each in results
    }
    draw_panel(left, "Ordinary text", ordinary)
    draw_panel(right, "Repeated passage", repeated)
    left.set_ylabel("Mean KL divergence from an f16 cache, in nats (lower is better)")
    left.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=130, metadata={"Date": None})


def type_pair(text: str) -> tuple[str, str]:
    type_k, type_v = text.split("/")
    return type_k, type_v


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("kvern", help="the kvern binary")
    add("model", type=Path, help="a GGUF file or a safetensors folder")
    add(
        "text",
        type=Path,
        help="ordinary text in UTF-8, which also gives the passage its words",
    )
    add(
        "--chunks",
        type=int,
        default=4,
        help=f"of {CONTEXT} tokens (default: %(default)s)",
    )
    add("--device", default="cpu", help="default: %(default)s")
    add(
        "--seed",
        type=int,
        default=0,
        help="of the repeated passage (default: %(default)s)",
    )
    add(
        "--pairs",
        type=type_pair,
        nargs="+",
        default=[],
        metavar="K/V",
        help="mixed caches to add",
    )
    add(
        "--json",
        type=Path,
        default=Path("cache-quality.json"),
        help="default: %(default)s",
    )
    add(
        "--plot",
        type=Path,
        default=PLOT,
        help="an .svg or a .png (default: the one in docs/)",
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    kvern = Kvern(args.kvern, args.model, args.device, args.chunks)
    with tempfile.TemporaryDirectory() as folder:
        passage = Path(folder) / "repeated-passage.txt"
        write_repeated_passage(kvern, args.text, args.seed, passage)
        results = [
            Result(k, v, kvern.score(args.text, k, v), kvern.score(passage, k, v))
            for k, v in [(name, name) for name in TYPES] + args.pairs
        ]
    args.json.write_text(
        json.dumps([asdict(result) for result in results], indent=2) + "\n"
    )

    alike, mixed = results[: len(TYPES)], results[len(TYPES) :]
    print(
        table(sorted(alike, key=lambda result: result.ordinary.kld_mean), nominal=True)
    )
    if mixed:
        print(f"\n{table(mixed, nominal=False)}")
    print(
        f"\nWith an f16 cache, the perplexity is {alike[0].ordinary.ppl_f16:.2f} on the text "
        f"and {alike[0].repeated.ppl_f16:.2f} on the repeated passage."
    )
    draw(alike, args.plot)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"error: {error}")
