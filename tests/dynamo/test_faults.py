"""Lost callers, workers and sidecars, and handoffs that did not come by the hop."""

import asyncio
import json
import signal

import openai
import pytest

from mmhandoff.core import from_json
from tests.dynamo.deployment import ENDLESS, QUICK
from tests.support.services import eventually, free_address, until_metric
from tests.support.synthetic import recipe

OTHER = recipe(4, seed=4)


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


@pytest.fixture
def gated(gate):
    """A video whose rows do not come until the gate exists."""
    return recipe(1, steps=30, seed=3, wait_for=str(gate))


async def test_a_disconnect_cancels_the_work_and_frees_the_lease(site):
    # Prefill has room for one request, so another is answered only once that one has ended.
    await site.start("a", prefill=["--max-requests=1"])

    async def read(call):
        async with await call as chunks:
            return [chunk async for chunk in chunks]

    for call in (site.chat(ENDLESS), read(site.chat(ENDLESS, stream=True))):
        task, _ = await site.begin(call)
        await asyncio.sleep(1)
        assert await site.held() == ["a"]
        assert not task.done()
        task.cancel()
        await site.until_idle()
        await site.until_it_answers()

    async with await site.chat(QUICK, stream=True, max_tokens=1_000_000) as chunks:
        while not (await anext(chunks)).choices[0].logprobs:
            pass
        await site.until_idle()  # released at the first token
        with pytest.raises(openai.RateLimitError):
            await site.answers()
    await site.until_it_answers()


async def test_no_lease_is_left_after_100_disconnects(site, gate):
    page, stalling = free_address(), f"--engine-args={json.dumps({'decode_after': str(gate)})}"
    gate.touch()
    await site.start("a", encoder=[f"--metrics-listen={page}"], prefill=[stalling])
    begun, slow = set(), recipe(1, steps=600, seed=5, seconds=0.2)

    async def read(each):
        async with await site.chat(each, stream=True) as chunks:
            async for chunk in chunks:
                if chunk.choices[0].logprobs:
                    begun.add(chunk.id)

    gate.unlink()
    for count in (5, 10, 15, 20):
        # Five are in mid-stream, ten wait for a stream's first token, and ten for a whole answer.
        tasks = [asyncio.create_task(read(QUICK)) for _ in range(5)]
        await eventually(lambda count=count: len(begun) == count)
        for _ in range(10):
            tasks += map(asyncio.create_task, (read(slow), site.chat(slow)))
        await site.until_prefill_has(25)
        await until_metric(page, "leases", lambda leases: leases == 20)
        assert all(task.cancel() for task in tasks)
        await asyncio.wait(tasks)
        await until_metric(page, "leases", lambda leases: leases == 0)
        await site.until_prefill_has(0)


async def test_what_an_engine_lacks_is_a_400_that_names_it(site):
    await site.start("a")
    for name, value in {"min_tokens": 2, "top_logprobs": 2, "presence_penalty": 1}.items():
        with pytest.raises(openai.BadRequestError, match=f"feature_unsupported: .*'{name}'"):
            await site.chat(QUICK, **{name: value})
    await site.until_idle()


async def test_a_disconnect_during_the_hop_does_too(site):
    await site.start("a")
    site.workers["a"].send_signal(signal.SIGSTOP)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(site.chat(ENDLESS), 1)
    await asyncio.sleep(0.5)
    site.workers["a"].send_signal(signal.SIGCONT)
    await eventually(lambda: site.log("a").count("Encode code=OK") == 2)
    await site.until_idle()


async def test_requests_succeed_after_an_encode_worker_is_killed(site, gate, gated):
    await site.start("a", "b")
    task, lost = await site.begin(site.answers(gated))
    site.workers[lost].kill()
    gate.touch()
    await task
    for _ in range(8):
        await site.answers()


async def test_requests_succeed_after_only_a_sidecar_is_killed_and_it_can_come_back(
    site, gate, gated
):
    await site.start("a", "b")
    task, lost = await site.begin(site.answers(gated))
    site.sidecars[lost].process.kill()
    gate.touch()
    for _ in range(8):
        await site.answers()
    await task
    await site.workers[lost].says("taking no requests")

    site.start_sidecar(lost, f"--listen={site.sidecars[lost].address}")
    await site.workers[lost].says("the sidecar is back")
    site.sidecars[{"a": "b", "b": "a"}[lost]].process.kill()
    await site.until_it_answers()
    await site.answers()


async def test_media_with_no_handoff_is_refused(site):
    await site.start("a")
    site.workers["a"].kill()
    with pytest.raises(openai.InternalServerError) as refusal:
        await site.answers()
    assert refusal.value.status_code == 503
    with pytest.raises(Exception, match=r"dynamo\.no_handoff"):
        await site.call("generate", "past-the-front-end", QUICK)


async def test_a_killed_generate_worker_frees_its_leases(site):
    await site.start("a")
    task, _ = await site.begin(site.chat(ENDLESS))
    site.workers["prefill"].kill()
    with pytest.raises(openai.InternalServerError):
        await task
    await site.until_idle()


async def test_a_lost_prefill_ends_a_stream_with_an_error_and_repeats_no_token(site, rig):
    await site.start("a", "b")
    tokens = []
    with pytest.raises(openai.APIError, match="unavailable"):
        async for chunk in await site.chat(QUICK, stream=True, max_tokens=1_000_000):
            if logprobs := chunk.choices[0].logprobs:
                tokens += [token.token_id for token in logprobs.content]
                site.sidecars["prefill"].process.kill()
    assert tokens == [rig.expected(QUICK)[index % 8] for index in range(len(tokens))]
    assert "needs another handoff" not in site.workers["prefill"].log


async def test_a_second_offer_waits_for_its_rows_as_a_0_1_0_worker_expects(site, gate, gated):
    await site.start("a")

    async def offer(**more):
        result = (await site.call("encode", "mine", gated, **more))[0]["encoder_result"]
        return result, from_json(result["envelope"]).leases[0].pending

    first, is_pending = await offer()
    assert is_pending
    again = asyncio.create_task(offer(encoder_result=first))
    await asyncio.wait([again], timeout=1)
    gate.touch()
    assert not (await again)[1]


async def test_only_a_handoff_offered_for_the_request_is_used_and_the_rest_lapse(site, rig):
    await site.start("a")

    async def offer(request_id):
        return (await site.call("encode", request_id, OTHER))[0]["encoder_result"]

    async def tokens(request_id, result):
        replies = await site.call("generate", request_id, QUICK, encoder_result=result)
        return tuple(token for reply in replies for token in reply["token_ids"])

    mine, anothers = await offer("mine"), await offer("another")
    with pytest.raises(openai.BadRequestError, match="encoder_result"):
        await site.chat(QUICK, encoder_result=anothers)
    swapped = mine | {"envelope": anothers["envelope"]}
    for result in (anothers, swapped, anothers["envelope"], mine | {"worker": "1"}):
        assert await tokens("mine", result) == rig.expected(QUICK)

    # The control: an offer is used as it is, whatever media the request names, but only once.
    genuine = await offer("control")
    assert await tokens("control", genuine) == rig.expected(OTHER)
    assert await tokens("control", genuine) == rig.expected(QUICK)
    assert "request_id=control" in site.log("a")

    await offer("dropped")
    assert await site.held() == ["a"]
    await site.until_idle()


@pytest.mark.parametrize("name", ["a", "prefill"])
async def test_sigterm_lets_a_request_finish(site, name):
    await site.start("a")
    task, _ = await site.begin(site.answers(recipe(1, steps=40, seconds=0.1)))
    site.workers[name].terminate()
    await task
    await eventually(lambda: site.workers[name].poll() is not None)
    assert site.workers[name].returncode == 0
    assert await site.held() == []
