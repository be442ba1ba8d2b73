"""`kvern chat` and `kvern run` in a pseudo-terminal."""

import json
import os
from contextlib import contextmanager

import pexpect
from harness import KVERN, PATIENCE, SMOL, TINY, ledger

UP = "\x1b[A"
# The editor asks the terminal to mark pastes whenever it starts to read a line.
READING = "\x1b[?2004h"


class Terminal(pexpect.spawn):
    def __init__(self, *arguments):
        line = [*map(str, arguments), "--device", "cpu", "-t", "1", "--temp", "0"]
        variables = os.environ | {"TERM": "xterm"}
        super().__init__(
            str(KVERN),
            line,
            timeout=PATIENCE,
            env=variables,
            encoding="utf-8",
            dimensions=(50, 200),
        )

    def enter(self, keys):
        """Returns what is shown until the next line is asked for."""
        self.send(keys + "\r")
        return self.wait_for_input()

    def wait_for_input(self):
        self.expect_exact(READING)
        return self.before

    def turns(self, folder):
        self.enter(f"/save {folder}/chat.json")
        saved = json.loads((folder / "chat.json").read_text())
        return [turn["content"] for turn in saved["messages"]]


@contextmanager
def chat(*flags):
    with Terminal("chat", *flags) as terminal:
        terminal.wait_for_input()
        yield terminal
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


def test_ctrl_c_stops_an_answer_and_keeps_the_conversation(tmp_path):
    with chat(*SMOL, "--ignore-eos") as terminal:
        terminal.send("What is the capital of France?\r")
        terminal.expect("Paris")
        terminal.sendintr()
        assert "Stopped." in terminal.wait_for_input()
        terminal.send("Half a thought\x03")
        assert "Ctrl-D leaves" in terminal.wait_for_input()
        question, answer = terminal.turns(tmp_path)
        assert question.endswith("France?") and "Paris" in answer


def test_a_long_prompt_shows_progress_and_can_be_stopped(tmp_path):
    (tmp_path / "ledger.txt").write_text(ledger(400))
    with chat(*SMOL) as terminal:
        terminal.enter(f"/read {tmp_path}/ledger.txt")
        terminal.send("Who bought rye?\r")
        terminal.expect(r"\d+ of \d+ tokens")
        terminal.sendintr()
        assert "Stopped." in terminal.wait_for_input()
        assert terminal.turns(tmp_path) == []


def test_a_paste_of_long_lines_is_one_whole_turn(tmp_path):
    paste = "blåbær " * 700 + "\n/clear\nThe end"
    with chat(*TINY, "-n", "1", "-c", "8192") as terminal:
        terminal.enter(f"\x1b[200~{paste}\x1b[201~")
        assert terminal.turns(tmp_path)[::2] == [paste]


def test_history_and_the_commands(tmp_path):
    (tmp_path / "note.txt").write_text("A note\n")
    with chat(*TINY, "-n", "4") as terminal:
        assert "/regen" in terminal.enter("/help")
        terminal.enter("One")
        terminal.enter(UP + " more")
        first = terminal.turns(tmp_path)
        assert first[::2] == ["One", "One more"]
        terminal.enter("/regen")
        assert terminal.turns(tmp_path) == first

        terminal.enter("/clear")
        assert "absent.json" in terminal.enter("/load absent.json")
        terminal.enter(f"/load '{tmp_path}/chat.json'")
        terminal.enter(f"/read {tmp_path}/note.txt")
        terminal.enter("Read it")
        assert terminal.turns(tmp_path)[:5] == [*first, "A note\n\nRead it"]


def test_run_with_no_prompt_says_so_and_does_not_wait():
    with Terminal("run", *TINY) as terminal:
        terminal.expect("error: .*prompt")
