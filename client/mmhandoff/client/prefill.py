"""The calls that the SDK makes on one prefill service."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mmhandoff.client.answer import Answer, Delta, Emit, assemble
from mmhandoff.client.connections import Connections, Deadline, no_address
from mmhandoff.core import wire
from mmhandoff.core.errors import InternalError, UnavailableError
from mmhandoff.core.handoff import Handoff
from mmhandoff.rpc.status import typed_errors
from mmhandoff.v1 import prefill_pb2, prefill_pb2_grpc

_PAUSE_SECONDS = 0.25  # for the channel to connect again, perhaps to another service


class PrefillPeer:
    def __init__(self, address: str | None, connections: Connections) -> None:
        self._address = address
        self._connections = connections

    def require_address(self) -> str:
        if not self._address:
            raise no_address("prefill")
        return self._address

    async def info(self, timeout: float | None) -> prefill_pb2.PrefillServiceInfoResponse:
        request = prefill_pb2.PrefillServiceInfoRequest()
        with self._stub() as stub:
            return await stub.Info(request, timeout=timeout, metadata=self._connections.metadata())

    async def check(self, handoff: Handoff, timeout: float | None) -> None:
        request = prefill_pb2.CheckRequest(handoff=wire.to_proto(handoff))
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
        request = prefill_pb2.GenerateRequest(handoff=wire.to_proto(handoff), sampling=sampling)
        deltas: list[Delta] = []

        async def attempt() -> prefill_pb2.GenerateResponse:
            last, metadata = prefill_pb2.GenerateResponse(), self._connections.metadata()
            with self._stub() as stub:
                call = stub.Generate(request, timeout=deadline.left, metadata=metadata)
                try:
                    async for last in call:
                        deltas.append(Delta(last.text, tuple(last.token_ids), tuple(last.logprobs)))
                        emit(deltas[-1])
                finally:
                    call.cancel()
            return last

        try:
            last = await attempt()
        except UnavailableError as error:
            if deltas or error.rule not in ("rpc.unavailable", "service.draining"):
                raise
            await asyncio.sleep(min(_PAUSE_SECONDS, deadline.left or _PAUSE_SECONDS))
            last = await attempt()
        if not last.HasField("finish"):
            raise InternalError("rpc.unfinished", "the prefill service gave no finish reason")
        return assemble(deltas, last.finish, handoff, earlier_timings)

    @contextmanager
    def _stub(self) -> Iterator[prefill_pb2_grpc.PrefillServiceAsyncStub]:
        address = self.require_address()
        with (
            self._connections.channel(address) as channel,
            typed_errors(f"the prefill service at {address}"),
        ):
            yield prefill_pb2_grpc.PrefillServiceStub(channel)
