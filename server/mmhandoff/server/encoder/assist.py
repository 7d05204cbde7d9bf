"""Makes an item, or a stretch of one, for the encoder that leads a request."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from mmhandoff.client.fields import invalid
from mmhandoff.core import wire
from mmhandoff.core.errors import InvalidHandoffError, OverloadedError
from mmhandoff.core.keys import digest
from mmhandoff.rpc.metadata import current_request_id
from mmhandoff.server.encoder.fleet import Team
from mmhandoff.server.encoder.item import EncodedItem, State
from mmhandoff.server.encoder.pipeline import Pipeline, Request
from mmhandoff.server.encoder.request import Conversation
from mmhandoff.server.encoder.scheduler import Turns
from mmhandoff.server.handler import RequestStream
from mmhandoff.v1 import encoder_pb2


@asynccontextmanager
async def assisting(
    pipeline: Pipeline,
    conversation: Conversation,
    assignment: encoder_pb2.Assignment,
    stream: RequestStream,
) -> AsyncIterator[EncodedItem]:
    """It never waits for room: the lead has its own, and can do the work instead."""
    if wire.read_identity(assignment.model).facts() != pipeline.context.backend.model.facts():
        raise InvalidHandoffError("assist.other_model", "this encoder has another model", "model")
    if len(conversation.media) != 1:
        raise invalid("chat", f"has {len(conversation.media)} media parts, but must have one")
    # Such a back end keeps the pixels of items that it has asked others for, maybe of this caller.
    if (whole := pipeline.context.whole_items) and whole.pixels.used_bytes >= whole.pixels.size:
        raise OverloadedError("media.out_of_memory", "there is no room for pixels at present")
    conversation = replace(
        conversation, modalities=tuple(assignment.modalities) or conversation.modalities
    )
    is_whole = not assignment.HasField("steps")
    turns = pipeline.peers_turns.setdefault(current_request_id.get(), Turns())
    others = assignment.encoders if is_whole else ()
    team = Team(pipeline.fleet, others, stream.token, turns, leads=False)
    async with pipeline.receiving(
        conversation, team, stream, waits=False, keeps=is_whole
    ) as request:
        if not is_whole:
            _narrow(request, assignment.steps.offset, assignment.steps.length)
        await pipeline.plan(request)
        [item] = request.items
        if item.plan_key != assignment.plan_key:
            message = "this encoder gives the item another key, or other frames, times or text"
            raise InvalidHandoffError("assist.other_plan", message, "plan_key")
        if item.is_borrowed:  # if the two disagree about its home, each would wait for the other
            raise OverloadedError("overload.requests", "this encoder has asked another for it")
        if not request.holding.has_room():
            raise OverloadedError("overload.held_bytes", "there is no room for the rows at present")
        await pipeline.start(request)
        if is_whole and not item.has_passed_rules:  # or it could not be cached
            layout = await pipeline.lay_out(request)
            request.call.watch.begin("vision")
            await item.reaches(State.WHOLE if item.pruning_rate else State.ENCODING)
            await pipeline.checked(request, layout, inline=False)
        request.call.watch.begin("vision")  # its rows are sent as they are made
        yield item


def _narrow(request: Request, first_step: int, num_steps: int) -> None:
    [whole], steps = request.sources, range(first_step, first_step + num_steps)
    key = digest(["stretch", first_step, num_steps], whole.key)
    request.sources[0] = replace(whole, key=key, stretch_of=(whole.key, steps))
