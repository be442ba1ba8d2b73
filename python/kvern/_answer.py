"""A text as it is generated, and once it has ended."""

import json
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from . import _native
from ._options import Message


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A whole text, or as much as was read of it."""

    message: Message
    """The assistant's turn, for the next request."""
    finish_reason: Literal["stop", "length", "tool_calls", "cancelled"]
    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens did not have to be computed."""
    generated_tokens: int

    @property
    def text(self) -> str:
        return str(self.message["content"])

    @property
    def reasoning(self) -> str:
        return str(self.message.get("reasoning_content", ""))

    @property
    def tool_calls(self) -> list[ToolCall]:
        functions = (call["function"] for call in self.message.get("tool_calls", []))
        return [
            ToolCall(name=function["name"], arguments=json.loads(function["arguments"]))
            for function in functions
        ]


class Answer:
    """A text that is generated as it is iterated over. Leaving the loop ends it."""

    def __init__(self, model: _native.Model, job: int) -> None:
        self._model = model
        self._job = job
        self._reply: Reply | None = None
        self._on_close: Callable[[Reply], None] | None = None
        # An answer that is dropped must not keep its slot.
        self._release = weakref.finalize(self, model.close, job)
        self._release.atexit = False

    def __iter__(self) -> Iterator[str]:
        try:
            while self._reply is None:
                text, has_ended = self._model.advance(self._job)
                if has_ended:
                    self.close()
                if text:
                    yield text
        finally:
            self.close()

    def read(self) -> Reply:
        """Generates the rest, and returns the whole."""
        for _ in self:
            pass
        return self.close()

    def close(self) -> Reply:
        """Ends the text here, if it has not ended, and returns what there is of it."""
        if self._reply is None:
            self._release.detach()
            report, _ = self._model.close(self._job)
            self._reply = Reply(**json.loads(report))
            if self._on_close:
                self._on_close(self._reply)
        return self._reply
