"""The official client, the real front end, two encoders and one prefill, on a tiny Qwen3-VL."""

import asyncio
import re
import socket
import sys
from types import SimpleNamespace

import numpy as np
import openai
import pytest

from tests.dynamo.cluster import ON_LOOPBACK, data_url
from tests.support import services
from tests.support.chats import ask, image, turn, video
from tests.support.fronts import Front, uuids_alone
from tests.support.meters import Meters
from tests.support.misleading import DAMAGED_PART, with_damaged_image, with_mispredicted_videos
from tests.support.oracle import TOLERANCE

MODEL = "tiny/qwen"


@pytest.fixture(scope="module")
async def deployed(cluster, qwen, files):
    flags, name = [qwen.folder, "--device=cpu"], f"--model-name={MODEL}"
    pages = [services.free_address(), services.free_address()]
    own = [["--inline-bytes=0", f"--metrics-listen={page}"] for page in pages]
    with (
        services.service("encoder", *flags, *own[0]) as first,
        services.service("encoder", *flags, *own[1]) as second,
        services.service("prefill", *flags, "--chunk-tokens=16") as prefill,
        cluster.worker("encode", f"--encoder={first.address}", name) as one,
        cluster.worker("encode", f"--encoder={second.address}", name) as other,
        cluster.worker("generate", f"--prefill={prefill.address}", name) as generate,
    ):
        workers = [one, other, generate]
        for worker in workers:
            await worker.says(f"serving {MODEL}")
        await cluster.until_it_answers(MODEL, ask(image(files.picture())))
        yield SimpleNamespace(
            encoders=[first, second],
            prefill=prefill,
            workers=workers,
            meters=Meters(pages),
            front=Front(cluster.openai, MODEL, reports_ids=False),
        )


@pytest.fixture
def chat(cluster, deployed):
    async def answer(request, stream=False):
        if not stream:
            whole = await cluster.chat(MODEL, request, logprobs=True)
            choices, usage = whole.choices, whole.usage
            text = choices[0].message.content or ""
        else:
            options = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": True}
            chunks = [chunk async for chunk in await cluster.chat(MODEL, request, **options)]
            choices, usage = [each for chunk in chunks for each in chunk.choices], chunks[-1].usage
            text = "".join(each.delta.content or "" for each in choices)
        tokens = [token for each in choices if each.logprobs for token in each.logprobs.content]
        return SimpleNamespace(
            text=text, tokens=tokens, usage=usage, reason=choices[-1].finish_reason
        )

    return answer


def differences(answer, expected):
    logprobs = [token.logprob for token in answer.tokens]
    agreement = {
        "text": answer.text == expected.text,
        "token_ids": [token.token_id for token in answer.tokens] == expected.token_ids,
        "logprobs": len(logprobs) == len(expected.logprobs)
        and np.allclose(logprobs, expected.logprobs, 0, TOLERANCE),
        "prompt_tokens": answer.usage.prompt_tokens == len(expected.prompt),
        "completion_tokens": answer.usage.completion_tokens == len(expected.token_ids),
    }
    return [name for name, agrees in agreement.items() if not agrees]


def requests(files):
    clip, picture = video(files.clip()), image(files.picture())
    history = [
        {"role": "system", "content": 'Say "é" \\ {{ 1 }}\n🙂'},
        turn("user", picture, "What is in this"),
        {"role": "assistant", "content": "an image"},
        turn("user", "And", clip),
    ]
    return {
        "video": ask(clip, "What is in this video?", max_tokens=12),
        "image": ask("What is", picture),
        "mixed": files.mixed(),
        "history": {"messages": history, "max_tokens": 4},
        "text": {"messages": [{"role": "user", "content": "What is"}], "max_tokens": 4},
        "text in parts": ask("Wh", "at is"),
        "processor options": ask(clip, mm_processor_kwargs={"num_frames": 4}),
        "sampled": ask(clip, temperature=0.7, top_p=0.9, top_k=40, seed=5, max_tokens=12),
    }


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_every_kind_of_chat_gives_the_one_process_answer(chat, qwen, files, stream):
    for name, request in requests(files).items():
        answer = await chat(request, stream)
        assert differences(answer, qwen.oracle.answer(request)) == [], name
        spelt = qwen.oracle.processor.decode([token.token_id for token in answer.tokens])
        assert "".join(token.token for token in answer.tokens) == spelt
        assert answer.reason == "length"


async def test_the_comparison_notices_swapped_media_and_dropped_options(chat, qwen, files):
    one, other = image(files.picture(0)), image(files.picture(1))
    assert "logprobs" in differences(
        await chat(ask(one, other)), qwen.oracle.answer(ask(other, one))
    )
    request = requests(files)["processor options"]
    plain = qwen.oracle.answer(request | {"mm_processor_kwargs": {}})
    assert "prompt_tokens" in differences(await chat(request), plain)


async def test_requests_at_once_each_get_their_own_answer(chat, qwen, files):
    all_of_them = [ask(image(files.picture(seed))) for seed in range(8)]
    answers = await asyncio.gather(*map(chat, all_of_them))
    for answer, request in zip(answers, all_of_them, strict=True):
        assert differences(answer, qwen.oracle.answer(request)) == []


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_an_answer_ends_before_a_stop_string(chat, qwen, files, stream):
    request = ask(video(files.clip()), max_tokens=40)
    whole = qwen.oracle.answer(request).text
    stop = re.search(r"[ -~]{2}", whole[3:])[0]
    answer = await chat(request | {"stop": [stop]}, stream)
    assert (answer.text, answer.reason) == (whole[: whole.index(stop)], "stop")


async def test_a_typed_placeholder_stays_text(chat):
    typed, plain = await chat(ask("<|image_pad|>")), await chat(ask("<"))
    assert typed.usage.prompt_tokens > plain.usage.prompt_tokens + 5


async def test_only_requests_with_one_salt_share_a_prefix(chat, files):
    request = ask(image(files.picture(20)))
    answers = [await chat(request | {"cache_salt": salt}) for salt in "aab"]
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in answers]
    assert cached[0] == cached[2] == 0 < cached[1]


async def test_neutral_values_change_nothing(chat, qwen):
    neutral = {"n": 1, "frequency_penalty": 0, "min_p": 0, "ignore_eos": False, "top_logprobs": 0}
    assert differences(await chat(ask("What", **neutral)), qwen.oracle.answer(ask("What"))) == []


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_logprobs": 1},
        {"allowed_token_ids": [3]},
        {"include_stop_str_in_output": True},
        {"guided_regex": "a"},
        {"thinking_token_budget": 5},
        {"reasoning_effort": "low"},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"media_io_kwargs": {"video": {"fps": 1}}},
        {"nvext": {"token_data": [1, 2, 3]}},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_a_field_that_cannot_be_honoured_is_refused_by_name(chat, files, fields):
    [(name, value)] = fields.items()
    name = next(iter(value)) if name in ("nvext", "chat_template_kwargs") else name
    for content in ("What", image(files.picture())):
        with pytest.raises(openai.BadRequestError, match=f"request.unsupported: .*{name}"):
            await chat(ask(content, **fields))


async def test_an_encoders_error_reaches_the_caller_with_its_rule(chat, files):
    sound = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    with socket.create_server(("127.0.0.1", 0)) as unlisted:
        url = f"http://127.0.0.1:{unlisted.getsockname()[1]}/a.mp4"
        for request, rule in [
            (ask(video(data_url(b"not a video"))), "media.undecodable"),
            (with_damaged_image(files), f"media.undecodable.*{re.escape(DAMAGED_PART)}"),
            (ask(image(files.picture().as_uri())), "media.local_file"),
            (ask(video(url)), "media.host_not_allowed"),
            (ask(video(files.clip()), mm_processor_kwargs={"fsp": 2}), "options.unsupported"),
            (ask({"type": "image_url", "uuid": "a"}), "media.uuid_unknown"),
            (ask(sound), "request.unsupported.* is audio, but"),
            (ask({"type": "audio_url", "audio_url": {"url": url}}), "is audio, but"),
            (ask("a" * 20000), "limit.prompt_tokens"),
        ]:
            with pytest.raises(openai.BadRequestError, match=rule):
                await chat(request)
            with pytest.raises(openai.APIError, match=rule):
                await chat(request, stream=True)


async def test_a_uuid_is_found_whichever_worker_dynamo_picks(deployed, qwen, files):
    part = image(files.picture(152)) | {"uuid": "it"}
    forms = [{}, {"image_url": None}, {"image_url": {"url": ""}}]  # its front end takes no other
    alone = [{"type": "image_url", "uuid": "it"} | each for each in forms]
    await deployed.meters.reset()
    await deployed.front.check_uuid(part, alone, qwen.oracle)
    assert min(await deployed.meters.each("file_bytes_total:upload")) == 0
    await deployed.front.check_uuids_in_a_conversation(files, qwen.oracle)


async def test_dynamo_takes_a_videos_uuid_only_beside_its_url(deployed, qwen, files):
    part, front = video(files.clip()), deployed.front
    assert await front.differences(ask(part | {"uuid": "it"}), qwen.oracle, ask(part)) == []
    for alone in uuids_alone("video", "it"):
        with pytest.raises(openai.BadRequestError, match=r"Invalid request|Failed to deserialize"):
            await front.create(ask(alone))


async def test_a_worker_with_both_encoders_sends_media_once_and_shares_requests(
    cluster, deployed, qwen, files
):
    both = [each.address for each in deployed.encoders]
    async with cluster.serving("fleet", {"encoder": both, "prefill": deployed.prefill.address}):
        front = Front(cluster.openai, "fleet", reports_ids=False)
        await front.check_media_is_sent_once(files, qwen.oracle, deployed.meters)
        await front.check_items_are_shared(files, qwen.oracle, deployed.meters)
        await front.check_a_video_is_shared(files, qwen.oracle, deployed.meters)


async def test_the_example_in_the_manual_runs(cluster, deployed, runtime, qwen, files, tmp_path):
    [code] = re.findall(
        r"```python\n(.*?)```", (services.ROOT / "docs/dynamo.md").read_text(), re.S
    )
    code = code.replace("127.0.0.1:50051", deployed.encoders[0].address)
    code = code.replace("127.0.0.1:50052", deployed.prefill.address)
    url = data_url(files.clip().read_bytes())
    with cluster.start([sys.executable, "-c", code], **ON_LOOPBACK):
        client = await runtime.endpoint("mine.llm.chat").client()
        await asyncio.wait_for(client.wait_for_instances(), 120)
        replies = await client.generate(ask(video(url)), annotated=False)
        text = "".join([reply["text"] async for reply in replies])
    assert text == qwen.oracle.answer(ask(video(files.clip()))).text


async def test_videos_that_contradict_their_headers_are_encoded_again_once(
    deployed, chat, qwen, files
):
    request, oracle = with_mispredicted_videos(files, qwen.oracle, 60, 61, 62)
    assert differences(await chat(request, stream=True), oracle.answer(request)) == []
    assert deployed.workers[-1].log.count("another handoff: lease.mispredicted") == 1


async def test_requests_keep_succeeding_after_an_encoder_is_killed(deployed, chat, qwen, files):
    """Last, since it leaves one encoder."""
    await chat(requests(files)["video"])
    log = deployed.workers[-1].log.replace("another handoff: lease.mispredicted", "")
    assert "handoff" not in log.replace("mmhandoff", "")  # all came by the hop
    deployed.workers[0].kill()
    deployed.encoders[0].process.kill()
    for request in [requests(files)[name] for name in ("video", "text")] * 4:
        assert differences(await chat(request), qwen.oracle.answer(request)) == []
    with pytest.raises(openai.BadRequestError, match=r"media\.uuid_unknown"):
        await chat(ask(uuids_alone("image", "never sent")[0]))
