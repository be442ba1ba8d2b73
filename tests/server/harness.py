"""Starts `kvern serve` as a user would. $KVERN names the binary."""

import os
import random
import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[2]
KVERN = os.environ.get("KVERN", ROOT / "target/debug/kvern")
SMOL = ["-hf", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TINY = ["-m", ROOT / "testdata/tiny-llama/hf"]
# Seconds. It only ends a hang: no test is about speed.
PATIENCE = 600


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class Server(httpx.Client):
    def __init__(self, url, process=None):
        super().__init__(base_url=url, timeout=PATIENCE, trust_env=False)
        self.url = url
        self.process = process

    def call(self, route, /, **body):
        response = self.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def busy(self):
        return any(slot["is_processing"] for slot in self.get("/slots").json())

    def cancelled(self):
        counter = r"^kvern:requests_cancelled_total (\d+)$"
        return int(re.search(counter, self.get("/metrics").text, re.MULTILINE)[1])


@contextmanager
def serve(*flags):
    # One thread, because a second would spin while the client or the browser needs its core.
    line = [KVERN, "serve", "--port", "0", "--device", "cpu", "-t", "1", *flags]
    with tempfile.NamedTemporaryFile() as file:
        process = subprocess.Popen(line, stderr=file)
        log = Path(file.name)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"listening on (http://\S+)\s", log.read_text())

        try:
            with Server(wait_until(address)[1], process) as server:
                yield server
            process.terminate()
            assert process.wait(PATIENCE) == 0, log.read_text()
            assert "panicked" not in log.read_text()
        finally:
            process.kill()
            process.wait()


def ledger(lines, seed=0):
    """Text that differs all along, so that a page in the wrong place changes the answer."""
    draw = random.Random(seed)
    people = ["miller", "baker", "smith", "weaver", "farmer", "brewer"]
    goods = ["rye", "oats", "barley", "wheat", "salt", "malt"]
    return "".join(
        f"On day {day} the {draw.choice(people)} bought {draw.randrange(2, 99)} sacks "
        f"of {draw.choice(goods)}.\n"
        for day in range(1, lines + 1)
    )
