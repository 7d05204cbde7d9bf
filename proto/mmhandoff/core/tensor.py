"""Tensor handles, and the dtypes that they may name."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import NDArray

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.value import Value

Array = NDArray[Any]

ROW_DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
POSITION_DTYPES: dict[str, np.dtype[Any]] = {"int32": np.dtype("<i4"), "int64": np.dtype("<i8")}
DTYPES = ROW_DTYPES | POSITION_DTYPES


def checksum(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def bytes_of(array: Array) -> memoryview:
    """A flat view of a contiguous array's bytes. `memoryview(array)` fails on bfloat16."""
    return array.reshape(-1).view(np.uint8).data


@dataclass(frozen=True)
class InlineBytes(Value):
    """A tensor's bytes, carried in the handoff itself, and their XXH3-64 checksum."""

    data: bytes = field(repr=False)
    checksum: int


@dataclass(frozen=True)
class Lease(Value):
    """An encoder's promise to hold one item's rows until the lease is released or expires.

    Attributes:
        id: A secret. Whoever knows it can read the rows.
        address: The gRPC target of the encoder.
        expires_at: Unix time on the encoder's clock, as of the grant. Renewal does not update it.
        locations: Encoded `Location` messages, which offer quicker transports than gRPC.
        pending: Whether rows were still being computed when the handoff left. A fetch waits.
    """

    id: str = field(repr=False)
    address: str
    expires_at: float = 0.0
    locations: tuple[bytes, ...] = ()
    pending: bool = False


@dataclass(frozen=True)
class TensorHandle(Value):
    """A tensor's dtype and shape, with its bytes or with a lease by which to fetch them."""

    dtype: str
    shape: tuple[int, ...]
    source: InlineBytes | Lease | None = None

    @classmethod
    def inline(cls, array: Array) -> TensorHandle:
        """A handle that carries a copy of `array`."""
        if array.dtype not in DTYPES.values():
            raise InvalidRequestError(
                "argument.invalid", f"dtype {array.dtype} is not one of {', '.join(DTYPES)}"
            )
        data = array.tobytes()
        return cls(array.dtype.name, array.shape, InlineBytes(data, checksum(data)))

    @property
    def num_bytes(self) -> int:
        """The size of the whole tensor."""
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def array(self) -> Array:
        """A read-only numpy view of inline bytes. Leased rows must be fetched first."""
        if not isinstance(self.source, InlineBytes):
            raise InvalidRequestError(
                "argument.invalid", "this tensor is not inline; fetch it from its encoder first"
            )
        return np.frombuffer(self.source.data, DTYPES[self.dtype]).reshape(self.shape)
