"""How others move a tensor between processes. The sender is this module, run as a process."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import zmq
from safetensors.torch import load_file, save_file

from mmhandoff.core.tensor import bytes_of
from mmhandoff.server.encoder.rows import store_rows
from tests.support.services import ROOT
from tests.support.synthetic import whole

WIDTH = 16_384
NAMES = ("raw_tcp", "zmq", "safetensors_tmpfs", "torch_shared")
_BLOCK = 1 << 20


def touch(data):
    """Read one byte of every page."""
    return int(np.frombuffer(data, np.uint8)[::4096].sum())


class Peers(ExitStack):
    def __init__(self):
        super().__init__()
        self._zmq = self.enter_context(self.enter_context(zmq.Context()).socket(zmq.PULL))
        zmq_port = self._zmq.bind_to_random_port("tcp://127.0.0.1")
        self._folder = self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ports = str(listener.getsockname()[1]), str(zmq_port)
            command = [sys.executable, "-m", __name__, *ports, self._folder]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._sender = self.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))
            self._tcp = self.enter_context(listener.accept()[0])
        self._reused = {}

    def transfer(self, name, num_rows, count, at):
        """`count` tensors that are ready at `at`: their bytes, and when each page was read."""
        print(json.dumps([name, num_rows, count, at]), file=self._sender.stdin, flush=True)
        received = []
        for index in range(count):
            received.append(getattr(self, f"_by_{name}")(num_rows, index))
            touch(received[-1])
        return received, time.monotonic()

    def memcpy(self, num_rows, count):
        source = np.frombuffer(bytes_of(whole(num_rows, WIDTH)), np.uint8)
        targets = [self._buffer(num_rows, index) for index in range(count)]
        began = time.monotonic()
        for target in targets:
            np.copyto(target, source)
        return targets, time.monotonic() - began

    def copy_and_check(self, cells, steps):
        """The part of `shm` that is the encoder's copy, alone: no service and no reader."""
        source = whole(cells * steps, WIDTH)
        target = self._buffer(len(source), 0).view(source.dtype).reshape(source.shape)
        began = time.monotonic()
        for first in range(0, len(source), cells):
            store_rows(source[first : first + cells], target[first : first + cells], first)
        return [bytes_of(target)], time.monotonic() - began

    def _buffer(self, num_rows, index):
        if (num_rows, index) not in self._reused:
            self._reused[num_rows, index] = np.ones(num_rows * WIDTH * 2, np.uint8)
        return self._reused[num_rows, index]

    def _by_raw_tcp(self, num_rows, index):
        rest = target = self._buffer(num_rows, index).data
        while len(rest):
            rest = rest[self._tcp.recv_into(rest, min(_BLOCK, len(rest)), socket.MSG_WAITALL) :]
        return target

    def _by_zmq(self, *_):
        _, data = self._zmq.recv_multipart(copy=False)
        return data.buffer

    def _by_safetensors_tmpfs(self, *_):
        path = Path(json.loads(self._sender.stdout.readline()))
        tensor = load_file(path)["rows"]
        path.unlink()
        return tensor.numpy().data

    def _by_torch_shared(self, *_):
        manager, name, size = json.loads(self._sender.stdout.readline())
        storage = torch.UntypedStorage._new_shared_filename_cpu(
            manager.encode(), name.encode(), size
        )
        storage._shared_decref()
        return torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data


def send(tcp_port, zmq_port, folder):
    tcp = socket.create_connection(("127.0.0.1", int(tcp_port)))
    push = zmq.Context().socket(zmq.PUSH)
    push.connect(f"tcp://127.0.0.1:{zmq_port}")
    for line in sys.stdin:
        name, num_rows, count, at = json.loads(line)
        data = bytes_of(whole(num_rows, WIDTH))
        tensor = torch.frombuffer(data, dtype=torch.uint8)
        time.sleep(max(0, at - time.monotonic()))
        for index in range(count):
            if name == "raw_tcp":
                for start in range(0, len(data), _BLOCK):
                    tcp.sendall(data[start : start + _BLOCK])
            elif name == "zmq":
                push.send_multipart([json.dumps([num_rows, WIDTH]).encode(), data], copy=False)
            elif name == "safetensors_tmpfs":
                save_file({"rows": tensor}, path := f"{folder}/{index}")
                print(json.dumps(path), flush=True)
            else:
                storage = torch.UntypedStorage._new_using_filename_cpu(len(data))
                torch.empty(0, dtype=torch.uint8).set_(storage).copy_(tensor)
                manager, shared, size = storage._share_filename_cpu_()
                storage._shared_incref()
                print(json.dumps([os.fsdecode(manager), os.fsdecode(shared), size]), flush=True)
                del storage


if __name__ == "__main__":
    send(*sys.argv[1:])
