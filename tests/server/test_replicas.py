"""Two replicas behind HAProxy and behind vllm-router, with the configurations that docs/server.md shows."""

import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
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
    roomy = [*TINY, "--rope-scaling", "linear", "--rope-scale", "256", "-c", "262144"]
    with serve(*roomy, "--alias", "one") as one, serve(*roomy, "--alias", "two") as two:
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


@pytest.fixture
def router(replicas):
    """vllm-router, with the command line that docs/server.md shows."""
    manual = (ROOT / "docs/server.md").read_text()
    (line,) = re.findall(r"^    (vllm-router .*)$", manual, re.MULTILINE)
    for port, replica in zip([8081, 8082], replicas, strict=True):
        line = line.replace(f"http://127.0.0.1:{port}", replica.url)
    free = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    port, metrics_port = (str(it.getsockname()[1]) for it in free)
    for listener in free:
        listener.close()
    program, *words = line.replace("--port 8080", f"--port {port}").split()
    words += ["--prometheus-port", metrics_port]
    process = subprocess.Popen([Path(sys.executable).with_name(program), *words])

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return front.get("/health").is_success

    try:
        with Server(f"http://127.0.0.1:{port}") as front:
            wait_until(is_ready)
            yield front
    finally:
        process.kill()
        process.wait()


def converse(front, messages, text):
    messages.append({"role": "user", "content": text})
    reply = front.call("/v1/chat/completions", max_tokens=2, messages=messages)
    messages.append({"role": "assistant", "content": "Yes"})
    return reply


def test_vllm_router_keeps_a_conversation_on_its_replica(router):
    def begin(topic):
        messages = []
        first = converse(router, messages, f"{topic}" * 40 + ledger(6, topic))
        return messages, first["model"]

    talks = [begin(0), begin(1)]
    # A new conversation goes to the replica that is less busy.
    body = {"prompt": "a", "max_tokens": 200_000, "ignore_eos": True, "stream": True}
    with router.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        assert next(lines).startswith("data: ")
        loads = router.get("/get_loads").json()["workers"]
        assert sorted(it["load"] for it in loads) == [0, 1]
        talks += [begin(2), begin(3)]
    assert {model for _, model in talks} == {"one", "two"}
    for text in ["More", "Thanks"]:
        for messages, model in talks:
            reply = converse(router, messages, text)
            assert reply["model"] == model
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 128


def test_under_vllm_router_a_dead_replica_loses_no_later_request(router, replicas):
    talks = [[] for _ in range(4)]
    firsts = [
        converse(router, it, f"{n}" * 40 + ledger(6, n)) for n, it in enumerate(talks)
    ]
    names = ["one", "two"]
    dying = names.index(firsts[0]["model"])
    replicas[dying].process.terminate()
    replicas[dying].process.wait()
    for talk in talks:
        assert converse(router, talk, "More")["model"] == names[1 - dying]


def test_a_router_finds_the_tokens_and_the_gauges_that_vllm_gives(replicas):
    server, messages = replicas[0], [{"role": "user", "content": "Hello"}]
    count = server.call("/v1/chat/completions/input_tokens", messages=messages)
    tokens = server.call("/v1/chat/completions/render", messages=messages)["token_ids"]
    assert len(tokens) == count["input_tokens"]
    assert server.call("/v1/messages/render", messages=messages)["token_ids"] == tokens
    assert server.call("/v1/responses/render", input="Hello")["token_ids"] == tokens
    both = server.call("/v1/completions/render", prompt=[[5, 6], [7]])
    assert both == [{"token_ids": [5, 6]}, {"token_ids": [7]}]
    assert server.get("/get_model_info").json()["served_model_name"] == "one"
    metrics = server.get("/metrics").text
    for gauge in [
        "num_requests_running",
        "num_requests_waiting",
        "kv_cache_usage_perc",
    ]:
        assert f'\nvllm:{gauge}{{model_name="one"}} 0\n' in metrics
    assert 'vllm:cache_config_info{block_size="128",num_gpu_blocks="2048"} 1' in metrics
