"""The other encoders, as the one that leads a request sees them: whom to ask, and the asking."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from mmhandoff.client.upload import asked_for, name_of, ranked
from mmhandoff.core import wire
from mmhandoff.core.errors import (
    CorruptDataError,
    DeadlineExceededError,
    MMHandoffError,
    NotAllowedError,
    UnavailableError,
)
from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.tensor import Array
from mmhandoff.rpc.address import is_local, socket_path
from mmhandoff.rpc.metadata import outgoing
from mmhandoff.server.encoder.files import Content, by_digests
from mmhandoff.server.encoder.request import Conversation, MediaPart
from mmhandoff.server.encoder.scheduler import Turns
from mmhandoff.server.metrics import Metrics
from mmhandoff.server.patience import Patience
from mmhandoff.server.settings import EncoderSettings
from mmhandoff.transport.fetch_call import RowStream
from mmhandoff.transport.grpc_stream import GrpcReceiver
from mmhandoff.transport.intake import encoder_channels
from mmhandoff.transport.interface import Incoming
from mmhandoff.v1 import chat_pb2, encoder_pb2, handoff_pb2, model_pb2, tensor_pb2

_log = logging.getLogger("mmhandoff.server")

_MAX_ENCODERS = 1024  # of a request's list, and of those that are being avoided
CALLS_PER_PEER = 8  # at once, for one request: enough to fill a batch of that peer's tower
_LOST_SECONDS, _UNFIT_SECONDS = 5.0, 60.0  # for which a peer is avoided
_LOST = (UnavailableError, DeadlineExceededError, CorruptDataError)
_UNFIT = ("lease.encoder_not_allowed", "rpc.unimplemented", "assist.other_model")


@dataclass(frozen=True)
class Order:
    """What a peer is asked to make, and where its rows go."""

    plan_key: bytes
    steps: range | None  # None: the whole item
    into: Array
    advance: Callable[[int], object] = lambda _: None  # with the number of rows that have arrived
    num_silent_pieces: int = 1  # that the peer makes before its first rows can come


class Delivery(NamedTuple):
    """Every row of an order has come."""

    retention_mask: bytes  # empty unless a whole video was pruned


class _Line:
    """One request's calls to one peer. They queue at its tower, so any one's rows are progress."""

    def __init__(self) -> None:
        self.places = asyncio.Semaphore(CALLS_PER_PEER)
        self._calls: set[Patience] = set()

    @contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        with Patience("assist.stalled", "a peer took nothing and gave nothing", seconds) as call:
            self._calls.add(call)
            try:
                yield
            finally:
                self._calls.remove(call)

    def renew(self) -> None:
        for call in self._calls:
            call.renew()


class Fleet:
    def __init__(self, settings: EncoderSettings, model: ModelIdentity, metrics: Metrics) -> None:
        self.model = wire.write(model, model_pb2.ModelIdentity)
        self._settings = settings
        self._channels = encoder_channels(settings.intake)
        self._receiver = GrpcReceiver()
        self._outcomes = metrics.counter(
            "assists", "Items and stretches asked of peers.", outcome=("done", "failed")
        )
        self._works_alone = not (settings.allow_encoder or is_local(settings.listen))
        self._has_said_so = False
        self._avoided_until: dict[str, float] = {}
        self._warned: deque[tuple[str, str, int]] = deque(maxlen=64)

    def usable(self, addresses: Sequence[str]) -> list[str]:
        if addresses and self._works_alone:
            if not self._has_said_so:
                _log.warning(
                    "callers name other encoders, but without --allow-encoder none is asked"
                )
            self._has_said_so = True
            return []
        now = time.monotonic()
        return [each for each in addresses if self._avoided_until.get(each, 0) <= now]

    async def ask(self, address: str, errand: Errand, order: Order) -> Delivery | None:
        """None if it failed, which has then been logged."""
        line = errand.team.lines[address]
        async with line.places:
            if not self.usable([address]):
                return None
            try:
                with line.waiting(self._settings.media_timeout * order.num_silent_pieces):
                    call: Any = (await self._channel(address)).stream_stream(
                        "/mmhandoff.v1.EncoderService/Assist",
                        encoder_pb2.AssistRequest.SerializeToString,
                    )(metadata=outgoing(errand.team.token))
                    with closing(RowStream(call, address, range(len(order.into)))) as stream:
                        await _send(call, errand.assignment(address, order), errand.contents, line)
                        delivery = await self._receive(stream, order, line)
            except MMHandoffError as error:
                self._note(address, error)
                return None
        self._outcomes("done").inc()
        return delivery

    async def _channel(self, address: str) -> grpc.aio.Channel:
        if not self._settings.allow_encoder and not _are_neighbours(self._settings.listen, address):
            raise NotAllowedError("lease.encoder_not_allowed", "--allow-encoder is not given")
        await self._channels.admit(address)
        return self._channels(address)

    async def _receive(self, stream: RowStream, order: Order, line: _Line) -> Delivery:
        def advance(num_rows: int) -> None:
            line.renew()
            order.advance(num_rows)

        held, due = await stream.held(), (order.into.dtype.name, order.into.shape)
        if (found := (held.dtype, tuple(held.shape))) != due:
            raise CorruptDataError("fetch.block_misplaced", f"a peer has {found}, not {due}")
        place = tensor_pb2.Location()
        await self._receiver.receive(
            Incoming(held, place, stream.blocks(), stream.rows, order.into, advance, lambda: 0)
        )
        return Delivery(held.retention_mask)

    def _note(self, address: str, error: MMHandoffError) -> None:
        """A file's own fault is no reason to avoid a peer. This encoder will meet it too."""
        self._outcomes("failed").inc()
        # A peer that is full refuses every item of every request.
        if (warning := (address, error.rule, int(time.monotonic() / 10))) not in self._warned:
            self._warned.append(warning)
            hint = "; see --allow-encoder" if isinstance(error, NotAllowedError) else ""
            _log.warning("working without %.100r after %s%s", address, error.rule, hint)
        if error.rule in _UNFIT or isinstance(error, _LOST):
            seconds = _UNFIT_SECONDS if error.rule in _UNFIT else _LOST_SECONDS
            self._avoided_until.pop(address, None)
            self._avoided_until[address] = time.monotonic() + seconds
            if len(self._avoided_until) > _MAX_ENCODERS:
                del self._avoided_until[next(iter(self._avoided_until))]


class Team:
    """The encoders of one request. `addresses` begin with this one's."""

    def __init__(
        self, fleet: Fleet, addresses: Sequence[str], token: str | None, turns: Turns, leads: bool
    ) -> None:
        self.fleet = fleet
        self.token = token  # the caller's, so that this encoder shows no secret of its own
        self.turns = turns  # at this encoder's own scheduler
        self.leads = leads  # if not, this encoder has been chosen as the item's home
        self.is_worthwhile = False  # until the request's size is known
        fitting = (each for each in addresses[:_MAX_ENCODERS] if len(each) < 300)
        self.own, *self._others = dict.fromkeys(fitting) or [""]
        self.lines = defaultdict[str, _Line](_Line)

    @property
    def others(self) -> list[str]:
        return self.fleet.usable(self._others) if self.is_worthwhile else []


@dataclass(frozen=True)
class Errand:
    """One item, as it can be given to the team."""

    team: Team
    conversation: Conversation
    part: MediaPart
    place: int  # among the request's items
    contents: Sequence[Content]
    failed: set[str] = field(default_factory=set)

    def home(self) -> str | None:
        """None if it is this encoder."""
        if not self.team.leads or not (others := self.team.others):
            return None
        first = ranked(self._name, [self.team.own, *others])[0]
        return None if first == self.team.own else first

    def helpers(self) -> list[str]:
        return ranked(self._name, set(self.team.others) - self.failed)

    async def run(self, address: str, order: Order) -> Delivery | None:
        """As `Fleet.ask`."""
        if (delivery := await self.team.fleet.ask(address, self, order)) is None:
            self.failed.add(address)
        return delivery

    @property
    def _name(self) -> bytes:
        return name_of(self.part.wire) or self.contents[0].digest

    def assignment(self, address: str, order: Order) -> encoder_pb2.Assignment:
        team, conversation = self.team, self.conversation
        message = chat_pb2.ChatMessage(
            role="user", parts=[by_digests(self.part.wire, self.contents)]
        )
        chat = chat_pb2.Chat(
            messages=[message],
            processor_options_json=json.dumps(conversation.options_for(self.part)),
            video_pruning_rate=conversation.pruning_rate,
            cache_salt=conversation.cache_salt,
        )
        steps = order.steps
        return encoder_pb2.Assignment(
            chat=chat,
            modalities=sorted(conversation.modalities),
            model=team.fleet.model,
            plan_key=order.plan_key,
            steps=handoff_pb2.Span(offset=steps.start, length=len(steps)) if steps else None,
            encoders=[] if steps else [address, team.own, *team.others],
        )


async def _send(
    call: Any, assignment: encoder_pb2.Assignment, contents: Sequence[Content], line: _Line
) -> None:
    with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the first read will say why
        await call.write(encoder_pb2.AssistRequest(assignment=assignment))
        for data in asked_for([each.data for each in contents], await call.initial_metadata()):
            await call.write(encoder_pb2.AssistRequest(data=data))
            line.renew()
        await call.done_writing()


def _are_neighbours(own: str, other: str) -> bool:
    """Whether any caller that reaches `own` could have called `other` by itself."""
    if path := socket_path(own):
        theirs = socket_path(other)
        return theirs is not None and Path(theirs).parent == Path(path).absolute().parent
    with suppress(ValueError):
        return is_local(own) and is_local(other) and not socket_path(other)
    return False
