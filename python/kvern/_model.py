"""A loaded model: texts, batches, embeddings and logits."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._answer import Answer, Reply
from ._options import Message, ModelOptions, Options


def download(repository: str) -> Path:
    """Fetches `OWNER/NAME[:QUANT]` from Hugging Face, as `-hf` does, and returns its path."""
    return _native.download(repository)


class Model:
    """A GGUF file or a Hugging Face folder, on the best device.

    Threads may share one. Their texts are then generated together, as a batch's are.
    """

    def __init__(
        self, path: str | PathLike[str], **options: Unpack[ModelOptions]
    ) -> None:
        self._native = _native.Model(path, options)

    @property
    def device(self) -> str:
        return self._native.device

    @property
    def context(self) -> int:
        """The most tokens of one prompt and its answer."""
        return self._native.context

    def tokenize(self, text: str, *, special: bool = True) -> list[int]:
        """With `special`, any BOS is added, and a control token's name is that token."""
        return self._native.tokenize(text, special)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._native.detokenize(tokens)

    def generate(
        self, prompt: str | Sequence[Message], **options: Unpack[Options]
    ) -> Answer:
        """Continues a text as it is, or answers a list of messages."""
        if isinstance(prompt, str):
            job = self._native.start_completion(self.tokenize(prompt), options)
        else:
            job = self._native.start_chat(prompt, options)
        return Answer(self._native, job)

    def batch(
        self, prompts: Iterable[str | Sequence[Message]], **options: Unpack[Options]
    ) -> list[Reply]:
        """Generates several texts, `slots` at a time, in far less time than one by one."""
        _refuse_one_text(prompts)
        answers: list[Answer] = []
        try:
            for prompt in prompts:
                answers.append(self.generate(prompt, **options))
            return [answer.read() for answer in answers]
        finally:
            for answer in answers:
                answer.close()

    def embed(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """Returns `[texts, width]`, with each row of length 1."""
        _refuse_one_text(texts)
        jobs: list[int] = []
        try:
            for text in texts:
                jobs.append(self._native.start_embedding(self.tokenize(text)))
            for job in jobs:
                while not self._native.advance(job)[1]:
                    pass
        finally:
            rows = [self._native.close(job)[1] for job in jobs]
        if not rows:
            return np.empty((0, 0), np.float32)
        vectors = np.stack([np.frombuffer(row, np.float32) for row in rows])
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        np.divide(vectors, lengths, out=vectors, where=lengths > 0)
        return vectors

    def logits(
        self, prompt: str | Sequence[int], *, last: int | None = None
    ) -> NDArray[np.float32]:
        """Returns `[tokens, vocabulary]`: what follows each token, or each of the `last`."""
        tokens = self.tokenize(prompt) if isinstance(prompt, str) else prompt
        data = self._native.logits(tokens, len(tokens) if last is None else last)
        return np.frombuffer(data, np.float32).reshape(-1, self._native.vocab_size)


def _refuse_one_text(texts: object) -> None:
    if isinstance(texts, str):
        raise TypeError("expected a list of texts, not one text")
