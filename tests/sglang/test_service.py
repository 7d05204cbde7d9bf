"""`mmhandoff prefill --engine sglang`, on the real engine."""

import asyncio
import signal

import numpy as np
import psutil
import pytest

from mmhandoff.core import InvalidRequestError, UnavailableError, features
from tests.sglang import faults
from tests.sglang.engines import scheduler_of, started
from tests.support import services
from tests.support.chats import ask, image, turn, video
from tests.support.fronts import no_blanks
from tests.support.greedy import greedy_answer
from tests.support.layouts import edit
from tests.support.misleading import DAMAGED_PART, with_damaged_image, with_mispredicted_videos
from tests.support.oracle import TOLERANCE, differences
from tests.support.prefill_checks import check_concurrent_requests, check_schema_is_obeyed, obeying
from tests.support.refusals import refused

PAGE = 16


@pytest.fixture(scope="module")
async def pair(qwen):
    arguments = {"page_size": PAGE, "disable_overlap_schedule": False}  # SGLang's default
    async with started(qwen, f"--chunk-tokens={2 * PAGE}", **arguments) as running:
        yield running


@pytest.fixture
def client(pair):
    return pair.client


async def test_concurrent_requests_each_match_transformers(client, qwen, files):
    await check_concurrent_requests(client, qwen, files)


async def test_tokens_stream_and_rows_come_straight_from_the_encoder(client, files):
    stream = client.chat(ask(image(files.picture(9, 256, 256)), max_tokens=6))
    assert [len(delta.token_ids) async for delta in stream] == [1] * 6
    answer = await stream.result()
    assert (answer.usage.fetched_bytes, answer.timings["transport"]) == (64 << 10, "shared_memory")
    assert answer.finish_reason == "length"
    await services.until_nothing_is_held(client)


@pytest.mark.parametrize("rate", [0, 0.5])
async def test_a_prefix_hit_may_end_inside_a_video(client, qwen, files, rate):
    def about(question):
        clip = video(files.clip(3, 256, 256))
        return ask(clip, question, video_pruning_rate=rate, mm_processor_kwargs={"fps": 2})

    assert (await client.chat(about("What is")).result()).usage.cached_tokens == 0
    answer = await client.chat(about("Compare:")).result()
    assert any(run.offset < answer.usage.cached_tokens < run.stop for run in runs_of(answer))
    assert differences(answer, qwen.oracle.answer(about("Compare:"))) == []


def runs_of(answer):
    return answer.handoff.items[0].runs


async def test_a_later_turn_with_another_picture_reuses_the_video(client, qwen, files):
    request = ask(video(files.clip(12, 128, 128)), "What happens?")
    first = await client.chat(request).result()
    request["messages"] += [turn("assistant", "Not much."), turn("user", image(files.picture(7)))]
    later = await client.chat(request).result()
    assert later.usage.cached_tokens >= first.usage.prompt_tokens // PAGE * PAGE
    assert differences(later, qwen.oracle.answer(request)) == []
    assert (await client.prefill_info()).prefix_reuse


@pytest.mark.parametrize("rate", [0, 0.5])
async def test_two_videos_of_one_size_never_share_kv(client, qwen, files, rate):
    answers = []
    for seed in (20, 21, 21):
        request = ask(video(files.clip(seed, 128, 128)), "them" * 20, video_pruning_rate=rate)
        answers.append(answer := await client.chat(request).result())
        assert differences(answer, qwen.oracle.answer(request)) == []
    first, second, again = answers
    assert rate or first.handoff.token_ids == second.handoff.token_ids
    assert second.usage.cached_tokens <= runs_of(second)[0].offset
    assert again.usage.cached_tokens >= runs_of(again)[-1].stop


@pytest.mark.parametrize("has_image", [True, False])
async def test_the_cache_salt_keeps_callers_apart(client, files, has_image):
    request = ask("user" * 40, *[image(files.picture(30))] * has_image)
    salted = [request | {"cache_salt": f"{salt}{has_image}"} for salt in "aba"]
    cached = [(await client.chat(each).result()).usage.cached_tokens for each in salted]
    assert cached[:2] == [0, 0]
    assert cached[2] >= 2 * PAGE


async def test_bad_handoffs_fail_alone_and_the_engine_lives_on(client, qwen, files):
    request = ask(video(files.clip(4)), max_tokens=24)
    async with await client.encode(request) as leased:
        inline = await client.fetch(leased)
        beside = client.generate(leased, request)
        await anext(beside)
        for spoil, rule in faults.RULES.items():
            with refused(rule):
                await client.generate(spoil(inline)).result()
        with refused("lease.content_mismatch"):
            await client.generate(edit(leased, "items.0.content_key", bytes(32))).result()
        with refused("limit.prompt_tokens", "4090"):
            await client.chat(ask("x" * 4085)).result()
        answers = await beside.result(), await client.generate(inline, request).result()
    for answer in answers:
        assert differences(answer, qwen.oracle.answer(request)) == []


async def test_a_damaged_file_fails_with_its_class_rule_and_field(client, files):
    with refused("media.undecodable", kind=InvalidRequestError) as caught:
        await client.chat(with_damaged_image(files)).result()
    assert caught.value.field == DAMAGED_PART


async def test_a_video_that_contradicts_its_headers_is_encoded_again(client, qwen, files, caplog):
    request, oracle = with_mispredicted_videos(files, qwen.oracle, 60)
    assert differences(await client.chat(request).result(), oracle.answer(request)) == []
    assert caplog.text.count("again after lease.mispredicted") == 1


async def test_it_offers_every_sampling_option_and_states_its_chunk_size(client):
    info = (await client.prefill_info()).info
    assert {*features.OF_ENGINES, *features.OF_PREFILL} <= set(info.features)
    assert info.limits["chunk_tokens"] == 2 * PAGE


async def test_drawn_tokens_follow_their_seed_and_keep_raw_logprobs(client, qwen, files):
    request = ask(image(files.picture()), max_tokens=12)
    greedy = qwen.oracle.answer(request)

    async def answer(**options):
        return await client.chat(request | {"temperature": 2.0} | options).result()

    for cut in ({"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}, {"temperature": 1e-9}):
        assert differences(await answer(**cut), greedy) == [], cut
    drawn = await asyncio.gather(*(answer(seed=seed) for seed in (-1, -1, 2)))
    assert drawn[0].token_ids == drawn[1].token_ids != drawn[2].token_ids != tuple(greedy.token_ids)
    both = await answer(seed=1, n=2)
    assert both.choices[0].token_ids != both.choices[1].token_ids == drawn[2].token_ids
    stop = greedy.text[3:5]
    stopped = await answer(temperature=0, stop=[stop])
    assert (stopped.text, stopped.finish_reason) == (greedy.text.partition(stop)[0], "stop")


async def test_options_in_one_batch_choose_tokens_as_the_manual_says(client, qwen, files):
    request = ask(image(files.picture(11)), "them", max_tokens=24, top_logprobs=3)
    endless, ends = request | {"ignore_eos": True}, qwen.oracle.ends
    plain = greedy_answer(qwen.oracle, endless, ends).token_ids
    requests = [
        endless,
        endless | {"logit_bias": {ends[0]: 100}},
        endless | {"frequency_penalty": -2},
        endless | {"presence_penalty": -2},
        endless | {"repetition_penalty": 0.5},
        endless | {"logit_bias": {plain[0]: -100}},
        endless | {"stop_token_ids": [plain[-3]]},
        request | {"stop_token_ids": [plain[1]]},
        request | {"stop_token_ids": [plain[1]], "max_tokens": 2, "min_tokens": 2},
        request | {"min_tokens": 12, "logit_bias": {ends[1]: 100}},
    ]
    answers = await asyncio.gather(*(client.chat(each).result() for each in requests))
    assert len({answer.token_ids for answer in answers}) == len(requests)
    for each, answer in zip(requests, answers, strict=True):
        expected = greedy_answer(qwen.oracle, each, ends, prompt_repeats=False)
        assert list(answer.token_ids) == expected.token_ids, each
        assert answer.finish_reason == expected.finish_reason, each
        assert answer.logprobs == pytest.approx(expected.chosen(expected.adjusted), abs=TOLERANCE)
        top = np.array([[one[:2] for one in at] for at in answer.choices[0].top_logprobs])
        np.testing.assert_array_equal(top[..., 0], expected.adjusted.topk(3).indices)
        np.testing.assert_allclose(top[..., 1], expected.adjusted.topk(3).values, 0, TOLERANCE)


async def test_extreme_options_fail_alone_or_are_bounded(client):
    with refused("sampling.invalid", "repetition_penalty"):
        await client.chat(ask("What is", repetition_penalty=2.5)).result()
    for extreme in (
        {"repetition_penalty": 1e-300, "temperature": 0.01, "min_p": 0.1},
        {"temperature": 1e29, "min_tokens": 2},
        {"top_k": 2**31 - 1, "seed": -(2**63)},
    ):
        assert (await client.chat(ask("What is", **extreme)).result()).token_ids


@pytest.mark.parametrize("options", [{}, {"ignore_eos": True, "min_tokens": 150}])
async def test_an_answer_obeys_its_schema_and_ends_with_it(client, qwen, options):
    blanks = no_blanks(qwen.engine.tokenizer)
    await check_schema_is_obeyed(client, ask("What is", logit_bias=blanks, **options))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "colour"},
        {"$ref": "#/$defs/missing"},
        {"type": "string", "pattern": "["},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"enum": []},
        {"$ref": "#"},
    ],
)
async def test_a_bad_schema_fails_alone(client, qwen, schema):
    beside = asyncio.ensure_future(client.chat(request := ask("them", max_tokens=16)).result())
    with refused("sampling.invalid", "JSON schema"):
        await client.chat(obeying(ask("What is"), schema)).result()
    assert differences(await beside, qwen.oracle.answer(request)) == []


async def test_the_engine_listens_on_loopback_only(pair):
    family = [front := psutil.Process(pair.process.pid), *front.children(recursive=True)]
    hosts = {each.laddr.ip for process in family for each in process.net_connections()}
    assert hosts
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


async def test_the_service_says_so_and_exits_when_sglang_dies(client, pair):
    stream = client.chat(ask("What is", max_tokens=4000, ignore_eos=True))
    await anext(stream)
    children = psutil.Process(pair.process.pid).children(recursive=True)
    scheduler_of(pair.process).kill()
    with refused("engine.dead", kind=UnavailableError):
        await stream.result()
    assert await asyncio.to_thread(pair.process.wait, 120) == 1
    assert not psutil.wait_procs(children, 30)[1]


async def test_a_caller_that_leaves_aborts_its_request_and_sigterm_drains(qwen):
    """One request runs at a time, so the second finds all that the first wrote in the cache."""
    flags = "--drain-seconds=120", "--dtype=float32"
    async with started(qwen, *flags, max_running_requests=1) as pair:
        client, repeating = pair.client, {"logit_bias": {40: 100}, "ignore_eos": True}

        async def cached_after(request, leave):
            stream = client.chat(request)
            await anext(stream)
            await (stream.cancel() if leave else stream.result())
            async with await client.encode(request) as handoff:
                longer = faults.followed_by(handoff, [40] * request["max_tokens"])
                usage = (await client.generate(longer, {"max_tokens": 1}).result()).usage
            return usage.cached_tokens - len(handoff.token_ids)

        assert await cached_after(ask("What is", max_tokens=20, **repeating), leave=False) == 19
        assert await cached_after(ask("them", max_tokens=4000, **repeating), leave=True) < 3999

        stream = client.chat(ask("What is", max_tokens=50, **repeating))
        await anext(stream)
        pair.process.send_signal(signal.SIGTERM)
        assert len((await stream.result()).token_ids) == 50
        assert await asyncio.to_thread(pair.process.wait, 120) == 0
        assert pair.process.stdout.read() == ""
