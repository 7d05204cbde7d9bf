"""Release 0.1.0's own code, from this repository's history, paired with today's on a tiny model."""

import asyncio
import json
import os
import subprocess
from itertools import count
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mmhandoff.client import AsyncClient, Client
from mmhandoff.client.upload import ranked
from mmhandoff.conformance.cases import load_cases
from mmhandoff.core import InvalidRequestError, check, from_bytes, to_bytes
from mmhandoff.diagnostics.conformance import run_on_service
from tests.conformance.additions import MODELS
from tests.support import layouts, services
from tests.support.chats import ask, image, video
from tests.support.fronts import long_clip, uuids_alone
from tests.support.meters import Meters
from tests.support.refusals import refused
from tests.versions.released import COMMAND, PYTHON, importing, require_equal

_NUMBERS = count()


@pytest.fixture(scope="module")
def old(tree, qwen):
    """Its services, and the environment in which a program imports its code."""
    environment = importing(tree)

    def start(kind, *flags):
        command = [*COMMAND, kind, *flags, "--model", qwen.folder, "--device=cpu"]
        command += ["--listen=127.0.0.1:0"]
        return services.Process([*command, "--drain-seconds=0"], **environment)

    with start("encoder", "--inline-bytes=0") as encoder, start("prefill") as prefill:
        yield SimpleNamespace(
            encoder=encoder.address, prefill=prefill.address, tree=tree, environment=environment
        )


@pytest.fixture
async def new(qwen):
    """Started for each test, so that they have cached nothing and avoid no peer."""
    pages = [services.free_address(), services.free_address()]
    async with (
        services.encoder_here(qwen.encoder, metrics_listen=pages[0]) as one,
        services.encoder_here(qwen.new_encoder(), metrics_listen=pages[1]) as other,
        services.prefill_here(qwen.engine) as prefill,
    ):
        yield SimpleNamespace(encoders=[one, other], prefill=prefill, meters=Meters(pages))


@pytest.fixture
def answers(qwen):
    async def check(client, request, like=None):
        answer = await client.chat(request).result()
        require_equal(answer.token_ids, answer.logprobs, qwen.oracle.answer(like or request))

    return check


def homed(part, home, encoders):
    """The part, with a new uuid that makes that encoder its home."""
    uuids = (f"item {number}" for number in _NUMBERS)
    return part | {"uuid": next(u for u in uuids if ranked(u.encode(), encoders)[0] == home)}


async def test_its_sdk_is_served_by_new_encoders_and_uploads_every_time(old, new, qwen, files):
    request = ask(video(clip := long_clip(files, 1)), image(picture := files.picture()))
    pairings = [
        [{"encoder": encoder, "prefill": prefill}, request]
        for encoder in (new.encoders[0], new.encoders)
        for prefill in (new.prefill, old.prefill)
    ]
    command = [*PYTHON, Path(__file__).with_name("old_caller.py"), json.dumps(pairings)]
    output = asyncio.to_thread(subprocess.check_output, command, env=os.environ | old.environment)
    report = json.loads(await output)

    assert Path(report["source"]).is_relative_to(old.tree)
    assert len(report["answers"]) == 4
    expected = qwen.oracle.answer(request)
    for token_ids, logprobs in report["answers"]:
        require_equal(token_ids, logprobs, expected)
    size = clip.stat().st_size + picture.stat().st_size
    assert await new.meters.total("file_bytes_total:upload") == 4 * size
    assert await new.meters.total("assists_total:done") == 0


async def test_its_encoder_serves_the_new_sdk_but_for_a_uuid_alone(old, new, answers, files):
    part = image(files.picture())
    async with AsyncClient(encoder=old.encoder, prefill=new.prefill) as client:
        for request in (files.mixed(), files.mixed(), ask(part, part)):
            await answers(client, request)
        named, [alone, *_] = part | {"uuid": "it"}, uuids_alone("image", "it")
        await answers(client, ask(named), like=ask(part))
        await answers(client, ask(named, alone), like=ask(part, part))
        with refused("version.feature_unsupported", "'uuid'"):
            await client.encode(ask(alone))


@pytest.mark.parametrize("lead", ["old", "new"])
async def test_a_list_may_have_encoders_of_both_releases(old, new, answers, files, lead):
    everyone = [old.encoder, *new.encoders]
    first = old.encoder if lead == "old" else new.encoders[0]
    parts = [video(long_clip(files, 2)), *(image(files.picture(seed)) for seed in range(3))]
    named = [homed(*pair, everyone) for pair in zip(parts, [first, *everyone], strict=True)]
    async with AsyncClient(encoder=everyone, prefill=new.prefill) as client:
        await answers(client, ask(*named), like=ask(*parts))
        done, failed = [await new.meters.total(f"assists_total:{o}") for o in ("done", "failed")]
        alone = ask(uuids_alone("image", named[1]["uuid"])[0])  # whose home is the old one
        if lead == "new":
            assert (done > 0, failed > 0) == (True, True)
            await answers(client, alone, like=ask(parts[1]))
        else:
            assert await new.meters.total("file_bytes_total:upload") == 0
            with refused("media.uuid_unknown", kind=InvalidRequestError):
                await client.encode(alone)


@pytest.mark.parametrize("rate", [0, 0.5])
async def test_its_prefill_reads_rows_that_were_shared(old, new, answers, files, rate):
    parts = [video(long_clip(files, 3)), image(files.picture())]
    named = [homed(*pair, new.encoders) for pair in zip(parts, new.encoders, strict=True)]
    options = {"video_pruning_rate": rate}
    async with AsyncClient(encoder=new.encoders, prefill=old.prefill) as client:
        await answers(client, ask(*named, **options), like=ask(*parts, **options))
    assert await new.meters.each("assists_total:done") == [2, 0]


def judged_by(tree, handoffs):
    """For each, the old core's refusal or its one window. Either way it relays the same bytes."""
    sent = [to_bytes(handoff).hex() for handoff in handoffs]
    output = subprocess.check_output(
        [*PYTHON, Path(__file__).with_name("old_receiver.py")],
        input=json.dumps(sent).encode(),
        env=os.environ | importing(tree),
    )
    report = json.loads(output)
    assert Path(report["source"]).is_relative_to(tree)
    relayed = [from_bytes(bytes.fromhex(each.pop("relayed"))) for each in report["verdicts"]]
    assert relayed == list(handoffs)
    return report["verdicts"]


def as_read_today(handoff):
    checked = check(handoff)
    window = checked.window(0, checked.num_tokens)
    rows = window.gather(layouts.inline_rows(handoff)).astype(np.float32)
    return {"positions": window.positions.tolist(), "rows": rows.tolist()}


def require_refusal_by_name(handoff, verdict):
    assert verdict["rule"] == "version.feature_unsupported"
    assert all(repr(name) in verdict["message"] for name in handoff.version.required_features)


def test_its_core_refuses_each_new_kind_of_handoff_by_naming_the_features(tree):
    cases = [case for case in load_cases(with_features=True) if case.features and not case.rules]
    handoffs = [from_bytes(case.handoff) for case in cases]
    assert len(handoffs) > 40
    for handoff, verdict in zip(handoffs, judged_by(tree, handoffs), strict=True):
        require_refusal_by_name(handoff, verdict)


def test_its_core_reads_what_uses_no_feature_even_from_a_model_of_a_new_format(tree):
    handoffs = [layouts.write(3, identity=model) for model in MODELS.values()]
    handoffs.append(layouts.write(1, layouts.Picture(), identity=MODELS["mrope-label-after"]))
    assert judged_by(tree, handoffs) == list(map(as_read_today, handoffs))


async def encoded_by(model, *requests):
    async with services.encoder_here(model.encoder) as address, AsyncClient(encoder=address) as own:
        return [await own.fetch((await own.encode(request)).handoff) for request in requests]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "smolvlm"])
async def test_its_core_reads_todays_handoffs_of_the_families_that_it_served(
    tree, tiny, files, family
):
    requests = ask(image(files.picture())), ask(video(long_clip(files, 1)))
    handoffs = await encoded_by(tiny(family), *requests)
    assert judged_by(tree, handoffs) == list(map(as_read_today, handoffs))
    for handoff in handoffs:
        newer = attrgetter("modalities", "audio_pad_id", "frame_label", "uncuttable")
        assert not any(newer(handoff.model.format))


@pytest.mark.parametrize("family", ["gemma4", "glm4v", "internvl"])
async def test_its_core_refuses_a_new_familys_video_and_reads_its_text(tree, tiny, files, family):
    seen, text = await encoded_by(tiny(family), ask(video(long_clip(files, 1))), ask())
    refusal, read = judged_by(tree, [seen, text])
    assert "frame_labels" in seen.version.required_features
    require_refusal_by_name(seen, refusal)
    assert read == as_read_today(text)


def test_its_prefill_service_passes_todays_kit_and_refuses_what_it_lacks(old):
    with Client(prefill=old.prefill) as client:
        outcomes = {each.name: each for each in run_on_service(client, timeout=60)}
    assert [each for each in outcomes.values() if each.status == "failed"] == []
    for name in ("valid/video", "valid/audio", "valid/plain-pruning", "fault/uncuttable-run/image"):
        assert outcomes[name].status == "passed"
        assert ("lacks" in outcomes[name].reason) == (name != "valid/video")
