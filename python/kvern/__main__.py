"""The `kvern` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would wait until the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["kvern", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
