"""The few calls of the CUDA driver that sharing device memory takes. Any thread may make them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mmhandoff.core.errors import InvalidRequestError, UnavailableError

_HANDLE_BYTES = 64
_DEFAULT_STREAM = 0  # the one that torch uses, so a copy waits for the kernels before it
# After these faults, a process can make no further use of its GPU.
_LASTING = (214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911)


class Gpu:
    """One device. It uses the primary context, as torch does, so their addresses are the same."""

    def __init__(self, ordinal: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            message = f"--cuda-ipc needs {error.name}; install mmhandoff[cuda]"
            raise InvalidRequestError("extra.missing", message) from None
        self._driver = driver
        self._guards: dict[range, Callable[[], None]] = {}
        try:
            self._call("cuInit", 0)
            [count] = self._call("cuDeviceGetCount")
            self.visible_uuids = [self._uuid(each) for each in range(count)]
            self.uuid = self._uuid(ordinal)
            [device] = self._call("cuDeviceGet", ordinal)
            [self._context] = self._call("cuDevicePrimaryCtxRetain", device)
            with self._current():
                alone = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
                [self._own_stream] = self._call("cuStreamCreate", alone)
        except (RuntimeError, UnavailableError) as error:  # the first, if there is no driver
            message = f"--cuda-ipc cannot use GPU {ordinal}: {getattr(error, 'message', error)}"
            raise InvalidRequestError("setting.invalid", message) from None

    def allocate(self, num_bytes: int) -> tuple[int, bytes]:
        """Memory that is never freed: its address, and the handle by which others open it."""
        with self._current():
            [address] = self._call("cuMemAlloc", num_bytes)
            [handle] = self._call("cuIpcGetMemHandle", address)
        return int(address), ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)

    def open(self, exported: bytes) -> range:
        """The addresses, in this process, of another's allocation."""
        handle = self._driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), exported.ljust(_HANDLE_BYTES), _HANDLE_BYTES)
        from_any_gpu = self._driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        with self._current():
            [address] = self._call("cuIpcOpenMemHandle", handle, from_any_gpu)
            _, size = self._call("cuMemGetAddressRange", address)
        return range(int(address), int(address) + size)

    def guard(self, addresses: range, require_valid: Callable[[], None]) -> None:
        """Call `require_valid` before and after each copy from what `open` gave, until `close`."""
        self._guards[addresses] = require_valid

    def close(self, addresses: range) -> None:
        self._guards.pop(addresses, None)
        with self._current():
            self._call("cuIpcCloseMemHandle", addresses.start)

    def copy(self, target: int, source: int, num_bytes: int, *, at_once: bool = False) -> None:
        """Copy between host or device addresses. `at_once` does not wait for the model."""
        stream = self._own_stream if at_once else _DEFAULT_STREAM
        guard = next((each for at, each in self._guards.copy().items() if source in at), None)
        with self._current():
            if guard:
                self._call("cuStreamSynchronize", stream)  # so that the copy follows it closely
                guard()
            self._call("cuMemcpyAsync", target, source, num_bytes, stream)
            self._call("cuStreamSynchronize", stream)
        if guard:
            guard()

    def _uuid(self, ordinal: int) -> str:
        [device] = self._call("cuDeviceGet", ordinal)
        [uuid] = self._call("cuDeviceGetUuid", device)
        return ctypes.string_at(uuid.getPtr(), 16).hex()

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def _call(self, name: str, *arguments: object) -> list[Any]:
        status, *results = getattr(self._driver, name)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            message = f"{name} gave {status.name}"
            if status.value in _LASTING:
                raise UnavailableError("engine.dead", message)
            raise UnavailableError("fetch.cuda_failed", message)
        return list(results)


def ordinal_of(device: str) -> int:
    """The number in a torch device's name. It is 0 in "cuda" and "auto"."""
    number = device.partition(":")[2]
    return int(number) if number.isdecimal() else 0
