"""Has the real Claude Code, Codex and opencode each make a tool round trip through `kvern serve`.

    npm install --prefix agents @anthropic-ai/claude-code @openai/codex opencode-ai
    python scripts/check/check_agents.py target/release/kvern agents/node_modules/.bin

The model is a parrot, which thinks, asks for `cat note.txt`, and then answers. Each client gets an
empty home, a clean environment and a dummy key. Everything runs in a network of loopback alone,
since the clients try to reach the internet, so this needs Linux and `unshare`.
"""

import argparse
import fcntl
import json
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "models"))

from parrot import write_parrot

URL = "http://127.0.0.1:8080"
QUESTION = "Read note.txt"
ANSWER = "The note has been read, and that is all."
PAGE_TOKENS = 128
# Seconds. It only ends a hang.
PATIENCE = 600

CODEX_CONFIG = f"""
model = "local"
model_provider = "kvern"
model_context_window = 131072
check_for_update_on_startup = false
[analytics]
enabled = false
[feedback]
enabled = false
[model_providers.kvern]
name = "kvern"
base_url = "{URL}/v1"
env_key = "KVERN_API_KEY"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"""
OPENCODE_CONFIG = {
    "autoupdate": False,
    "share": "disabled",
    "enabled_providers": ["kvern"],
    "provider": {
        "kvern": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{URL}/v1", "apiKey": "dummy"},
            "models": {"local": {"limit": {"context": 131072, "output": 4096}}},
        }
    },
}


@dataclass(frozen=True)
class Agent:
    command: list[str]
    variables: dict[str, str]
    # By path in its home.
    files: dict[str, str]
    tool: str
    arguments: dict[str, str]


def switched_on(prefix: str, names: str) -> dict[str, str]:
    return {prefix + name: "1" for name in names.split()}


AGENTS = {
    "claude": Agent(
        ["claude", "--model", "local", "--allowedTools", "Bash(cat:*)", "-p"],
        {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": "dummy"}
        | {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072"}
        | switched_on("DISABLE_", "TELEMETRY AUTOUPDATER ERROR_REPORTING")
        | switched_on("CLAUDE_CODE_DISABLE_", "NONESSENTIAL_TRAFFIC"),
        {},
        "Bash",
        {"command": "cat note.txt"},
    ),
    "codex": Agent(
        ["codex", "exec", "--skip-git-repo-check"],
        {"KVERN_API_KEY": "dummy"},
        {".codex/config.toml": CODEX_CONFIG},
        "exec_command",
        {"cmd": "cat note.txt"},
    ),
    "opencode": Agent(
        ["opencode", "run", "--title", "check", "-m", "kvern/local"],
        switched_on(
            "OPENCODE_DISABLE_",
            "AUTOUPDATE MODELS_FETCH LSP_DOWNLOAD DEFAULT_PLUGINS CLAUDE_CODE",
        ),
        {".config/opencode/opencode.json": json.dumps(OPENCODE_CONFIG)},
        "bash",
        {"command": "cat note.txt"},
    ),
}


@dataclass(frozen=True)
class Counts:
    """The tokens of one request, from the server's log."""

    prompt: int
    cached: int
    generated: int


def isolate() -> None:
    """Starts this script again in a network of its own, and there brings loopback up."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        os.execvp("unshare", ["unshare", "-rn", sys.executable, *sys.argv])
    set_flags, is_up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", is_up))


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("the server did not start")
        time.sleep(0.1)


def converse(agent: Agent, clients: Path, folder: Path, question: str) -> str:
    home, project = folder / "home", folder / "project"
    for name, text in {"tmp/.keep": "", **agent.files}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    project.mkdir(exist_ok=True)
    (project / "note.txt").write_text("High water is at six.\n")
    path = f"{clients}{os.pathsep}{os.environ['PATH']}"
    basics = {"PATH": path, "HOME": str(home), "TMPDIR": str(home / "tmp")}
    done = subprocess.run(
        [*agent.command, question],
        env=basics | agent.variables,
        cwd=project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    return done.stdout if done.returncode == 0 else f"failed: {done.stderr}"


def check(name: str, kvern: Path, clients: Path, folder: Path) -> bool:
    agent = AGENTS[name]
    call = json.dumps({"name": agent.tool, "arguments": agent.arguments})
    first = f"<think>\nI should look.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    model = write_parrot(folder / "parrot.gguf", first, ANSWER)
    log = folder / "log"
    command = [str(kvern), "serve", "-m", str(model), "--device", "cpu", "--temp", "0"]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as server:
        try:
            wait_until(lambda: "listening" in log.read_text())
            said = converse(agent, clients, folder, QUESTION)
            converse(agent, clients, folder, "What does the note say?")
        finally:
            server.terminate()

    lines = re.findall(r"prompt=(\d+) cached=(\d+) generated=(\d+)", log.read_text())
    requests = [Counts(*map(int, line)) for line in lines]
    if ANSWER not in said or len(requests) != 4:
        print(f"{name}: no round trip\n{said}\n{log.read_text()}")
        return False
    opening, second, other, _ = requests
    again = opening.prompt + opening.generated - second.cached
    print(
        f"{name}: {opening.prompt} tokens, then {second.prompt - second.cached} more, "
        f"of which {again} had been computed before; "
        f"another conversation reuses {other.cached} of {other.prompt}"
    )
    return again <= PAGE_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kvern", type=Path, help="the binary")
    parser.add_argument("clients", type=Path, help="the folder with their commands")
    parser.add_argument("--only", choices=AGENTS)
    arguments = parser.parse_args()
    isolate()
    outcomes = []
    for name in [arguments.only] if arguments.only else AGENTS:
        with tempfile.TemporaryDirectory() as folder:
            paths = arguments.kvern.resolve(), arguments.clients.resolve(), Path(folder)
            outcomes.append(check(name, *paths))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
