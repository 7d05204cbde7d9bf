"""Real processes, from before their model has loaded until they have gone."""

import asyncio
import json
import signal
import subprocess
from collections import Counter

import pytest

from mmhandoff.client import AsyncClient
from mmhandoff.core import OverloadedError, UnavailableError
from tests.support.refusals import refused
from tests.support.services import (
    eventually,
    free_address,
    get,
    health,
    scrape,
    until_nothing_is_held,
)
from tests.support.synthetic import recipe, request

VIDEO = recipe(256, steps=4)
NO_DEADLINE = "--drain-seconds=1000"


def engine_args(**arguments):
    return f"--engine-args={json.dumps(arguments, default=str)}"


async def exit_status(service):
    return await asyncio.to_thread(service.process.wait, 60)


async def until_not_serving(address):
    async def has_stopped():
        return await health(address) != "SERVING"

    await eventually(has_stopped)


async def test_health_says_ready_only_once_the_model_has_loaded(rig):
    address, gate = f"unix:{rig.folder}/e", rig.folder / "gate"
    flags = f"--listen={address}", engine_args(load_after=gate)
    with rig.process("encoder", *flags, log=subprocess.PIPE) as encoder:
        assert "loading" in encoder.process.stderr.readline()
        assert await health(address) is None
        gate.touch()
        assert await health(encoder.address) == "SERVING"


async def test_an_encoder_drains_its_requests_and_then_its_leases(rig):
    gate, page = rig.folder / "gate", free_address()
    slow = recipe(4, wait_for=str(gate))
    with rig.process("encoder", NO_DEADLINE, f"--metrics-listen={page}") as encoder:
        async with rig.here() as local, AsyncClient(encoder=encoder.address) as client:
            assert get(page, "/ready")[0] == 200
            encoding = asyncio.create_task(client.encode(request(slow)))
            await eventually(lambda: scrape(page).get("mmhandoff_queue_depth:tower"))
            encoder.process.terminate()
            await until_not_serving(encoder.address)
            assert (await health(encoder.address), get(page, "/ready")[0]) == ("NOT_SERVING", 503)
            with refused("service.draining", kind=UnavailableError):
                await client.encode(request(VIDEO))
            gate.touch()
            handoff = (await encoding).handoff
            await asyncio.sleep(1.5)  # past the grace that a service with no work gives
            await client.renew(handoff)
            answer = await local.generate(handoff, request()).result()
            assert answer.token_ids == rig.expected(slow)
            await client.release(handoff)
            assert await exit_status(encoder) == 0


@pytest.mark.parametrize("drain", ["--drain-seconds=0.3", NO_DEADLINE])
async def test_a_drain_ends_at_its_deadline_or_at_a_second_signal(rig, drain):
    with rig.process("encoder", drain, "--lease-seconds=1000") as encoder:
        async with AsyncClient(encoder=encoder.address) as client:
            await client.encode(request(VIDEO))
            encoder.process.terminate()
            if drain == NO_DEADLINE:
                await until_not_serving(encoder.address)
                encoder.process.send_signal(signal.SIGINT)
            assert await exit_status(encoder) == 0


async def test_an_encoder_exits_after_its_drain_although_its_tower_never_returns(rig):
    flags = "--engine=pieces", engine_args(hangs_at=0), "--drain-seconds=0.3"
    with rig.process("encoder", *flags, f"--metrics-listen={(page := free_address())}") as encoder:
        async with AsyncClient(encoder=encoder.address) as client:
            await client.encode(request(VIDEO), early=True)
            await eventually(lambda: scrape(page)["mmhandoff_tower_busy_seconds_total"])
            encoder.process.terminate()
            assert await exit_status(encoder) == 0


async def test_prefill_finishes_its_answers_while_its_successor_takes_new_ones(rig):
    gate, listen = rig.folder / "gate", f"--listen={free_address()}"
    with rig.process("prefill", listen, NO_DEADLINE, engine_args(decode_after=gate)) as old:
        async with (
            rig.here() as local,
            AsyncClient(encoder=local.addresses["encoder"], prefill=old.address) as client,
        ):
            stream = client.chat(request(VIDEO))
            await anext(stream)
            old.process.terminate()
            await until_not_serving(old.address)
            with rig.process("prefill", listen) as new:
                assert new.address == old.address
                await rig.answers(client, VIDEO)
            gate.touch()
            assert (await stream.result()).token_ids == rig.expected(VIDEO)
            assert await exit_status(old) == 0


async def test_a_service_whose_engine_has_died_exits_so_that_it_is_restarted(rig):
    with rig.process("prefill", engine_args(fail_with="engine.dead")) as prefill:
        async with (
            rig.here() as local,
            AsyncClient(encoder=local.addresses["encoder"], prefill=prefill.address) as client,
        ):
            with refused("engine.dead", kind=UnavailableError):
                await rig.answers(client, VIDEO)
            assert await exit_status(prefill) == 1


async def test_a_dead_vision_tower_stops_its_encoder_and_not_prefill(rig):
    with rig.process("encoder") as encoder, rig.process("prefill") as prefill:
        async with AsyncClient(encoder=encoder.address, prefill=prefill.address) as client:
            doomed = recipe(4, wait_for=str(gate := rig.folder / "gate"), fail_with="engine.dead")
            handoff = (await client.encode(request(doomed), early=True)).handoff
            gate.touch()
            with refused("fetch.encoder_lost", "as the test asked"):
                await client.generate(handoff).result()
            assert await exit_status(encoder) == 1
            await client.check(handoff)


async def test_prefill_cuts_off_an_answer_that_outlasts_its_drain(rig):
    never = engine_args(decode_after=rig.folder / "never")
    with rig.process("prefill", "--drain-seconds=0.3", never) as prefill:
        async with (
            rig.here() as local,
            AsyncClient(encoder=local.addresses["encoder"], prefill=prefill.address) as client,
        ):
            await anext(stream := client.chat(request(VIDEO)))
            prefill.process.terminate()
            with pytest.raises(UnavailableError):
                await stream.result()
            assert await exit_status(prefill) == 0


async def test_two_hundred_requests_on_a_stuck_encoder_leave_its_controls_free(rig):
    gate, page = rig.folder / "gate", free_address()
    videos = [recipe(4, seed=seed, wait_for=str(gate)) for seed in range(200)]
    with (
        rig.process("encoder", f"--metrics-listen={page}") as encoder,
        rig.process("prefill") as prefill,
    ):
        async with AsyncClient(encoder=encoder.address, prefill=prefill.address) as client:

            async def outcome(video):
                try:
                    async with await client.encode(request(video)) as handoff:
                        answer = await client.generate(handoff, request()).result()
                except OverloadedError as error:
                    return error.rule if 0 < error.retry_after <= 30 else "no hint"
                return "right" if answer.token_ids == rig.expected(video) else "wrong"

            earlier = (await client.encode(request(VIDEO))).handoff
            calls = [asyncio.create_task(outcome(video)) for video in videos]
            await eventually(lambda: sum(call.done() for call in calls) == 200 - 64)
            # No model work can end until the gate opens, so these cannot be waiting behind any.
            assert await health(encoder.address) == "SERVING"
            await client.release(earlier)
            await eventually(lambda: scrape(page)["mmhandoff_queue_depth:tower"] == 64)
            assert scrape(page)["mmhandoff_queue_depth:requests"] == 64
            gate.touch()
            assert Counter(await asyncio.gather(*calls)) == {"right": 64, "overload.requests": 136}
            await until_nothing_is_held(client)
