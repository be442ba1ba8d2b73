"""Answers a question through kvern's C ABI, with nothing but ctypes. Ctrl-C cancels the answer."""

import argparse
import ctypes
import os
import signal
import sys
import threading
from contextlib import ExitStack
from ctypes import (
    POINTER,
    byref,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_void_p,
    sizeof,
)

# The constants and structs of kvern.h that this program uses.
ABI_VERSION = 1
OK = 0
BUFFER_TOO_SMALL = 3
CHAT_ADD_GENERATION_PROMPT = 1


class Message(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("role", c_char_p),
        ("content", c_char_p),
        ("content_length", c_size_t),
    )


class SessionOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("key_type", c_char_p),
        ("value_type", c_char_p),
        ("context", c_size_t),
        ("step_tokens", c_size_t),
        ("gpu_layers", c_int64),
    )


class GenerateOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("max_tokens", c_int64),
        ("seed", c_int64),
        ("temperature", c_float),
        ("top_p", c_float),
        ("min_p", c_float),
        ("repeat_penalty", c_float),
        ("repeat_last_n", c_size_t),
        ("top_k", c_uint32),
        ("flags", c_uint32),
    )


class Summary(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("prompt_tokens", c_size_t),
        ("reused_tokens", c_size_t),
        ("generated_tokens", c_size_t),
        ("prompt_seconds", c_double),
        ("decode_seconds", c_double),
        ("seed", c_int64),
        ("stop", c_int32),
        ("reserved", c_uint32),
    )


TextCallback = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(ctypes.c_char), c_size_t)


class Kvern:
    """The shared library. Each argument is a ctypes value, so no prototypes are needed."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.library.kvern_last_error.restype = c_char_p
        if self.library.kvern_abi_version() != ABI_VERSION:
            raise OSError(f"{path} does not have version {ABI_VERSION} of kvern's ABI")

    def call(self, function: str, *arguments: object, allowing: int = OK) -> None:
        if self.library[f"kvern_{function}"](*arguments) not in (OK, allowing):
            raise OSError(self.library.kvern_last_error().decode())

    def handle(
        self, stack: ExitStack, kind: str, verb: str, *arguments: object
    ) -> c_void_p:
        """Makes a handle that is freed when `stack` closes."""
        handle = c_void_p()
        self.call(f"{kind}_{verb}", *arguments, byref(handle))
        stack.callback(self.call, f"{kind}_free", handle)
        return handle


def chat_tokens(
    kvern: Kvern, model: c_void_p, question: bytes
) -> "ctypes.Array[c_uint32]":
    message = Message(sizeof(Message), b"user", question, len(question))
    chat = (model, byref(message), c_size_t(1), c_uint32(CHAT_ADD_GENERATION_PROMPT))
    length = c_size_t()
    kvern.call(
        "chat_tokenize",
        *chat,
        None,
        c_size_t(0),
        byref(length),
        allowing=BUFFER_TOO_SMALL,
    )
    tokens = (c_uint32 * length.value)()
    kvern.call("chat_tokenize", *chat, tokens, length, byref(length))
    return tokens


def print_answer(
    kvern: Kvern, session: c_void_p, prompt: "ctypes.Array[c_uint32]"
) -> None:
    # An exception cannot pass through C, so Ctrl-C and a closed pipe cancel instead.
    interrupted = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())

    def on_text(_: None, text: "ctypes._Pointer[ctypes.c_char]", length: int) -> bool:
        try:
            os.write(sys.stdout.fileno(), ctypes.string_at(text, length))
        except BrokenPipeError:
            return True
        return interrupted.is_set()

    options, summary = GenerateOptions(), Summary(sizeof(Summary))
    kvern.call("generate_options_init", byref(options), c_size_t(sizeof(options)))
    options.temperature = 0
    options.max_tokens = 64
    stream = (byref(options), TextCallback(on_text), None, byref(summary))
    kvern.call("generate", session, prompt, c_size_t(len(prompt)), *stream)
    print(f"\ngenerated: {summary.generated_tokens} tokens", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "library", help="the path of libkvern_ffi.so or libkvern_ffi.dylib"
    )
    parser.add_argument(
        "model", type=os.fsencode, help="a GGUF file or a Hugging Face folder"
    )
    parser.add_argument("question", type=os.fsencode)
    parser.add_argument("--device", type=os.fsencode, default="auto")
    parser.add_argument("--cache-type", type=os.fsencode, default="kv4")
    args = parser.parse_args()

    kvern = Kvern(args.library)
    with ExitStack() as stack:
        model = kvern.handle(stack, "model", "open", args.model)
        device = kvern.handle(stack, "device", "open", args.device, c_size_t(0))
        options = SessionOptions()
        kvern.call("session_options_init", byref(options), c_size_t(sizeof(options)))
        options.key_type = options.value_type = args.cache_type
        session = kvern.handle(stack, "session", "new", model, device, byref(options))
        print_answer(kvern, session, chat_tokens(kvern, model, args.question))


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"error: {error}")
