"""The steps of docs/upgrading.md from release 0.1.0, while callers of both releases ask."""

import asyncio
import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from mmhandoff.client import AsyncClient
from tests.support import services
from tests.support.chats import ask, image, video
from tests.support.fronts import long_clip
from tests.support.oracle import differences
from tests.versions.released import COMMAND, PYTHON, importing, require_equal

SECONDS = 240  # to end a hang
METHODS = {"encoder": "Encode", "prefill": "Generate"}


class Service:
    def __init__(self, stack, kind, address, model, code, log):
        self.kind, self.address, self._log = kind, address, log
        command = [*COMMAND, kind, "--model", model, "--device=cpu", f"--listen={address}"]
        command += ["--log-format=json", f"--drain-seconds={SECONDS}"]
        command += ["--inline-bytes=0"] if kind == "encoder" else []
        with log.open("w") as file:
            running = services.Process(command, log=file, **importing(code))
        self._running, self.process = stack.enter_context(running), running.process

    async def until_up(self):
        assert await asyncio.to_thread(lambda: self._running.address) == self.address

    async def until_it_has_served(self, *callers):
        def has_served():
            lines = self._log.read_text().split("\n")[:-1]
            entries = [json.loads(line) for line in lines if line.startswith("{")]
            return set(callers) <= {
                each["request_id"].split("-")[0]
                for each in entries
                if (each["message"], each.get("code")) == (METHODS[self.kind], "OK")
            }

        await services.eventually(has_served, SECONDS)

    async def begin_to_drain(self):
        async def is_draining():
            return await services.health(self.address) != "SERVING"

        self.process.terminate()
        await services.eventually(is_draining, SECONDS)

    async def until_drained(self):
        assert await asyncio.to_thread(self.process.wait, SECONDS) == 0
        assert "unfinished" not in self._log.read_text()


def start_caller(stack, name, code, addresses, requests, output):
    command = [*PYTHON, Path(__file__).with_name("steady_caller.py"), name]
    command += [json.dumps(addresses), json.dumps(requests)]
    with output.open("w") as file:
        caller = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=file, env=os.environ | importing(code)
        )
    stack.enter_context(caller)
    stack.callback(caller.kill)
    return caller


async def test_no_answer_is_lost_or_wrong_while_every_service_is_replaced(
    tree, qwen, files, tmp_path
):
    codes = {"old": tree, "new": services.ROOT}
    encoders, prefills = ([services.free_address() for _ in range(2)] for _ in range(2))
    # The media decides which encoder is asked, so there is enough of it for each to be chosen.
    requests = [ask(image(files.picture(seed))) for seed in range(24)]
    requests[::8] = ask("No media"), files.mixed(), ask(video(long_clip(files, 1)))
    held = ask(image(files.picture(99)), max_tokens=64)
    expected = [qwen.oracle.answer(request) for request in (*requests, held)]
    # 0.1.0's SDK takes one prefill address. This is one gRPC target that leads to both.
    targets = {"old": "ipv4:" + ",".join(prefills), "new": prefills}

    with ExitStack() as stack:

        def start(release, kind, address):
            log = tmp_path / f"{release}-{address}.log"
            return Service(stack, kind, address, qwen.folder, codes[release], log)

        fleet = [start("old", "prefill", address) for address in prefills]
        fleet += [start("old", "encoder", address) for address in encoders]
        for service in fleet:
            await service.until_up()
        callers = []
        for name, code in codes.items():
            addresses = {"encoder": encoders, "prefill": targets[name]}
            callers.append(start_caller(stack, name, code, addresses, requests, tmp_path / name))
        for service in (fleet[0], *fleet[2:]):
            await service.until_it_has_served("old", "new")

        for old in fleet:
            # One request is certain to straddle the signal, whatever the callers are doing.
            pair = {"encoder": encoders, "prefill": prefills} | {old.kind: old.address}
            async with AsyncClient(**pair) as client, await client.encode(held) as handoff:
                if old.kind == "encoder":
                    await old.begin_to_drain()
                    stream = client.generate(handoff, held)
                else:
                    await anext(aiter(stream := client.generate(handoff, held)))
                    await old.begin_to_drain()
                assert differences(await stream.result(), expected[-1]) == []
            await old.until_drained()

            new = start("new", old.kind, old.address)
            await new.until_up()
            # The old caller stays with one prefill service until that one stops.
            await new.until_it_has_served(*(codes if old.kind == "encoder" else ["new"]))

        for caller in callers:
            caller.stdin.close()
        assert [await asyncio.to_thread(each.wait, SECONDS) for each in callers] == [0, 0]

    for name, code in codes.items():
        source, *lines = (tmp_path / name).read_text().splitlines()
        assert Path(source).is_relative_to(code / "client")
        outcomes = list(map(json.loads, lines))
        print(f"the {name} caller had {len(outcomes)} answers")
        assert [each for each in outcomes if "error" in each] == []
        assert {each["request"] for each in outcomes} == set(range(len(requests)))
        for each in outcomes:
            require_equal(each["token_ids"], each["logprobs"], expected[each["request"]])
