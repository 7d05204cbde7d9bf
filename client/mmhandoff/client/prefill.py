"""The SDK's calls on one prefill service, and the choice among several."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, TypeVar

import grpc

from mmhandoff.client.answer import Answer, Delta, Emit, assemble, read_delta
from mmhandoff.client.connections import Connections, Deadline
from mmhandoff.client.peers import Peer, Peers, first_to_answer
from mmhandoff.core import features, wire
from mmhandoff.core.errors import InternalError, MMHandoffError, OverloadedError, UnavailableError
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.sampling import Sampling
from mmhandoff.rpc.offload import off_loop, weight_of
from mmhandoff.rpc.status import typed_errors
from mmhandoff.v1 import prefill_pb2, prefill_pb2_grpc

M = TypeVar("M", prefill_pb2.CheckRequest, prefill_pb2.GenerateRequest)
T = TypeVar("T")

_PAUSE_SECONDS = 0.25  # for the channel to connect again, perhaps to another service
_LOST = ("rpc.unavailable", "service.draining")
_LACKING = "version.feature_unsupported"  # which a newer release, or another engine, may have


class PrefillPeer(Peer):
    kind = "prefill service"

    def __init__(self, address: str, connections: Connections) -> None:
        super().__init__(address, connections)
        self.in_progress = 0  # this client's calls of Generate
        # Starts at random, or short-lived clients would all choose the same service.
        self.chosen_at = -secrets.SystemRandom().random()

    async def info(self, timeout: float | None) -> prefill_pb2.PrefillServiceInfoResponse:
        request = prefill_pb2.PrefillServiceInfoRequest()
        with self._stub() as stub:
            return await stub.Info(request, timeout=timeout, metadata=self._connections.metadata())

    async def check(self, request: prefill_pb2.CheckRequest, timeout: float | None) -> None:
        with self._stub() as stub:
            await stub.Check(request, timeout=timeout, metadata=self._connections.metadata())

    async def generate(
        self,
        request: prefill_pb2.GenerateRequest,
        timeout: float | None,
        take: Callable[[prefill_pb2.GenerateResponse], None],
    ) -> None:
        with self._stub() as stub:
            call = stub.Generate(request, timeout=timeout, metadata=self._connections.metadata())
            self.in_progress += 1
            try:
                async for response in call:
                    take(response)
            finally:
                self.in_progress -= 1
                call.cancel()

    @contextmanager
    def _stub(self) -> Iterator[prefill_pb2_grpc.PrefillServiceAsyncStub]:
        name = f"the prefill service at {self.address}"
        with self._connections.link(self.address) as link, typed_errors(name):
            yield link.stub(_new_stub)


class Prefills:
    def __init__(self, addresses: str | Sequence[str] | None, connections: Connections) -> None:
        self.peers = Peers(PrefillPeer, addresses, "prefill", connections)

    async def any(self, call: Callable[[PrefillPeer], Awaitable[T]], deadline: Deadline) -> T:
        return await first_to_answer(await self.peers.current(deadline), call)

    async def check(self, handoff: Handoff, deadline: Deadline) -> None:
        request = await _request_with(handoff, prefill_pb2.CheckRequest)
        await self.any(lambda peer: peer.check(request, deadline.left), deadline)

    async def generate(
        self,
        handoff: Handoff,
        sampling: prefill_pb2.Sampling,
        deadline: Deadline,
        emit: Emit,
        earlier_timings: Mapping[str, float],
    ) -> Answer:
        """Generate on the least busy service.

        Until the first delta, a service that is lost, full or lacks a feature gives way to the
        next. If all of them are lost, they are tried once more.
        """
        self.peers.require_address()
        asked = Sampling.from_proto(sampling)
        request = await _request_with(
            handoff,
            prefill_pb2.GenerateRequest,
            sampling=sampling,
            required_features=features.of_sampling(asked),
        )
        deltas: defaultdict[int, list[Delta]] = defaultdict(list)  # by the answer's index
        finishes: dict[int, prefill_pb2.Finish] = {}

        def take(response: prefill_pb2.GenerateResponse) -> None:
            deltas[response.index].append(delta := read_delta(response))
            if response.HasField("finish"):
                finishes[response.index] = response.finish
            emit(delta)

        async def attempt() -> None:
            await first_to_answer(
                _least_busy_first(await self.peers.current(deadline)),
                lambda peer: peer.generate(request, deadline.left, take),
                is_final=lambda error: bool(deltas) or not _is_prefills_own(error),
            )

        try:
            await attempt()
        except UnavailableError as error:
            if deltas or error.rule not in _LOST:
                raise
            await asyncio.sleep(min(_PAUSE_SECONDS, deadline.left or _PAUSE_SECONDS))
            await attempt()
        if sorted(finishes) != (order := list(range(asked.n))):
            raise InternalError("rpc.unfinished", "the prefill service gave no finish reason")
        return assemble(
            [deltas[i] for i in order], [finishes[i] for i in order], handoff, earlier_timings
        )


def _least_busy_first(peers: Sequence[PrefillPeer]) -> list[PrefillPeer]:
    """Services that are equally busy take turns."""
    order = sorted(peers, key=attrgetter("is_down", "in_progress", "chosen_at"))
    order[0].chosen_at = time.monotonic()
    return order


def _is_prefills_own(error: MMHandoffError) -> bool:
    """False for an encoder's failure that prefill passed on: another service would meet it too."""
    return isinstance(error, OverloadedError) or error.rule in (*_LOST, _LACKING, "engine.dead")


def _new_stub(channel: grpc.aio.Channel) -> prefill_pb2_grpc.PrefillServiceAsyncStub:
    return prefill_pb2_grpc.PrefillServiceStub(channel)


async def _request_with(handoff: Handoff, kind: type[M], **fields: Any) -> M:
    weight = weight_of(handoff) if isinstance(handoff, Handoff) else 0  # `to_proto` refuses it
    return await off_loop(weight, lambda: kind(handoff=wire.to_proto(handoff), **fields))
