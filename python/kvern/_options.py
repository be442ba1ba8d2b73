"""The keyword arguments of models and of texts. `None` leaves an option at its default."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

Message = dict[str, Any]
"""A turn in OpenAI's form, such as `{"role": "user", "content": "Hello"}`."""


class ModelOptions(TypedDict, total=False):
    """How a model is loaded."""

    device: str | None
    """`auto`, `cpu`, `gpu`, or names from `kvern devices`."""
    threads: int | None
    context: int | None
    """The most tokens of one prompt and its answer; by default, what the model was trained for."""
    cache_type_k: str | None
    """`kv4` by default, as is the next."""
    cache_type_v: str | None
    gpu_layers: int | None
    slots: int | None
    """How many texts are generated at once; by default, 4."""
    chat_template: str | None
    """Jinja, or a name such as `chatml`."""
    pooling: Literal["mean", "cls", "last"] | None
    """For embeddings; by default, the model's own, or else `last`."""


class Options(TypedDict, total=False):
    """How a text is generated. Sampling defaults to what the model recommends."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: dict[int, float] | None
    schema: dict[str, Any] | None
    """A JSON schema that the text must follow."""
    grammar: str | None
    """The same in GBNF."""
    tools: Sequence[dict[str, Any]] | None
    """In OpenAI's or Anthropic's form."""
    tool_choice: str | None
    """`auto`, `none`, `required`, or a tool's name."""
    thinking: bool | None
    thinking_budget: int | None
    template_variables: dict[str, Any] | None
