"""The calls that the SDK makes on one prefill service."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from mmhandoff.client.answer import Answer, Delta, Emit, assemble, read_delta
from mmhandoff.client.connections import Connections, Deadline, no_address
from mmhandoff.core import features, wire
from mmhandoff.core.errors import InternalError, UnavailableError
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.sampling import Sampling
from mmhandoff.rpc.offload import off_loop, weight_of
from mmhandoff.rpc.status import typed_errors
from mmhandoff.v1 import prefill_pb2, prefill_pb2_grpc

M = TypeVar("M", prefill_pb2.CheckRequest, prefill_pb2.GenerateRequest)

_PAUSE_SECONDS = 0.25  # for the channel to connect again, perhaps to another service


class PrefillPeer:
    def __init__(self, address: str | None, connections: Connections) -> None:
        self.address = address
        self._connections = connections

    def require_address(self) -> str:
        if not self.address:
            raise no_address("prefill")
        return self.address

    async def info(self, timeout: float | None) -> prefill_pb2.PrefillServiceInfoResponse:
        request = prefill_pb2.PrefillServiceInfoRequest()
        with self._stub() as stub:
            return await stub.Info(request, timeout=timeout, metadata=self._connections.metadata())

    async def check(self, handoff: Handoff, timeout: float | None) -> None:
        request = await _carrying(handoff, prefill_pb2.CheckRequest)
        with self._stub() as stub:
            await stub.Check(request, timeout=timeout, metadata=self._connections.metadata())

    async def generate(
        self,
        handoff: Handoff,
        sampling: prefill_pb2.Sampling,
        deadline: Deadline,
        emit: Emit,
        earlier_timings: Mapping[str, float],
    ) -> Answer:
        """A service that is lost before it has sent anything is tried once more."""
        asked = Sampling.from_proto(sampling)
        request = await _carrying(
            handoff,
            prefill_pb2.GenerateRequest,
            sampling=sampling,
            required_features=features.of_sampling(asked),
        )
        deltas: defaultdict[int, list[Delta]] = defaultdict(list)  # by answer, as are these
        finishes: dict[int, prefill_pb2.Finish] = {}

        async def attempt() -> None:
            metadata = self._connections.metadata()
            with self._stub() as stub:
                call = stub.Generate(request, timeout=deadline.left, metadata=metadata)
                try:
                    async for response in call:
                        deltas[response.index].append(delta := read_delta(response))
                        if response.HasField("finish"):
                            finishes[response.index] = response.finish
                        emit(delta)
                finally:
                    call.cancel()

        try:
            await attempt()
        except UnavailableError as error:
            if deltas or error.rule not in ("rpc.unavailable", "service.draining"):
                raise
            await asyncio.sleep(min(_PAUSE_SECONDS, deadline.left or _PAUSE_SECONDS))
            await attempt()
        if sorted(finishes) != (order := list(range(asked.n))):
            raise InternalError("rpc.unfinished", "the prefill service gave no finish reason")
        return assemble(
            [deltas[i] for i in order], [finishes[i] for i in order], handoff, earlier_timings
        )

    @contextmanager
    def _stub(self) -> Iterator[prefill_pb2_grpc.PrefillServiceAsyncStub]:
        address = self.require_address()
        with (
            self._connections.link(address) as link,
            typed_errors(f"the prefill service at {address}"),
        ):
            yield link.stub(_new_stub)


def _new_stub(channel: grpc.aio.Channel) -> prefill_pb2_grpc.PrefillServiceAsyncStub:
    return prefill_pb2_grpc.PrefillServiceStub(channel)


async def _carrying(handoff: Handoff, kind: type[M], **fields: Any) -> M:
    weight = weight_of(handoff) if isinstance(handoff, Handoff) else 0  # `to_proto` refuses it
    return await off_loop(weight, lambda: kind(handoff=wire.to_proto(handoff), **fields))
