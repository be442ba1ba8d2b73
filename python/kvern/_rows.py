"""The published row formats, such as `tbq4_0`, `tbq3_0` and `q4_polar`, with no model."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native


def encode_rows(cache_type: str, values: ArrayLike) -> NDArray[np.uint8]:
    """Turns `[..., width]` values into `[..., bytes of a row]`."""
    rows = np.ascontiguousarray(values, np.float32)
    *shape, width = rows.shape
    size = _native.row_bytes(cache_type, width)
    data = _native.encode_rows(cache_type, rows.tobytes(), width)
    return np.frombuffer(data, np.uint8).reshape(*shape, size)


def decode_rows(
    cache_type: str, rows: NDArray[np.uint8], width: int, *, qjl: bool = False
) -> NDArray[np.float32]:
    """The inverse. `qjl` applies `q4_polar`'s residual bit."""
    size = _native.row_bytes(cache_type, width)
    if rows.dtype != np.uint8 or rows.shape[-1:] != (size,):
        raise ValueError(
            f"a {cache_type} row of {width} values is {size} of uint8, "
            f"and this array is {rows.shape} of {rows.dtype}"
        )
    data = _native.decode_rows(cache_type, rows.tobytes(), width, qjl)
    return np.frombuffer(data, np.float32).reshape(*rows.shape[:-1], width)
