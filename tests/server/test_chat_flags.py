"""The flags and files that shape a reply, in the server and in the terminal. The model is a parrot."""

import json
import subprocess

import pytest
from harness import KVERN, PATIENCE, serve
from parrot import write_parrot

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
THOUGHT = "<think>\nLet me see what it could be, at some length.\n</think>\n\n"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
USER = [{"role": "user", "content": "Go on."}]
PLAIN = "{{ messages[-1].content }}"


@pytest.fixture
def parrot(tmp_path):
    return lambda *texts, **more: write_parrot(tmp_path / "a.gguf", *texts, more=more)


def reply(model, *flags, **fields):
    with serve("-m", model, "--temp", "0", *flags) as server:
        answer = server.call("/v1/chat/completions", messages=USER, **fields)
    return answer["choices"][0]["message"]


def terminal(command, model, *flags, typed=""):
    line = [KVERN, command, "-m", model, "--device", "cpu", "--temp", "0", *flags]
    done = subprocess.run(
        line, input=typed, capture_output=True, text=True, timeout=PATIENCE, check=True
    )
    return done.stdout, done.stderr


def test_thinking_ends_at_its_budget(parrot):
    model = parrot(THOUGHT + "Yes.")
    whole = reply(model)
    assert whole["reasoning_content"].endswith("length.") and whole["content"] == "Yes."
    short = reply(model, "--reasoning-budget", "2", max_tokens=14)
    assert short["reasoning_content"] == "Let me see wh"


def test_a_stop_string_keeps_a_control_token_in_its_place(parrot):
    model = parrot("First part.<|note|>Second part.")
    assert reply(model, stop=["<|note|>"])["content"] == "First part."
    assert reply(model, stop=["note"])["content"] == "First part.Second part."


def test_a_template_named_for_tools_is_used_for_them(parrot):
    named = {
        "tokenizer.chat_template.tool_use": "{# <tool_call> arguments #}{{ tools }}"
    }
    model = parrot("Hello there", **{"tokenizer.chat_template": PLAIN}, **named)
    with serve("-m", model) as server:
        assert server.call("/apply-template", messages=USER)["prompt"] == "Go on."
        shown = server.call("/apply-template", messages=USER, tools=TOOLS)["prompt"]
    assert "tide" in shown and "Go on." not in shown


def test_another_template_is_given_by_name_or_in_a_file(parrot, tmp_path):
    model, path = parrot("Hello there"), tmp_path / "template.jinja"
    path.write_text("{{ enable_thinking | tojson }} " + PLAIN, encoding="utf-8-sig")
    for flags, prompt in [
        (["--chat-template", "vicuna"], "USER: Go on.\nASSISTANT:"),
        (["--chat-template-file", path], "true Go on."),
        (["--chat-template-file", path, "--reasoning", "off"], "false Go on."),
    ]:
        with serve("-m", model, *flags) as server:
            assert server.call("/apply-template", messages=USER)["prompt"] == prompt


def test_the_files_sampling_is_the_default_under_any_flag(parrot):
    recommended = {"general.sampling.temp": 0.25, "general.sampling.top_k": 7}
    with serve("-m", parrot("Hello there", **recommended), "--top-k", "9") as server:
        properties = server.get("/props").json()
    settings = properties["default_generation_settings"]["params"]
    assert (settings["temperature"], settings["top_k"]) == (0.25, 9)
    assert properties["eos_token"] == "<|im_end|>"


def test_a_gap_is_filled_up_to_the_end_of_its_file(parrot):
    model = parrot("return 1;\n    next();\n}<|file_sep|>another file")
    gap = {"input_prefix": "a<|note|>", "prompt": "b", "input_suffix": "c"}
    with serve("-m", model, "--temp", "0", "-c", "512") as server:
        extra = [{"filename": "x.c", "text": "d"}]
        answer = server.call("/infill", **gap, input_extra=extra)
        assert answer["content"] == "return 1;\n    next();\n}"
        assert answer["prompt"] == (
            "<|file_sep|>x.c\nd<|file_sep|>file\n"
            "<|fim_prefix|>a<|note|>b<|fim_suffix|>c<|fim_middle|>"
        )
        assert answer["tokens_evaluated"] == 26

        editors = {"samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 9999}
        answer = server.call("/infill", **gap, **editors, n_indent=2)
        assert answer["content"] == "return 1;\n    next();\n"
        large = {"input_prefix": "a" * 9000 + "!", "input_suffix": "?" + "c" * 9000}
        assert "a!<|fim_suffix|>?c" in server.call("/infill", **large)["prompt"]
        answer = server.call("/v1/completions", prompt="a", suffix="c", stop="\n")
        assert answer["choices"][0]["text"] == "return 1;"


def test_run_keeps_thinking_out_of_what_a_program_reads(parrot):
    model = parrot(THOUGHT + "Yes, or so.")
    assert terminal("run", model, "-p", "a", "-r", ", or")[0] == THOUGHT + "Yes\n"
    answer, log = terminal("run", model, "-p", "a", "-j", '{"const": [7]}')
    assert json.loads(answer) == [7] and "Let me see" in log
    grammar = ["--grammar", 'root ::= "x"{3}']
    assert terminal("run", model, "-p", "a", "-no-cnv", *grammar)[0] == "xxx\n"


def test_chat_prints_a_call_and_takes_its_result(parrot, tmp_path):
    path = tmp_path / "tools.json"
    path.write_text(json.dumps(TOOLS))
    model = parrot(CALL, "It is at six.")
    printed, _ = terminal("chat", model, "--tools-file", path, typed="When?\n6\n")
    call, answer = printed.splitlines()
    assert json.loads(call) == {"name": "tide", "arguments": {"port": "Brest"}}
    assert answer == "It is at six."
