"""The handoff, the rules that it must keep, and its slicing. No I/O, no model and no torch.

A `Handoff` is a prompt as the encoder laid it out. An item is one image, video or audio clip. A pad
is a placeholder token, a row is the embedding of one pad, and a run is an unbroken stretch of one
item's pads.

    checked = check(from_bytes(data))
    window = checked.window(0, 512)  # token ids, positions and media mask of one prefill chunk
    embeddings = window.gather(rows)

The names here are the public ones. Submodules are not.
"""

from mmhandoff.core.checked import CheckedHandoff, check
from mmhandoff.core.envelope import from_json, from_msgpack, to_json, to_msgpack
from mmhandoff.core.errors import (
    CallCancelledError,
    CorruptDataError,
    DeadlineExceededError,
    InternalError,
    InvalidHandoffError,
    InvalidRequestError,
    LeaseLostError,
    LimitExceededError,
    MMHandoffError,
    NotAllowedError,
    OverloadedError,
    UnauthenticatedError,
    UnavailableError,
    Violation,
)
from mmhandoff.core.handoff import FrameGroup, Grid, Handoff, Item, Mrope, Span, Version
from mmhandoff.core.limits import Limits
from mmhandoff.core.model import ModelIdentity, PromptFormat
from mmhandoff.core.rules import violations
from mmhandoff.core.tensor import InlineBytes, Lease, TensorHandle
from mmhandoff.core.window import Placement, Window
from mmhandoff.core.wire import from_bytes, from_proto, to_bytes, to_proto

__all__ = [
    "CallCancelledError",
    "CheckedHandoff",
    "CorruptDataError",
    "DeadlineExceededError",
    "FrameGroup",
    "Grid",
    "Handoff",
    "InlineBytes",
    "InternalError",
    "InvalidHandoffError",
    "InvalidRequestError",
    "Item",
    "Lease",
    "LeaseLostError",
    "LimitExceededError",
    "Limits",
    "MMHandoffError",
    "ModelIdentity",
    "Mrope",
    "NotAllowedError",
    "OverloadedError",
    "Placement",
    "PromptFormat",
    "Span",
    "TensorHandle",
    "UnauthenticatedError",
    "UnavailableError",
    "Version",
    "Violation",
    "Window",
    "check",
    "from_bytes",
    "from_json",
    "from_msgpack",
    "from_proto",
    "to_bytes",
    "to_json",
    "to_msgpack",
    "to_proto",
    "violations",
]
