"""The Python package, as installed. `.ci/install` runs this on the wheel."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kvern
import numpy as np
import pytest
from safetensors.numpy import load_file

DATA = Path(__file__).resolve().parents[2] / "testdata"
TINY = DATA / "tiny-llama/hf"
GREEDY = {"temperature": 0, "max_tokens": 12}
CLOCK = {
    "name": "clock",
    "parameters": {
        "properties": {"city": {"enum": ["Oslo"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


@pytest.fixture(scope="module")
def tiny():
    return kvern.Model(TINY, device="cpu", threads=1, context=2048)


@pytest.fixture(scope="module")
def smol():
    return kvern.download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def ctrl_c_raises():
    """A shell's background job starts with SIGINT ignored, and Python leaves it so."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_a_chat_streams_what_the_command_prints_and_remembers(smol):
    question = "What is the capital of France?"
    chat = kvern.Chat(smol, temperature=0, max_tokens=40)
    pieces = list(chat.send(question))
    line = ["run", "-m", smol, "-p", question, "--temp", "0", "-n", "40"]
    printed = subprocess.check_output([sys.executable, "-m", "kvern", *line], text=True)
    assert len(pieces) > 3 and "Paris" in printed
    assert "".join(pieces) == printed.strip() == chat.messages[1]["content"]
    reply = chat.send("And of Italy?").read()
    assert "Rome" in reply.text and reply.finish_reason == "stop"
    assert reply.cached_tokens > 30


def test_leaving_a_loop_keeps_what_was_read_and_frees_the_slot():
    chat = kvern.Chat(TINY, temperature=0)
    for first in chat.send("Hello"):
        break
    assert chat.messages[1] == {"role": "assistant", "content": first}
    chat.model.generate("Dropped unread")
    assert chat.send("Again", max_tokens=3).read().generated_tokens == 3
    with pytest.raises(kvern.ContextFullError):
        chat.send("word " * chat.model.context)
    assert len(chat.messages) == 4


def test_batches_and_threads_give_the_texts_that_come_alone(tiny):
    prompts = [f"Text {n}" for n in range(5)] + [[{"role": "user", "content": "Hi"}]]

    def text(prompt):
        return tiny.generate(prompt, **GREEDY).read().text

    alone = list(map(text, prompts))
    assert len(set(alone)) > 1
    assert [reply.text for reply in tiny.batch(prompts, **GREEDY)] == alone
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(text, prompts)) == alone


def test_schemas_stops_and_biases_hold(tiny):
    for prompt in ["JSON:", [{"role": "user", "content": "JSON, please"}]]:
        reply = tiny.generate(prompt, schema=CLOCK["parameters"] | {"type": "object"})
        assert json.loads(reply.read().text) == {"city": "Oslo"}
    reply = tiny.generate("A", grammar='root ::= "one two"', stop=" t").read()
    assert (reply.text, reply.finish_reason) == ("one", "stop")
    [token] = tiny.tokenize("x", special=False)
    assert tiny.generate("A", logit_bias={token: 99}, **GREEDY).read().text == "x" * 12


def test_a_tool_is_called_and_answered(tiny):
    chat = kvern.Chat(tiny, tools=[CLOCK], temperature=0)
    reply = chat.send("What time is it?", tool_choice="clock").read()
    assert reply.finish_reason == "tool_calls"
    assert reply.tool_calls == [
        kvern.ToolCall(name="clock", arguments={"city": "Oslo"})
    ]
    after = chat.send_results(["12:00"], max_tokens=1).read()
    assert after.prompt_tokens > reply.prompt_tokens
    assert [turn["role"] for turn in chat.messages[1:3]] == ["assistant", "tool"]


def test_logits_are_those_of_transformers():
    expected = load_file(DATA / "tiny-llama/expected.safetensors")
    model = kvern.Model(TINY, device="cpu", cache_type_k="f32", cache_type_v="f32")
    logits = model.logits(expected["tokens"])
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected["logits"], atol=0.02)
    last = model.logits(expected["tokens"], last=50)
    np.testing.assert_allclose(last, logits[-50:], atol=0.02)


def test_embeddings_of_like_texts_are_near(smol):
    model = kvern.Model(smol, pooling="mean")
    texts = ["The cat sleeps.", "A kitten is asleep.", "Solve 3x + 7 = 22 for x."]
    vectors = model.embed(texts)
    assert vectors.shape == (3, 576)
    cosines = vectors @ vectors[0]
    assert cosines[0] == pytest.approx(1, abs=1e-4) and cosines[1] > cosines[2]
    np.testing.assert_allclose(model.embed(texts[2:])[0], vectors[2], atol=1e-3)


@pytest.mark.parametrize("name", ["tbq4_0", "tbq3_0", "q4_polar", "q8_0"])
def test_the_row_codecs_give_the_known_answers(name):
    known = load_file(DATA / f"vectors/{name}.safetensors")
    encoded = kvern.encode_rows(name, known["input"])
    # A value on the border of two levels may round either way.
    assert np.mean(encoded == known["encoded"]) > 0.99
    decoded = kvern.decode_rows(name, known["encoded"], known["input"].shape[1])
    scale = np.abs(known["decoded"]).max(axis=1, keepdims=True)
    assert np.all(np.abs(decoded - known["decoded"]) <= 1e-5 * scale)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_interrupts_a_prompt_and_other_threads_run_meanwhile(smol):
    model = kvern.Model(smol, device="cpu", threads=1)
    prompt = "word " * 8000
    answer = model.generate(prompt)
    for work in [lambda: model.logits(prompt, last=1), answer.read]:
        # The timer's thread needs the GIL.
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            work()
    reply = answer.close()
    assert (reply.finish_reason, reply.generated_tokens) == ("cancelled", 0)
    assert model.generate("Hello", **GREEDY).read().text


def test_bad_input_names_its_cause(tiny):
    bytes_ = np.zeros(5, np.uint8)
    for kind, cause, call in [
        (kvern.Error, "absent.gguf", lambda: kvern.Model("absent.gguf")),
        (ValueError, "cache_type_k.*q9", lambda: kvern.Model(TINY, cache_type_k="q9")),
        (TypeError, "temprature", lambda: tiny.generate("A", temprature=0)),
        (ValueError, "top_k", lambda: tiny.generate("A", top_k=-1)),
        (kvern.Error, "message 1 needs a role", lambda: tiny.generate([{}])),
        (kvern.Error, "tools need", lambda: tiny.generate("A", tools=[CLOCK])),
        (kvern.Error, "9999", lambda: tiny.logits([9999])),
        (kvern.Error, "9999", lambda: tiny.detokenize([9999])),
        (TypeError, "list of texts", lambda: tiny.embed("One text")),
        (kvern.Error, "whole pages", lambda: kvern.encode_rows("kv4", [1.0])),
        (ValueError, "18 of uint8", lambda: kvern.decode_rows("q4_0", bytes_, 32)),
    ]:
        with pytest.raises(kind, match=cause):
            call()
