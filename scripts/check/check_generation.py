"""Has a real model continue a text on one device, with each of some cache types.

    python3 scripts/check/check_generation.py target/release/kvern Metal0 kv4 tbq4_0

Each type goes through `kvern run` and through the server's `/completion`. The model is
SmolLM2-135M-Instruct, which is downloaded. It must count on, with every op on the device.
"""

import argparse
import json
import re
import subprocess
import sys
import urllib.request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It is over 128 tokens, so that a page is sealed.
PROMPT = ", ".join(str(number) for number in range(1, 38)) + ","
WANTED = " 38, 39,"
TOKENS = 8


def through_run(kvern: str, flags: list[str]) -> tuple[str, str]:
    """The text, and the log."""
    sampling = ["-no-cnv", "-p", PROMPT, "-n", str(TOKENS), "--temp", "0"]
    done = subprocess.run(
        [kvern, "run", *flags, *sampling], capture_output=True, text=True, check=False
    )
    return done.stdout, done.stderr


def through_server(kvern: str, flags: list[str]) -> tuple[str, str]:
    command = [kvern, "serve", *flags, "--port", "0", "--no-warmup"]
    body = {"prompt": PROMPT, "n_predict": TOKENS, "temperature": 0}
    log = ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or []:
                log += line
                if address := re.search(r"listening on (http://\S+)", line):
                    url = f"{address[1].rstrip('/')}/completion"
                    with urllib.request.urlopen(
                        url, json.dumps(body).encode()
                    ) as reply:
                        return json.load(reply)["content"], log
        finally:
            server.terminate()
    return "", log


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kvern", help="the binary")
    parser.add_argument("device")
    parser.add_argument("types", nargs="+", help="cache types")
    arguments = parser.parse_args()
    failures = 0
    for cache in arguments.types:
        flags = ["-hf", MODEL, "--device", arguments.device, "-c", "512"]
        flags += ["-ctk", cache, "-ctv", cache]
        for way in [through_run, through_server]:
            text, log = way(arguments.kvern, flags)
            is_right = text.startswith(WANTED) and not re.search("fallback:|wrong", log)
            print(f"{cache}, {way.__name__}: {text!r}", flush=True)
            if not is_right:
                failures += 1
                print(f"FAILED. It should be {WANTED!r}, from the device alone.\n{log}")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
