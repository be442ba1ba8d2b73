"""Measures a running `kvern serve` or llama-server on this machine, as its clients see it.

    python scripts/measure/serve_load.py PORT CLIENTS PROMPT_TOKENS NEW_TOKENS [--waves N] [--request JSON]

Each client streams `/completion` for prompts of random token ids, so that nothing is reused and
nothing can be guessed from the prompt. One line of JSON comes out:

    output_ts    generated tokens a second over the whole run, prompts included
    steady_ts    the same while every client was generating, or 0 if there was no such time
    first_ms     the median wait for the first token
    gap_ms       the median and the 99th percentile of the time between two events of a stream

Exits with 1 if a request fails or gives another number of tokens than it asked for.
"""

import argparse
import json
import random
import selectors
import socket
import statistics
import sys
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

HOST = "127.0.0.1"
# An event starts a line. JSON escapes its newlines, so this cannot occur inside one.
EVENT = b"\ndata: "
# The lowest ids are control tokens in many vocabularies.
FIRST_ID = 300
READ_BYTES = 1 << 16


@dataclass
class Stream:
    """One request. Until it ends, its events are only counted, so that reading is cheap."""

    sent: float
    times: list[float] = field(default_factory=list)
    # From the start of the newest event, or all that has come if there is no event yet.
    tail: bytes = b""

    def receive(self, data: bytes, now: float) -> None:
        # The marker may be split between two reads.
        start = max(0, len(self.tail) - len(EVENT) + 1)
        self.tail += data
        if count := self.tail.count(EVENT, start):
            self.times += [now] * count
            self.tail = self.tail[self.tail.rfind(EVENT) :]

    def check(self, tokens: int) -> None:
        if not self.times:
            sys.exit(f"no stream came: {self.tail[-600:].decode(errors='replace')}")
        last = self.tail.removeprefix(EVENT).partition(b"\n")[0]
        try:
            found = json.loads(last).get("tokens_predicted")
        except ValueError:
            found = None
        if found != tokens:
            sys.exit(f"asked for {tokens} tokens, but the last event is {last[:300]!r}")


@dataclass
class Client:
    """Sends its requests one after another."""

    requests: list[bytes]
    streams: list[Stream] = field(default_factory=list)

    def send_next(self, port: int, selector: selectors.BaseSelector) -> None:
        if len(self.streams) == len(self.requests):
            return
        request = self.requests[len(self.streams)]
        self.streams.append(Stream(time.perf_counter()))
        link = socket.create_connection((HOST, port))
        link.sendall(request)
        selector.register(link, selectors.EVENT_READ, (self, link))


def http_request(fields: dict[str, Any]) -> bytes:
    body = json.dumps(fields, separators=(",", ":")).encode()
    head = (
        f"POST /completion HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def run(clients: list[Client], port: int, tokens: int) -> None:
    with selectors.DefaultSelector() as selector:
        for client in clients:
            client.send_next(port, selector)
        while selector.get_map():
            for key, _ in selector.select():
                client, link = key.data
                stream = client.streams[-1]
                if data := link.recv(READ_BYTES):
                    stream.receive(data, time.perf_counter())
                    continue
                selector.unregister(link)
                link.close()
                stream.check(tokens)
                client.send_next(port, selector)


def figures(clients: list[Client], tokens: int) -> dict[str, Any]:
    streams = [stream for client in clients for stream in client.streams]
    start = min(stream.sent for stream in streams)
    end = max(stream.times[-1] for stream in streams)

    # Every client is generating from the last first token to the first end, in the first wave.
    since = max(client.streams[0].times[0] for client in clients)
    until = min(client.streams[0].times[-1] for client in clients)
    steady = 0.0
    for stream in streams:
        # A server may put several tokens in an event, so each counts for its share.
        later = stream.times[1:]
        steady += tokens * sum(since < at <= until for at in later) / max(1, len(later))

    first = statistics.median(stream.times[0] - stream.sent for stream in streams)
    gaps = sorted(b - a for stream in streams for a, b in pairwise(stream.times)) or [0]
    return {
        "output_ts": round(tokens * len(streams) / (end - start), 1),
        "steady_ts": round(steady / (until - since), 1) if until > since else 0,
        "first_ms": round(1e3 * first, 1),
        "gap_ms": [round(1e3 * gaps[int(part * len(gaps))], 2) for part in (0.5, 0.99)],
    }


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for name in ("port", "clients", "prompt_tokens", "new_tokens"):
        add(name, type=positive)
    add("--waves", type=positive, default=1, help="requests from each client, in turn")
    add("--request", type=json.loads, default={}, help="more fields for every request")
    add("--vocab", type=positive, default=30_000, help="prompts have ids below this")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    fields = {"n_predict": args.new_tokens, "stream": True, "ignore_eos": True}
    fields |= args.request
    ids = range(min(FIRST_ID, args.vocab // 2), args.vocab)

    def request() -> bytes:
        prompt = random.choices(ids, k=args.prompt_tokens)
        return http_request(fields | {"prompt": prompt})

    clients = [
        Client([request() for _ in range(args.waves)]) for _ in range(args.clients)
    ]
    try:
        run(clients, args.port, fields["n_predict"])
    except OSError as error:
        sys.exit(f"cannot talk to port {args.port}: {error}")
    shape = {
        "clients": args.clients,
        "prompt": args.prompt_tokens,
        "new": args.new_tokens,
    }
    print(json.dumps(shape | figures(clients, fields["n_predict"])))


if __name__ == "__main__":
    main()
