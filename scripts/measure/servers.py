"""Starts `kvern serve` or llama-server and talks to it, for the scripts that measure them."""

import http.client
import json
import random
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from compare_llama_cpp import RunError

HOST = "127.0.0.1"
# Seconds. It only ends a hang.
PATIENCE = 3600


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    @contextmanager
    def send(
        self, route: str, body: bytes | None
    ) -> Iterator[http.client.HTTPConnection]:
        """Sends a request on a connection of its own. Leaving the block hangs up."""
        with closing(http.client.HTTPConnection(HOST, self.port, PATIENCE)) as link:
            method = "GET" if body is None else "POST"
            link.request(method, route, body, {"Content-Type": "application/json"})
            yield link

    def text(self, route: str, body: bytes | None = None) -> str:
        with self.send(route, body) as link:
            response = link.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise RunError(f"{route} answered {response.status}: {text}")
        return text

    def call(self, route: str, **fields: Any) -> Any:
        return json.loads(self.text(route, json.dumps(fields).encode()))

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return list(
            self.call("/tokenize", content=text, add_special=add_special)["tokens"]
        )

    def healthy(self) -> bool:
        with suppress(ConnectionError, RunError):
            return bool(self.text("/health"))
        return False


@contextmanager
def serve(command: list[str]) -> Iterator[Server]:
    """Runs a server on a free port, from when its model is loaded until the block ends."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    line = [*command, "--host", HOST, "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(line, stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(port, process.pid)
            while process.poll() is None and not server.healthy():
                time.sleep(0.1)
            if process.poll() is None:
                yield server
        finally:
            ended = process.poll() is not None
            process.kill()
            if ended:
                log.seek(0)
                last_words = "".join(log.readlines()[-20:]).rstrip()
                raise RunError(f"this command ended: {shlex.join(line)}\n{last_words}")


def filler(draw: random.Random, sentences: int) -> str:
    people = ["miller", "baker", "smith", "weaver", "farmer", "brewer"]
    goods = ["rye", "oats", "barley", "wheat", "salt", "malt"]
    return "".join(
        f"The {draw.choice(people)} bought {draw.randrange(2, 99)} sacks of {draw.choice(goods)}. "
        for _ in range(sentences)
    )
