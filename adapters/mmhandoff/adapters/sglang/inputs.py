"""Turns a checked handoff into the output of SGLang's processor, which is then skipped.

SGLang compares neither the number of rows nor the number of positions with the prompt. The
handoff's rules have done so by now. The engine's own limits, which the rules cannot know, are
enforced here.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import torch
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput

from mmhandoff.adapters.interface import RowSource
from mmhandoff.adapters.models.arrays import to_torch
from mmhandoff.adapters.models.families import MODALITIES
from mmhandoff.adapters.models.placement import item_hashes, positions_through_next
from mmhandoff.adapters.sglang.target import Target
from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.errors import InvalidHandoffError, LimitExceededError
from mmhandoff.core.keys import digest
from mmhandoff.core.tensor import Array
from mmhandoff.transport.reader import RowReader
from mmhandoff.transport.threads import run_to_end

T = TypeVar("T")


class Deferred:
    """Takes the place of a request's media, and makes the processor's output when SGLang asks.

    No JSON body can hold one, so an HTTP caller cannot forge it. It is not a dataclass, since
    SGLang's request log would then print all that `make` holds.
    """

    def __init__(self, make: Callable[[Any], Awaitable[Any]]) -> None:
        self.make = make  # given SGLang's request, it returns the processor's output

    @classmethod
    def ready(cls, output: Any) -> Deferred:
        """Good for one request only, since SGLang takes the rows out of `output` as it goes."""

        async def make(_: Any) -> Any:
            return output

        return cls(make)

    def __repr__(self) -> str:
        return "<handoff>"

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """SGLang dumps requests by pickling them, and one that fails loses the whole file."""
        return str, (repr(self),)

    def __deepcopy__(self, _: object) -> Deferred:  # or a copy would be that string
        return self


def in_place_of_media(request: Any, kind: type[T]) -> T | None:
    """The object of that kind that stands in for the request's media, if there is one."""
    lists = (getattr(request, f"{modality}_data", None) for modality in MODALITIES)
    firsts = (items[0] for items in lists if isinstance(items, list) and items)
    return next((each for each in firsts if isinstance(each, kind)), None)


def longest_answer(checked: CheckedHandoff, target: Target) -> int | None:
    """`RotaryTable.longest_answer`, after refusing any prompt that SGLang cannot run."""
    if checked.num_tokens > target.max_prompt_tokens:
        raise LimitExceededError(
            "limit.prompt_tokens",
            f"the prompt has {checked.num_tokens} tokens, but SGLang's context and KV cache allow "
            f"{target.max_prompt_tokens}",
            "token_ids",
        )
    if not checked.handoff.mrope:
        return None
    positions = positions_through_next(checked)
    if positions[0, -1] != positions[0, -2] + 1:
        message = "the prompt ends in media, so SGLang would misplace an answer that it preempts"
        raise InvalidHandoffError("engine.positions_differ", message, "mrope.delta")
    return target.rotary_table.require_room(positions, 1)


def prompt_of(checked: CheckedHandoff, deferred: Deferred) -> dict[str, Any]:
    """Fields of SGLang's request, which are also arguments of `Engine.generate`."""
    handoff = checked.handoff
    return {
        "input_ids": list(handoff.token_ids),
        "image_data": [deferred] if handoff.items else None,
        "cache_salt": salt_of(checked),
    }


async def fetch_output(checked: CheckedHandoff, target: Target) -> Any:
    async with RowReader(checked, target.intake) as rows:
        return await read_output(checked, rows)


async def read_output(checked: CheckedHandoff, rows: RowSource) -> Any:
    """The processor's output, with every row, since SGLang does not say what it has cached.

    SGLang is given a copy. Rows that are only lent could change after they are verified, and their
    KV would then be cached under the key of other rows.
    """
    lent = await rows.read(checked.window(0, checked.num_tokens))
    output = await run_to_end(lambda: _processor_output(checked, lent))
    rows.verify()
    return output


def _processor_output(checked: CheckedHandoff, rows: Sequence[Array]) -> Any:
    handoff, items = checked.handoff, []
    for item, own, key in zip(handoff.items, rows, item_hashes(checked), strict=True):
        made = MultimodalDataItem(
            modality=Modality.from_str(item.modality),
            offsets=[(run.offset, run.stop - 1) for run in item.runs],
            precomputed_embeddings=to_torch(own.copy()),
        )
        made.set_identity(key)  # it keys the radix cache, and SGLang then hashes no rows
        items.append(made)
    token_ids, pads = list(handoff.token_ids), handoff.model.format.pad_ids
    output = MultimodalProcessorOutput(
        input_ids=token_ids,
        mm_items=items,
        padded_input_ids=MultimodalProcessorOutput.build_padded_input_ids(token_ids, items),
        im_token_id=pads.get("image"),
        video_token_id=pads.get("video"),
    )
    if handoff.mrope:
        output.mrope_positions = torch.from_numpy(checked.window(0, len(token_ids)).positions)
        output.mrope_position_delta = torch.tensor([[handoff.mrope.delta]])
    return output


def salt_of(checked: CheckedHandoff) -> str | None:
    """The cache salt, extended by any video whose first frame group was pruned to nothing.

    SGLang's cache sees an item's key only from its first pad. An empty frame group before that pad
    moves the positions of text, whose KV must then not be shared with another video's prompt.
    """
    handoff = checked.handoff
    late = [bool(item.groups) and not item.groups[0].rows.length for item in handoff.items]
    if not any(late):
        return handoff.cache_salt or None
    keys = [key.hex() for key, is_late in zip(item_hashes(checked), late, strict=True) if is_late]
    return digest(["salt", handoff.cache_salt, keys]).hex()
