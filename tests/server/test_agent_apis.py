"""Thinking and tools through the official clients of the three chat APIs. The model is a parrot."""

import json

import anthropic
import openai
import pytest
from harness import PATIENCE, serve
from parrot import write_parrot

ARGUMENTS = {"port": 'Le "Conquet", Finistère'}
CALL = json.dumps({"name": "sea__tide", "arguments": ARGUMENTS}, ensure_ascii=False)
FIRST = (
    f"<think>\nLook it up.\n</think>\n\nOne moment.\n<tool_call>\n{CALL}\n</tool_call>"
)
SECOND = "High water is at six."
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
QUESTION = {"role": "user", "content": "When is the tide?"}
IMAGE = "data:image/png;base64,AAAA"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_parrot(tmp_path_factory.mktemp("model") / "a.gguf", FIRST, SECOND)
    with serve("-m", model, "--temp", "0", "-c", "4096", "--api-key", "k") as server:
        server.headers["x-api-key"] = "k"
        yield server


def options():
    return {"api_key": "k", "timeout": PATIENCE, "max_retries": 0}


@pytest.fixture
def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", **options())


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, **options())


def ask_claude(claude, stream, **fields):
    tools = [{"name": "sea__tide", "input_schema": SCHEMA}]
    fields = {"model": "x", "max_tokens": 999, "tools": tools, **fields}
    if not stream:
        return claude.messages.create(**fields)
    with claude.messages.stream(**fields) as events:
        return events.get_final_message()


def respond(gpt, stream, **fields):
    tide = {"type": "function", "name": "tide", "parameters": SCHEMA}
    tools = [{"type": "namespace", "name": "sea", "tools": [tide]}]
    fields = {"model": "x", "tools": [*tools, {"type": "web_search"}], **fields}
    if not stream:
        return gpt.responses.create(**fields)
    events = list(gpt.responses.create(stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type.endswith("output_item.done")]
    assert done == events[-1].response.output
    return events[-1].response


def test_a_chat_streams_a_calls_arguments_as_they_come(gpt):
    function = {"name": "sea__tide", "parameters": SCHEMA}
    fields = {"model": "x", "tools": [{"type": "function", "function": function}]}
    chunks = gpt.chat.completions.create(messages=[QUESTION], stream=True, **fields)
    choices = [chunk.choices[0] for chunk in chunks]
    pieces = [call for choice in choices for call in choice.delta.tool_calls or []]
    assert len(pieces) > 3 and {piece.index for piece in pieces} == {0}
    assert pieces[0].function.name == "sea__tide" and pieces[1].id is None
    assert json.loads("".join(it.function.arguments for it in pieces)) == ARGUMENTS
    assert choices[-1].finish_reason == "tool_calls"

    first = gpt.chat.completions.create(messages=[QUESTION], **fields)
    turn = first.choices[0].message
    assert (turn.reasoning_content, turn.content) == ("Look it up.", "One moment.")
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "6"}
    second = gpt.chat.completions.create(messages=[QUESTION, turn, result], **fields)
    assert second.choices[0].message.content == SECOND
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert cached == first.usage.total_tokens - 1


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_client_makes_a_round_trip(claude, stream):
    first = ask_claude(claude, stream, messages=[QUESTION])
    thinking, text, call = first.content
    assert (thinking.thinking, text.text) == ("Look it up.", "One moment.")
    assert (call.name, call.input) == ("sea__tide", ARGUMENTS)
    assert first.stop_reason == "tool_use"

    image = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    blocks = [{"type": "text", "text": "6"}, {"type": "image", "source": image}]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": blocks}
    turns = [{"role": "assistant", "content": first.content}]
    turns += [{"role": "user", "content": [result]}]
    second = ask_claude(claude, stream, messages=[QUESTION, *turns])
    assert [block.text for block in second.content] == [SECOND]
    assert second.stop_reason == "end_turn"
    usage = first.usage
    total = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
    assert second.usage.cache_read_input_tokens >= total - 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_makes_a_round_trip_with_a_namespaced_tool(gpt, stream):
    rules = [{"role": "developer", "content": text} for text in ["One.", "Two."]]
    picture = {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]}
    start = [*rules, picture, QUESTION, rules[0]]
    first = respond(gpt, stream, input=start, instructions="Be brief.")
    thinking, _, call = first.output
    assert thinking.content[0].text == "Look it up."
    assert first.output_text == "One moment."
    assert (call.namespace, call.name) == ("sea", "tide")
    assert json.loads(call.arguments) == ARGUMENTS
    assert first.usage.output_tokens_details.reasoning_tokens > 0

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "6"}
    whole = [*start, *first.output, result]
    second = respond(gpt, stream, input=whole, instructions="Be brief.")
    assert (second.status, second.output_text) == ("completed", SECOND)
    cached = second.usage.input_tokens_details.cached_tokens
    assert cached >= first.usage.total_tokens - 1


def test_a_custom_tools_input_is_held_to_its_grammar(gpt):
    lark = 'start: "Le \\"" /[a-z]{3}/ "\\"\\n" "é"'
    grammar = {"type": "grammar", "syntax": "lark", "definition": lark}
    tools = [{"type": "custom", "name": "sea__tide", "format": grammar}]
    events = list(
        gpt.responses.create(
            model="x", input="Go.", tools=tools, parallel_tool_calls=False, stream=True
        )
    )
    call = events[-1].response.output[-1]
    assert call.type == "custom_tool_call"
    assert call.input[:4] == 'Le "' and call.input[7:] == '"\né'
    deltas = [it.delta for it in events if it.type.endswith("call_input.delta")]
    assert len(deltas) > 1 and "".join(deltas) == call.input


def test_conversations_share_a_prefix_whatever_their_version_marker(claude):
    def cached(version, question):
        texts = [f"x-anthropic-billing-header: {version}", "Rule. " * 100]
        environment = {"role": "system", "content": "Place. " * 100}
        answer = ask_claude(
            claude,
            False,
            system=[{"type": "text", "text": text} for text in texts],
            messages=[{"role": "user", "content": question}, environment],
        )
        return answer.usage.input_tokens

    assert cached("a1", "First?") > 1300
    assert cached("b2", "Second?") < 200


def test_a_tool_that_a_search_finds_leaves_the_start_of_the_prompt_alone(claude):
    search = {"name": "search", "input_schema": SCHEMA}
    tide = {"name": "sea__tide", "input_schema": SCHEMA, "defer_loading": True}
    found = [{"type": "tool_reference", "tool_name": "sea__tide"}]
    call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    turns = [QUESTION, {"role": "assistant", "content": [call]}]
    turns += [{"role": "user", "content": [result]}, QUESTION]

    def count(messages, tools):
        counted = claude.messages.count_tokens(
            model="x", messages=messages, tools=tools
        )
        return counted.input_tokens

    assert count([QUESTION], [tide, search]) == count([QUESTION], [search])
    answer = ask_claude(claude, False, messages=turns, tools=[tide, search])
    assert answer.content[-1].name == "sea__tide"
    usage = answer.usage
    assert count(turns, [tide, search]) == (
        usage.input_tokens + usage.cache_read_input_tokens
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_cut_short_says_so(claude, gpt, stream):
    stopped = ask_claude(claude, stream, messages=[QUESTION], stop_sequences=["mom"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "mom")
    assert stopped.content[-1].text == "One "
    in_call = FIRST.index("Conquet") // 7
    cut = ask_claude(claude, stream, messages=[QUESTION], max_tokens=in_call)
    assert cut.stop_reason == "max_tokens"
    response = respond(gpt, stream, input="Go.", max_output_tokens=in_call)
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.output[-1].status == "incomplete"


def test_each_api_has_its_own_errors(claude, gpt):
    long = [{"role": "user", "content": "a" * 5000}]
    with pytest.raises(anthropic.BadRequestError) as raised:
        claude.messages.create(model="x", max_tokens=1, messages=long)
    assert raised.value.body["type"] == "error"
    assert raised.match(r"prompt is too long: 50\d\d tokens > 4096 maximum")
    with pytest.raises(anthropic.AuthenticationError) as raised:
        ask_claude(claude.with_options(api_key="wrong"), False, messages=[QUESTION])
    assert raised.value.body["error"]["type"] == "authentication_error"
    assert raised.value.body["type"] == "error"

    with pytest.raises(openai.BadRequestError) as raised:
        gpt.responses.create(model="x", input=long)
    assert raised.value.code == "context_length_exceeded"
    for fields, name in [
        ({"previous_response_id": "a"}, "previous_response_id"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
    ]:
        with pytest.raises(openai.BadRequestError) as raised:
            gpt.responses.create(**{"model": "x", "input": "a", **fields})
        assert raised.value.param == name


def test_the_limits_on_a_requests_cost_hold_on_each_route(server):
    turns = [{"role": "user", "content": ""}] * 40_000
    tools = [{"type": "custom", "name": "f"}] * 40_000
    for route, body in [
        ("/v1/messages", {"messages": turns}),
        ("/v1/messages/count_tokens", {"messages": turns[:1], "tools": tools}),
        ("/v1/responses", {"input": turns}),
        ("/v1/responses", {"input": "a", "tools": tools}),
        ("/infill", {"input_extra": [{"text": ""}] * 200_000}),
    ]:
        gap = {"input_prefix": "", "input_suffix": ""}
        response = server.post(route, json=body | gap)
        assert response.status_code == 400, route
        assert "limit of 100000 JSON values" in response.text
