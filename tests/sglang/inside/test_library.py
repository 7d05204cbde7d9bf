"""The four functions around an engine of one's own, which computes one token at a step."""

import asyncio
import copy
import os
import pickle
import re
import shutil
from contextlib import aclosing
from dataclasses import replace
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import sglang
import torch
from sglang.srt.managers.req_types import MultimodalDataItem

from mmhandoff.adapters.sglang import describe, engine_args, generate, render
from mmhandoff.client import AsyncClient
from mmhandoff.core import Grid, LeaseLostError, TensorHandle
from mmhandoff.core.positions import with_implied_positions
from mmhandoff.server.encoder.pruning import prune
from tests.sglang import faults
from tests.sglang.engines import SMALL, on_loopback
from tests.support import newer_oracle, services, tiny_models
from tests.support.chats import ask, image, video
from tests.support.layouts import edit
from tests.support.oracle import TOLERANCE
from tests.support.refusals import refused

_NAMES = map(str, count())


class Bench:
    def __init__(self, folder, llm, client, expect):
        self.folder, self.llm, self.client = folder, llm, client
        self.target, self.expect = describe(llm), expect

    async def inline(self, request):
        async with await self.client.encode(request) as leased:
            return await self.client.fetch(leased)

    async def run(self, handoff, max_tokens=4):
        params = {"temperature": 0, "max_new_tokens": max_tokens}
        return await self.submit(*render(handoff, self.target, params))

    async def submit(self, prompt, params):
        outputs = generate(self.llm, self.target, prompt, params, next(_NAMES), return_logprob=True)
        return [output async for output in outputs][-1]["meta_info"]

    def is_right(self, info, request):
        expected = self.expect(request)
        logprobs, token_ids, _ = zip(*info["output_token_logprobs"], strict=True)
        return list(token_ids) == expected.token_ids and np.allclose(
            logprobs, expected.logprobs, 0, TOLERANCE
        )


@pytest.fixture(scope="module")
async def bench(tmp_path_factory):
    folder = tiny_models.build(tmp_path_factory.mktemp("qwen"))
    arguments = engine_args(folder, device="cpu", dtype="float32", chunked_prefill_size=1, **SMALL)
    # It preempts a request at every third step at which two are being answered.
    preempting = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "3"}
    with (
        patch.dict(os.environ, on_loopback(tmp_path_factory.mktemp("ranks")) | preempting),
        services.encoder_from_main(folder) as encoder,
        newer_oracle.asking(folder) as expect,
        sglang.Engine(**arguments) as llm,
    ):
        async with AsyncClient(encoder=encoder.address) as client:
            yield Bench(folder, llm, client, expect)


@pytest.mark.parametrize("rate", [0, 0.5])
async def test_a_mixed_prompt_is_right_when_it_is_cut_after_every_token(bench, files, rate):
    request = files.mixed(video_pruning_rate=rate, cache_salt=next(_NAMES))
    async with await bench.client.encode(request) as leased:
        with patch.object(MultimodalDataItem, "_input_identity", side_effect=AssertionError):
            info = await bench.run(leased)  # which is what would hash the rows
    assert (info["cached_tokens"], bench.is_right(info, request)) == (0, True)


async def test_a_preempted_request_goes_on_at_the_right_positions(bench, files):
    requests = [
        ask(video(files.clip(seed)), video_pruning_rate=rate, max_tokens=120)
        for seed, rate in ((1, 0), (2, 0.5))
    ]
    handoffs = [await bench.inline(request) for request in requests]
    infos = await asyncio.gather(*(bench.run(handoff, 120) for handoff in handoffs))
    assert sum(info["num_retractions"] for info in infos) > 0
    assert all(map(bench.is_right, infos, requests))


async def as_stock_takes_it(bench, handoff):
    """By SGLang's own route for precomputed rows, with its own processor and none of our checks."""
    [item] = handoff.items
    given = {
        "format": "processor_output",
        "input_ids": torch.tensor([handoff.token_ids]),
        "precomputed_embeddings": torch.from_numpy(item.rows.array().copy()),
        "offsets": [(run.offset, run.stop - 1) for run in item.runs],
        "image_grid_thw": torch.tensor([[item.grid.t, item.grid.h, item.grid.w]]),
        "mrope_positions": torch.from_numpy(handoff.mrope.positions.array().astype(np.int64)),
        "mrope_position_delta": torch.tensor([[handoff.mrope.delta]]),
    }
    prompt = {"input_ids": list(handoff.token_ids), "image_data": [given]}
    params = {"temperature": 0, "max_new_tokens": 4}
    return await bench.submit(prompt | {"cache_salt": next(_NAMES)}, params)


@pytest.mark.parametrize("spoil", faults.RULES)
async def test_stock_sglang_answers_a_fault_wrongly_where_we_refuse_it(bench, files, spoil):
    handoff = await bench.inline(request := ask(image(files.picture(0, 192, 96)), "What is"))
    assert bench.is_right(await as_stock_takes_it(bench, handoff), request)
    wrong = await as_stock_takes_it(bench, spoil(handoff))
    assert wrong["finish_reason"]["type"] == "length"
    assert not bench.is_right(wrong, request)
    with refused(faults.RULES[spoil]):
        render(spoil(handoff), bench.target, {})
    assert bench.is_right(await bench.run(handoff), request)


async def test_the_same_ids_and_rows_at_other_positions_share_no_kv(bench, files):
    request = ask(image(files.picture(5, 128, 64)), "them")
    async with await bench.client.encode(request) as handoff:
        turned = edit(handoff, "items.0.grid", lambda grid: Grid(1, grid.w, grid.h))
        await bench.run(with_implied_positions(turned))
        first, again = [await bench.run(handoff) for _ in range(2)]
    assert first["cached_tokens"] <= handoff.items[0].runs[0].offset
    assert again["cached_tokens"] == len(handoff.token_ids) - 1
    assert bench.is_right(first, request)


async def test_text_after_an_empty_first_frame_is_not_shared_between_videos(bench, files):
    """The two have the same tokens up to their first pad, but not the same positions."""

    async def without_first_frame(*size, **fields):
        whole = await bench.inline(ask(video(files.clip(9, *size)), **fields))
        [item] = whole.items
        kept = np.arange(item.num_pads) >= item.groups[0].rows.length
        rows = TensorHandle.inline(item.rows.array()[kept])
        return await bench.run(edit(prune(whole, [kept]), "items.0.rows", rows))

    await without_first_frame(64, 64)
    after, alone = [await without_first_frame(256, 32, cache_salt=salt) for salt in ("", "alone")]
    assert after["output_token_logprobs"] == alone["output_token_logprobs"]


async def test_a_prompt_that_ends_in_media_is_refused(bench, files):
    handoff = await bench.inline(ask(image(files.picture())))
    cut = replace(handoff, token_ids=handoff.token_ids[: handoff.items[0].runs[-1].stop])
    with refused("engine.positions_differ", "ends in media"):
        render(with_implied_positions(cut), bench.target, {})


async def test_a_borrowed_content_key_poisons_nothing(bench, files):
    request = ask(image(files.picture(6)), "them")
    async with (
        await bench.client.encode(request) as leased,
        await bench.client.encode(ask(image(files.picture(7)), "them")) as other,
    ):
        inline = await bench.client.fetch(leased)
        forged = edit(inline, "items.0.rows", lambda rows: TensorHandle.inline(rows.array()[::-1]))
        assert not bench.is_right(await bench.run(forged), request)
        with refused("lease.content_mismatch"):
            await bench.run(edit(other, "items.0.content_key", leased.items[0].content_key))
        for handoff in (leased, inline):
            assert bench.is_right(await bench.run(handoff), request)


async def test_a_prompt_may_be_submitted_again_until_its_lease_ends(bench, files):
    request = ask(image(files.picture(8)))
    async with await bench.client.encode(request) as handoff:
        rendered = render(handoff, bench.target, {"temperature": 0, "max_new_tokens": 4})
        for _ in range(2):
            assert bench.is_right(await bench.submit(*rendered), request)
    with pytest.raises(LeaseLostError):
        await bench.submit(*rendered)
    assert not bench.llm.tokenizer_manager.rid_to_state


async def test_closing_a_stream_aborts_its_request(bench, files):
    params = {"max_new_tokens": 4000, "ignore_eos": True}
    rendered = render(await bench.inline(ask(image(files.picture()))), bench.target, params)
    async with aclosing(generate(bench.llm, bench.target, *rendered, "left")) as outputs:
        await anext(outputs)
        state = bench.llm.tokenizer_manager.rid_to_state["left"]
    await services.eventually(lambda: state.finished, 500)
    assert state.out_list[-1]["meta_info"]["finish_reason"]["type"] == "abort"


async def test_sglang_can_dump_a_request_and_a_caller_can_copy_a_prompt(bench, files, tmp_path):
    handoff = await bench.inline(request := ask(image(files.picture())))
    prompt, params = render(handoff, bench.target, {"temperature": 0, "max_new_tokens": 4})
    manager, records = bench.llm.tokenizer_manager, []
    with patch.multiple(manager, dump_requests_folder=str(tmp_path), dump_request_list=records):
        assert bench.is_right(await bench.submit(copy.deepcopy(prompt), params), request)
    assert b"<handoff>" in pickle.dumps(records)


async def test_what_sglang_refuses_has_a_rule(bench):
    prompt, _ = render(await bench.inline(ask("What is")), bench.target, {})
    for params, phrase in (({"top_p": 7}, "top_p"), ({"regex": "["}, "grammar")):
        with refused("engine.refused", phrase):
            await bench.submit(prompt, params)


async def test_an_answer_ends_where_the_rotary_table_does(bench, files):
    handoff = await bench.inline(ask(video(files.clip(0, 1024, 32)), video_pruning_rate=0.9))
    with patch.object(bench.llm.tokenizer_manager, "max_req_len", 16384):  # all that the model has
        for asked in (None, 16384):
            _, params = render(handoff, bench.target, {"max_new_tokens": asked})
            last_fed_back = len(handoff.token_ids) + params["max_new_tokens"] - 2
            assert last_fed_back + handoff.mrope.delta == 16383
        assert render(handoff, bench.target, {"max_new_tokens": 5})[1]["max_new_tokens"] == 5


async def test_an_engine_with_its_stock_processor_is_refused(bench):
    manager = bench.llm.tokenizer_manager
    stock = object.__new__(type(manager.mm_processor).__mro__[2])
    with patch.object(manager, "mm_processor", stock), refused("setting.invalid", "engine_args()"):
        describe(bench.llm)
    with refused("setting.invalid", "no_such_thing"):
        describe(bench.llm, intake={"no_such_thing": 1})
    elsewhere = describe(bench.llm, intake={"allow_encoder": ["127.0.0.2"]})
    assert elsewhere.model == bench.target.model


async def test_the_example_in_the_manual_runs(bench, files, tmp_path, monkeypatch, capsys):
    """On the engine that is running, since a process can have only one."""
    manual = (services.ROOT / "docs/sglang.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", manual, re.S)
    code = code.replace("Qwen/Qwen3-VL-8B-Instruct", str(bench.folder))
    [address] = [peer.address for peer in await bench.client._encoders._peers.current()]
    shutil.copy(files.clip(), tmp_path / "my.mp4")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sglang, "Engine", lambda **_: bench.llm)
    monkeypatch.setattr(bench.llm, "shutdown", lambda: None)
    exec(code.replace("127.0.0.1:50051", address), names := {"__name__": "example"})
    await names["main"]()
    request = ask(video(files.clip()), "What happens?", max_tokens=64, video_pruning_rate=0.5)
    expected = bench.expect(request).text.rstrip("\ufffd")
    assert len(expected) > 20
    assert expected in capsys.readouterr().out
