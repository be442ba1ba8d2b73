import sys
from pathlib import Path

import pytest

# For the parrot.
sys.path.append(str(Path(__file__).resolve().parents[2] / "scripts/models"))
pytest.register_assert_rewrite("harness")

from harness import SMOL, TINY, serve


@pytest.fixture(scope="session")
def smol():
    with serve(*SMOL, "-c", "2048") as server:
        yield server


@pytest.fixture(scope="session")
def tiny():
    with serve(*TINY) as server:
        yield server


@pytest.fixture(scope="session")
def locked():
    """A server whose API key is `sesame`."""
    with serve(*TINY, "--api-key", "sesame") as server:
        yield server
