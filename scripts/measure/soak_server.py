"""Sends `kvern serve` mixed requests with random disconnects, and watches its memory. Linux only.

    python scripts/measure/soak_server.py target/release/kvern -- -m model.gguf -c 1024

What follows `--` goes to `kvern serve`. The requests mix routes, lengths, shared prefixes, schemas,
streams and mistakes, and a third of those that generate hang up early. They go in ten parts.
After each, the server must fall idle, and a row gives its resident memory and its pool.

Memory is flat if no row of the second half is more than 5% above the highest of the first half,
in which the pool fills. Exits with 1 if it is not, and with 2 on a wrong answer or a failed run.
"""

import argparse
import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from compare_llama_cpp import RunError, positive, print_table, run_script
from servers import Server, filler, serve

PARTS = 10
ALLOWED_GROWTH = 0.05
# Seconds that abandoned work may take to go.
SETTLING = 60
GENERATING = ["/completion", "/v1/completions", "/v1/chat/completions"]
READING = ["/", "/health", "/props", "/slots", "/metrics", "/v1/models"]
# Each column's metric and unit.
METRICS = {
    "Cache MiB": ("cache_bytes", 2**20),
    "Tokens in the pool": ("pool_held_tokens", 1),
    "Cancelled": ("requests_cancelled_total", 1),
    "Paused": ("preemptions_total", 1),
}


class Mix:
    """Makes and checks requests. A request depends only on the seed and its number."""

    def __init__(self, server: Server, seed: int) -> None:
        self.server, self.seed = server, seed
        props = json.loads(server.text("/props"))
        context = props["default_generation_settings"]["n_ctx"]
        sentence_tokens = len(server.tokenize(filler(random.Random(seed), 100))) / 100
        # A prompt is two runs of up to this many sentences, and so fills at most half the context.
        self.run = int(min(context, 4096) / sentence_tokens / 4)
        self.too_long = filler(random.Random(seed), int(2 * context / sentence_tokens))

    def prompt(self, draw: random.Random) -> str:
        shared = filler(random.Random(draw.randrange(4)), self.run)
        opening = draw.choice([shared, filler(draw, self.run), ""])
        return opening + filler(draw, draw.randint(1, max(1, self.run)))

    def generate(self, draw: random.Random) -> str:
        route, prompt = draw.choice(GENERATING), self.prompt(draw)
        stream, hang_up = draw.random() < 0.5, draw.random() < 1 / 3
        fields: dict[str, Any] = {"stream": stream, "seed": draw.randrange(2**31)}
        fields["max_tokens"] = 200 if hang_up else draw.randint(1, 32)
        if "chat" in route:
            fields["messages"] = [{"role": "user", "content": prompt}]
        else:
            fields["prompt"] = prompt
        # Each schema is new, so that a cache of compiled ones would show.
        schema = {"type": "array", "items": {"enum": [draw.random(), "rye"]}}
        extras: list[dict[str, Any]] = [
            {"json_schema": schema},
            {"stop": ["sacks", "\n"]},
            {"n_probs": 3},
            {"cache_prompt": False},
            {"ignore_eos": True},
        ]
        body = json.dumps(fields | draw.choice(extras)).encode()
        if not hang_up:
            text = self.server.text(route, body)
            events = (
                re.findall(r"^data: (\{.*)", text, re.MULTILINE) if stream else [text]
            )
            if not events or "timings" not in json.loads(events[-1]):
                raise RunError(f"{route} did not finish its answer: {text[-500:]}")
            return "streamed" if stream else "answered whole"
        with self.server.send(route, body) as link:
            if stream and draw.random() < 0.7:
                with link.getresponse() as response:
                    response.read(draw.randint(1, 2000))
                return "left in mid-stream"
            time.sleep(draw.expovariate(20))
            return "left unread"

    def mistake(self, draw: random.Random) -> str:
        whole = json.dumps({"prompt": self.prompt(draw)})
        body = draw.choice(
            [
                whole[: draw.randrange(len(whole))],
                json.dumps({"prompt": "Rye", "temperature": "hot"}),
                json.dumps({"prompt": "Rye", "json_schema": {"type": "sack"}}),
                json.dumps({"prompt": self.too_long}),
            ]
        )
        with self.server.send("/completion", body.encode()) as link:
            response = link.getresponse()
            text = response.read().decode()
        if response.status != 400 or not json.loads(text)["error"]["message"]:
            raise RunError(f"{body[:80]} got {response.status}: {text}")
        return "refused"

    def look_up(self, draw: random.Random) -> str:
        if draw.random() < 0.5:
            self.server.text(draw.choice(READING))
        else:
            self.server.tokenize(self.prompt(draw))
        return "other routes"

    def request(self, number: int) -> str:
        """Makes one request, and says what kind it was."""
        draw = random.Random(f"{self.seed} {number}")
        (kind,) = draw.choices([self.generate, self.mistake, self.look_up], [8, 1, 1])
        return kind(draw)


def settle(server: Server) -> None:
    deadline = time.monotonic() + SETTLING
    while any(slot["is_processing"] for slot in json.loads(server.text("/slots"))):
        if time.monotonic() > deadline:
            raise RunError(f"a slot is still busy {SETTLING} s after its client left")
        time.sleep(0.1)


def resident_mib(server: Server) -> float:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s*(\d+) kB", status)[0]) / 1024


def metrics(server: Server) -> list[float]:
    values = dict(
        re.findall(r"^kvern:(\w+) (\S+)$", server.text("/metrics"), re.MULTILINE)
    )
    return [float(values[name]) / unit for name, unit in METRICS.values()]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, default = parser.add_argument, "(default: %(default)s)"
    add("kvern", help="the kvern binary")
    add("flags", nargs="+", help="the model, and other flags for kvern serve")
    add("--requests", type=positive, default=1000, help=default)
    add("--clients", type=positive, default=8, help=default)
    add("--seed", type=int, default=0, help=default)
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    kinds: Counter[str] = Counter()
    sizes = []
    with (
        serve([args.kvern, "serve", *args.flags]) as server,
        ThreadPoolExecutor(args.clients) as clients,
    ):
        mix = Mix(server, args.seed)
        print_table(["Requests", "Resident MiB", *METRICS], [])
        for part in range(1, PARTS + 1):
            numbers = range(kinds.total(), args.requests * part // PARTS)
            kinds.update(clients.map(mix.request, numbers))
            settle(server)
            sizes.append(resident_mib(server))
            row = [f"{kinds.total():,}", f"{sizes[-1]:.1f}"]
            row += [f"{value:,.1f}".removesuffix(".0") for value in metrics(server)]
            print(f"| {' | '.join(row)} |", flush=True)

    growth = max(sizes[PARTS // 2 :]) / max(sizes[: PARTS // 2]) - 1
    flat = growth <= ALLOWED_GROWTH
    print(f"\n{', '.join(f'{count} {kind}' for kind, count in kinds.most_common())}.")
    print(
        f"Growth in the second half: {growth:+.1%}, which is {'flat' if flat else 'NOT FLAT'}."
    )
    return 0 if flat else 1


if __name__ == "__main__":
    run_script(main)
