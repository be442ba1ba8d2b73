"""OpenAI's own client, against a real model."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from harness import ledger

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 24}


def connect(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(smol):
    with connect(smol) as client:
        yield client


@pytest.fixture
def chat(client):
    defaults = {**GREEDY, "messages": QUESTION}
    return lambda **fields: client.chat.completions.create(**defaults | fields)


def test_the_model_is_listed(client):
    (model,) = client.models.list()
    assert "SmolLM2" in model.id


def test_a_question_gets_its_answer(chat, smol):
    reply = chat(max_tokens=100)
    (choice,) = reply.choices
    assert choice.message.role == "assistant"
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"

    prompt = smol.call("/apply-template", messages=QUESTION)["prompt"]
    usage = reply.usage
    assert usage.prompt_tokens == len(smol.call("/tokenize", content=prompt)["tokens"])
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_a_stream_adds_up_to_the_whole_answer(chat):
    whole = chat()
    *chunks, last = chat(stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    pieces = [choice.delta.content for choice in choices if choice.delta.content]
    assert choices[0].delta.role == "assistant"
    assert len(pieces) > 3
    assert "".join(pieces) == whole.choices[0].message.content
    assert choices[-1].finish_reason == whole.choices[0].finish_reason
    assert last.choices == []
    assert last.usage.completion_tokens == whole.usage.completion_tokens


def test_max_tokens_cuts_an_answer_short(chat):
    reply = chat(max_tokens=3)
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.completion_tokens == 3


def test_a_stop_string_that_spans_tokens_is_never_sent(chat):
    before, found, _ = chat().choices[0].message.content.partition("ce is Pa")
    assert found
    assert chat(stop=found).choices[0].message.content == before
    chunks = chat(stop=[found], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == before


def test_a_schema_shapes_the_answer(client):
    class Place(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)
        continent: Literal["Asia", "Europe"]
        stars: int = pydantic.Field(ge=1, le=5)

    fields = GREEDY | {"messages": QUESTION, "max_tokens": 100}
    reply = client.chat.completions.parse(**fields, response_format=Place)
    assert "Paris" in reply.choices[0].message.parsed.city


def test_logprobs_describe_each_token(chat):
    (choice,) = chat(max_tokens=5, logprobs=True, top_logprobs=3).choices
    tokens = choice.logprobs.content
    assert "".join(token.token for token in tokens) == choice.message.content
    for token in tokens:
        logprobs = [rival.logprob for rival in token.top_logprobs]
        assert len(logprobs) == 3
        assert logprobs == sorted(logprobs, reverse=True)
        assert (token.token, token.logprob) == (
            token.top_logprobs[0].token,
            logprobs[0],
        )
        assert 0.1 < sum(map(math.exp, logprobs)) < 1.001
        assert bytes(token.bytes).decode() == token.token


def test_usage_counts_the_tokens_that_a_later_turn_reuses(chat):
    messages = [{"role": "system", "content": ledger(20)}, *QUESTION]
    first = chat(messages=messages, max_tokens=4)
    messages += [first.choices[0].message, {"role": "user", "content": "And of Spain?"}]
    second = chat(messages=messages, max_tokens=1)
    assert first.usage.prompt_tokens_details.cached_tokens < 10
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert 256 <= cached < second.usage.prompt_tokens


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_text_is_continued(client):
    fields = GREEDY | {"prompt": "One, two, three, four,", "max_tokens": 4}
    text = client.completions.create(**fields).choices[0].text
    assert text.startswith(" five")
    chunks = client.completions.create(**fields, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_clients_at_once_get_their_own_answers(chat):
    def ask(country):
        question = {"role": "user", "content": f"What is the capital of {country}?"}
        return chat(messages=[question], max_tokens=12).choices[0].message.content

    capitals = {"Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
    with ThreadPoolExecutor(len(capitals)) as pool:
        for answer, capital in zip(pool.map(ask, capitals), capitals.values()):
            assert capital in answer


BAD_SCHEMA = {"name": "place", "schema": {"type": "town"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": "hot"}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": ledger(200)}]}, "context"),
        (
            {"response_format": {"type": "json_schema", "json_schema": BAD_SCHEMA}},
            "town",
        ),
    ],
)
def test_a_bad_request_raises_with_its_cause(chat, fields, cause, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(**fields, stream=stream)
    assert cause in raised.value.body["message"]


def test_only_the_right_key_is_taken(locked):
    with pytest.raises(openai.AuthenticationError):
        connect(locked, "barley").models.list()
    assert len(connect(locked, "sesame").models.list().data) == 1
