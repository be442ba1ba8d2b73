"""A local LLM inference engine with a compressed KV cache.

>>> for text in kvern.Chat("model.gguf", temperature=0).send("Hello"):
...     print(text, end="")
"""

from ._answer import Answer, Reply, ToolCall
from ._chat import Chat
from ._model import Model, download
from ._native import ContextFullError, Error, __version__
from ._options import Message, ModelOptions, Options
from ._rows import decode_rows, encode_rows

__all__ = [
    "Answer",
    "Chat",
    "ContextFullError",
    "Error",
    "Message",
    "Model",
    "ModelOptions",
    "Options",
    "Reply",
    "ToolCall",
    "__version__",
    "decode_rows",
    "download",
    "encode_rows",
]
