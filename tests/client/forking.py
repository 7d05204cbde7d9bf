"""A user's program that forks. Usage: forking.py SCENARIO ENCODER PREFILL

It prints what each of the child's attempts came to. The parent's own must succeed.
"""

import asyncio
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from mmhandoff.client import AsyncClient, Client
from mmhandoff.core import MMHandoffError

ADDRESSES = {"encoder": sys.argv[2], "prefill": sys.argv[3]}
VIDEO = {"type": "video", "video": json.dumps({"cells": 256, "steps": 2, "seed": 0}).encode()}
REQUEST = {"messages": [{"role": "user", "content": [VIDEO]}], "max_tokens": 8}


def attempt(call):
    try:
        call()
        print("answered", flush=True)
    except MMHandoffError as error:
        print(error.rule, flush=True)


def is_child():
    """The parent goes on once the child has exited in the ordinary way."""
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        signal.alarm(60)  # ends a hang
    return not pid


def use(client):
    with client.encode(REQUEST) as handoff:
        client.generate(client.fetch(handoff), REQUEST).result()


def use_new():
    with Client(**ADDRESSES) as client:
        use(client)


def before_any_call():
    client = Client(**ADDRESSES)
    if is_child():
        attempt(lambda: use(client))
        sys.exit()
    use(client)


def after_closing():
    for _ in range(10):  # gRPC is often still stopping at the fork
        use_new()
        with Client(**ADDRESSES) as client, suppress(MMHandoffError):
            client.encode({"messages": [{"role": "nobody", "content": "x"}]})
        if is_child():
            attempt(use_new)
            sys.exit()


def beside_another_user_of_grpc():
    use_new()
    gc.collect()
    with grpc.insecure_channel(ADDRESSES["encoder"]) as channel:
        grpc.channel_ready_future(channel).result()
        if is_child():
            attempt(use_new)
            os._exit(0)  # that channel cannot be closed here


def during_calls():
    with (
        Client(**ADDRESSES) as client,
        client.encode(REQUEST) as handoff,
        client.generate(handoff, {"max_tokens": 1 << 19}) as stream,
    ):
        next(stream)
        if is_child():
            for call in (use_new, client.prefill_info, stream.result, lambda: list(stream)):
                attempt(call)
            attempt(lambda: asyncio.run(AsyncClient(**ADDRESSES).chat(REQUEST).result()))
            if is_child():
                attempt(use_new)
            sys.exit()  # through the blocks, whose lease and stream are the parent's
        next(stream)
        client.renew(handoff)


def after_a_call():
    """gRPC's own handlers are left alone, since the child may use it for something else."""

    def ask_health():
        stub = health_pb2_grpc.HealthStub(grpc.insecure_channel(ADDRESSES["prefill"]))
        stub.Check(health_pb2.HealthCheckRequest(), timeout=30)

    with Client(**ADDRESSES) as client:
        use(client)
        if is_child():
            for call in (use_new, client.prefill_info, ask_health):
                attempt(call)
            os._exit(0)
        use(client)


def again_and_again():
    with Client(**ADDRESSES) as client, client.chat(REQUEST | {"max_tokens": 1 << 19}) as stream:
        for _ in range(30):
            next(stream)
            if is_child():
                os._exit(0)


def with_an_async_client():
    loop, client = asyncio.new_event_loop(), AsyncClient(**ADDRESSES)
    stream = client.chat(REQUEST | {"max_tokens": 1 << 19})
    loop.run_until_complete(anext(stream))
    if is_child():
        attempt(lambda: asyncio.run(stream.result()))
        asyncio.run(stream.cancel())
        attempt(lambda: asyncio.run(client.encoder_info()))
        attempt(lambda: loop.run_until_complete(client.encoder_info()))
        del client, stream
        gc.collect()
        sys.exit()
    loop.run_until_complete(client.encoder_info())
    loop.run_until_complete(client.close())


def by_other_means():
    with Client(**ADDRESSES) as client:
        use(client)
        for method in ("fork", "spawn", "forkserver"):
            child = multiprocessing.get_context(method).Process(target=attempt, args=[use_new])
            child.start(), child.join()
        subprocess.run([sys.executable, __file__, "before_any_call", *sys.argv[2:]], check=True)
        use(client)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
