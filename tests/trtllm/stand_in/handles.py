"""Real torch shared-memory handles in the engine's form, and a count of how often each opens.

What a worker exports stands for GPU memory, and follows the rules of CUDA IPC.
"""

import asyncio
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path

import torch
from torch.multiprocessing import get_sharing_strategy, reductions, set_sharing_strategy

CUDA, CPU, BYTES = 1, 2, 4


class Ledger:
    def __init__(self):
        self.handles, self.opens = [], []  # per export
        self.stalls = 0  # CUDA handles opened on an event loop; the first also starts CUDA

    def problems(self):
        """A file goes when every export of it has been opened, and every view dropped."""
        wrong = [f"export {at} opened {count} times" for at, count in enumerate(self.opens)]
        wrong = [text for text, count in zip(wrong, self.opens, strict=True) if count != 1]
        return wrong + [f"{path} is left" for path in map(_file, self.handles) if path.exists()]

    def free_the_leaked(self):
        """For a test of a leak that no caller can prevent. Returns how many exports it was."""
        leaked = [each for each in self.handles if not self.opens[each["export"]]]
        opened([each | {"is_ours": False} for each in leaked])
        return len(leaked)

    def clear(self):
        self.__init__()


LEDGER = Ledger()


class SharedTensorContainer:
    def __init__(self, tensor, method=CPU):
        self._tensor, self._method = tensor, method

    @classmethod
    def from_tensor(cls, tensor):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{type(tensor)} is not a tensor")
        return cls(tensor)

    def dump_to_dict(self):
        tensor, before = self._tensor, get_sharing_strategy()
        form = {"method_key": self._method, "tensor_size": list(tensor.shape)}
        if self._method == BYTES:
            data = b64encode(tensor.numpy().tobytes()).decode()
            return form | {"dtype": str(tensor.dtype), "data": data}
        set_sharing_strategy("file_system")
        _, (_, manager, name, size) = reductions.reduce_storage(tensor.untyped_storage())
        set_sharing_strategy(before)
        handle = form | {
            "tensor_storage_offset": tensor.storage_offset(),
            "tensor_stride": list(tensor.stride()),
            "manager_handle": b64encode(manager).decode(),
            "storage_handle": b64encode(name).decode(),
            "storage_size": size,
            "dtype" if self._method == CUDA else "storage_dtype": str(tensor.dtype),
            "export": len(LEDGER.opens),
        }
        LEDGER.opens.append(0)
        LEDGER.handles.append(handle)
        return handle

    @classmethod
    def from_dict(cls, handle):
        if (method := handle["method_key"]) not in (CUDA, CPU, BYTES):
            raise ValueError(f"no method {method}")
        dtype = getattr(torch, handle["storage_dtype" if method == CPU else "dtype"].split(".")[1])
        if method == BYTES:
            flat = torch.frombuffer(bytearray(b64decode(handle["data"])), dtype=dtype)
            return cls(flat.view(handle["tensor_size"]))
        if method == CPU and not _file(handle).exists():
            raise RuntimeError("unable to open shared memory object")
        if method == CUDA:
            _open_on_device(handle)
        LEDGER.opens[handle["export"]] += 1
        if LEDGER.opens[handle["export"]] > 1:
            raise RuntimeError("this handle has been opened before")
        names = (b64decode(handle[key]) for key in ("manager_handle", "storage_handle"))
        storage = reductions.rebuild_storage_filename(
            torch.UntypedStorage, *names, handle["storage_size"]
        )
        place = (handle[f"tensor_{key}"] for key in ("storage_offset", "size", "stride"))
        return cls(torch.empty(0, dtype=dtype).set_(storage, *place))

    def get_local_view(self):
        return self._tensor


class PortableContainer(SharedTensorContainer):
    @classmethod
    def from_tensor_bytes(cls, tensor):
        return cls(tensor, BYTES)


def exported(value):
    if isinstance(value, torch.Tensor):
        return SharedTensorContainer.from_tensor(value).dump_to_dict()
    return _each(exported, value)


def exported_from_device(tensor, is_in_process):
    return SharedTensorContainer(tensor, CUDA).dump_to_dict() | {"is_ours": is_in_process}


def opened(value):
    if isinstance(value, dict) and "method_key" in value:
        return SharedTensorContainer.from_dict(value).get_local_view()
    return _each(opened, value)


def _open_on_device(handle):
    if handle["is_ours"]:
        raise RuntimeError("CUDA error: invalid device context")
    with suppress(RuntimeError):  # if this thread has no loop
        asyncio.get_running_loop()
        LEDGER.stalls += 1


def _file(handle):
    return Path("/dev/shm", b64decode(handle["storage_handle"]).decode().lstrip("/"))


def _each(change, value):
    """The engine looks inside lists and dictionaries, and not inside tuples."""
    if isinstance(value, dict):
        return {key: change(each) for key, each in value.items()}
    return [change(each) for each in value] if isinstance(value, list) else value
