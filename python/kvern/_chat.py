"""A conversation."""

from collections.abc import Iterable
from os import PathLike
from typing import Unpack

from ._answer import Answer
from ._model import Model
from ._options import Message, Options


class Chat:
    """A conversation with a chat model. Each turn computes only what is new.

    The options hold for every turn, unless a turn has its own.
    """

    messages: list[Message]
    """The conversation so far, with as much of each answer as was read. It may be changed."""

    def __init__(
        self,
        model: Model | str | PathLike[str],
        *,
        system: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.model = model if isinstance(model, Model) else Model(model, slots=1)
        self.messages = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        self._options = options
        self._answer: Answer | None = None

    def send(self, text: str, **options: Unpack[Options]) -> Answer:
        """Starts the answer to a turn. After an error here, `messages` lacks the turn."""
        return self._ask([{"role": "user", "content": text}], options)

    def send_results(
        self, results: Iterable[str], **options: Unpack[Options]
    ) -> Answer:
        """The same for the results of the last answer's tool calls, in their order."""
        if isinstance(results, str):
            raise TypeError("expected a list of results, not one text")
        return self._ask([{"role": "tool", "content": it} for it in results], options)

    def _ask(self, turns: list[Message], options: Options) -> Answer:
        if self._answer:
            self._answer.close()
        answer = self.model.generate(self.messages + turns, **(self._options | options))
        # The answer fills this in. It refers to nothing else, so a dropped chat frees its model.
        message = {"role": "assistant", "content": ""}
        answer._on_close = lambda reply: message.update(reply.message)
        self.messages += [*turns, message]
        self._answer = answer
        return answer
