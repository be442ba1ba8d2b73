"""Two replicas behind HAProxy, with the configuration that docs/server.md shows."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest
from harness import ROOT, TINY, Server, ledger, serve, wait_until


@contextmanager
def proxy(folder, replicas):
    haproxy = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
    assert haproxy, "install HAProxy"
    manual = (ROOT / "docs/server.md").read_text()
    (config,) = re.findall(r"```haproxy\n(.*?)```", manual, re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Only the addresses change. HAProxy inherits its socket, so no other program can take the port.
        addresses = [f"fd@{listener.fileno()}"]
        addresses += [replica.base_url.netloc.decode() for replica in replicas]
        config, count = re.subn(
            r"127\.0\.0\.1:808(\d)", lambda port: addresses[int(port[1])], config
        )
        assert count == 3
        (folder / "kvern.cfg").write_text(config)
        line = [haproxy, "-f", folder / "kvern.cfg"]
        process = subprocess.Popen(line, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with Server(url) as front:
            yield front
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def replicas():
    with serve(*TINY, "--alias", "one") as one, serve(*TINY, "--alias", "two") as two:
        yield [one, two]


@pytest.fixture
def front(tmp_path, replicas):
    with proxy(tmp_path, replicas) as front:
        yield front


def test_prompts_with_one_prefix_meet_their_cache(front):
    used = set()
    for seed in range(12):
        prefix = ledger(10, seed)
        first = front.call("/completion", prompt=prefix + "Who?", n_predict=1)
        second = front.call(
            "/completion", seed=seed, n_predict=2, prompt=prefix + "Why?"
        )
        assert second["model"] == first["model"]
        assert second["timings"]["cache_n"] >= 128
        used.add(first["model"])
    assert used == {"one", "two"}


def test_a_conversation_stays_on_its_replica(front):
    used = set()
    for topic in range(12):
        messages, models = [], set()
        # The second turn's body is larger than HAProxy's buffer. The template trims the spaces.
        for text in [f"Topic {topic}", "More" + " " * 40_000, "Thanks"]:
            messages.append({"role": "user", "content": text})
            reply = front.call("/v1/chat/completions", max_tokens=2, messages=messages)
            messages.append(reply["choices"][0]["message"])
            models.add(reply["model"])
        assert len(models) == 1
        used |= models
    assert used == {"one", "two"}


def test_a_stopped_replicas_prompts_go_to_the_other(front, replicas):
    replicas[0].process.terminate()
    replicas[0].process.wait()
    for seed in range(6):
        reply = front.call("/completion", prompt=ledger(1, seed), n_predict=1)
        assert reply["model"] == "two"


def test_a_stream_and_its_disconnect_pass_through(tmp_path, smol):
    body = {"prompt": "Once", "n_predict": 2000, "ignore_eos": True, "stream": True}
    cancelled = smol.cancelled()
    with proxy(tmp_path, [smol, smol]) as front:
        with front.stream("POST", "/completion", json=body) as response:
            lines = response.iter_lines()
            assert next(lines).startswith("data: ")
            assert smol.busy()
        wait_until(lambda: not smol.busy())
    assert smol.cancelled() == cancelled + 1
