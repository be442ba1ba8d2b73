#!/usr/bin/env python3
"""Builds this system's archive of the `kvern` command and its wheel, and runs a model with each.

pip install maturin
scripts/build/build_release.py x86_64-linux dist
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
IS_WINDOWS = os.name == "nt"
NOTICES = [
    "README.md",
    "LICENSE-MIT",
    "LICENSE-APACHE",
    "crates/kvern-server/src/page/vendor/LICENSES.txt",
]


def run(*words: str | Path) -> None:
    subprocess.run(words, cwd=ROOT, check=True)


def generate_with(command: Path) -> None:
    run(command, "run", "-m", "testdata/tiny-llama/hf", "-p", "Hello", "-n", "8")


def build_archive(name: str, into: Path, scratch: Path) -> None:
    run("cargo", "build", "--release", "--locked", "--bin", "kvern")
    built = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    command = "kvern.exe" if IS_WINDOWS else "kvern"
    (scratch / name).mkdir()
    for file in [built / command, *map(Path, NOTICES)]:
        shutil.copy(ROOT / file, scratch / name)
    generate_with(scratch / name / command)
    kind = "zip" if IS_WINDOWS else "gztar"
    shutil.make_archive(str(into / name), kind, scratch, name)


def build_wheel(into: Path, scratch: Path) -> None:
    run(sys.executable, "-m", "maturin", "build", "--release", "--out", scratch)
    [wheel] = scratch.glob("*.whl")
    venv.create(scratch / "venv", with_pip=True)
    programs = scratch / "venv" / ("Scripts" if IS_WINDOWS else "bin")
    run(programs / "python", "-m", "pip", "install", "--quiet", wheel)
    generate_with(programs / "kvern")
    shutil.copy(wheel, into)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", help="for the archive's name")
    parser.add_argument("into", type=Path)
    arguments = parser.parse_args()
    into = arguments.into.resolve()
    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        build_archive(f"kvern-{arguments.system}", into, Path(scratch))
        build_wheel(into, Path(scratch))


if __name__ == "__main__":
    main()
