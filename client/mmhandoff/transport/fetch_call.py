"""The reader's end of a Fetch or Assist call."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from mmhandoff.core import wire
from mmhandoff.core.errors import CorruptDataError, InvalidHandoffError, UnavailableError
from mmhandoff.core.handoff import Item
from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.rules.header import same_model
from mmhandoff.rpc.metadata import outgoing
from mmhandoff.rpc.status import typed_errors
from mmhandoff.transport import grpc_stream
from mmhandoff.transport.interface import Block
from mmhandoff.v1 import encoder_pb2


class RowStream:
    """The responses of Fetch or Assist, which `call` gives as bytes. `close` ends the pin."""

    def __init__(self, call: Any, address: str, rows: range) -> None:
        self.rows = rows
        self.final_at = 0.0  # when the tower made the latest block, on this monotonic clock
        self._began = time.monotonic()
        self._peer = f"the encoder at {address}"
        self._call = call

    def close(self) -> None:
        self._call.cancel()

    async def held(self) -> encoder_pb2.HeldTensor:
        """The first message, which describes the tensor."""
        return (await self._read())[0].held

    async def blocks(self) -> AsyncIterator[Block]:
        cursor = self.rows.start
        while cursor < self.rows.stop:
            response, data = await self._read()
            if not response.HasField("block"):
                continue  # something that a newer encoder sends
            block = response.block
            rows = range(block.row_start, block.row_start + block.row_count)
            if not cursor == rows.start < rows.stop <= self.rows.stop:
                raise CorruptDataError(
                    "fetch.block_misplaced",
                    f"a block has rows [{rows.start}, {rows.stop}) but [{cursor}, "
                    f"{self.rows.stop}) are due",
                )
            cursor = rows.stop
            if block.ready_seconds:
                self.final_at = self._began + block.ready_seconds
            yield Block(rows, block.checksum if block.HasField("checksum") else None, data)

    async def _read(self) -> tuple[encoder_pb2.FetchResponse, bytes | memoryview]:
        try:
            with typed_errors(self._peer):
                message = await self._call.read()
        except UnavailableError as error:
            if error.rule not in ("rpc.unavailable", "engine.dead"):
                raise
            # Passed on as it is, this would read as if prefill itself had failed.
            raise UnavailableError("fetch.encoder_lost", error.message) from None
        if not isinstance(message, bytes):
            raise CorruptDataError("fetch.truncated", f"{self._peer} ended a fetch early")
        try:
            return grpc_stream.parse(message)
        except DecodeError as error:
            message_text = f"{self._peer} sent a message that is not a FetchResponse: {error}"
            raise CorruptDataError("fetch.block_misplaced", message_text) from None


class FetchCall(RowStream):
    def __init__(
        self,
        channel: grpc.aio.Channel,
        address: str,
        request: encoder_pb2.FetchRequest,
        timeout: float | None,
        token: str | None,
    ) -> None:
        fetch: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        fetch = channel.unary_stream("/mmhandoff.v1.EncoderService/Fetch")
        call = fetch(request.SerializeToString(), timeout=timeout, metadata=outgoing(token))
        super().__init__(call, address, range(request.row_start, request.row_stop))
        self.transport = request.transport
        self._held: encoder_pb2.HeldTensor | None = None

    async def confirm(self, model: ModelIdentity, item: Item) -> encoder_pb2.HeldTensor:
        """Read the first message, and refuse a lease that holds other rows than are claimed."""
        if self._held is not None:
            return self._held
        held = await self.held()
        for name, claimed, found in (
            ("content key", item.content_key.hex(), held.content_key.hex()),
            ("dtype", item.rows.dtype, held.dtype),
            ("shape", list(item.rows.shape), list(held.shape)),
        ):
            if claimed != found:
                message = f"an item has {name} {claimed} but its lease holds {found}"
                raise InvalidHandoffError("lease.content_mismatch", message, "items")
        for broken in same_model(model, wire.read_identity(held.model)):
            message = f"an item's lease holds rows of a model with another {broken.field}"
            raise InvalidHandoffError("lease.content_mismatch", message, broken.field)
        self._held = held
        return held
