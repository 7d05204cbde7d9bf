"""The built-in engine copies rows straight from memory that is only lent to it."""

import asyncio
import threading
import warnings
from contextlib import aclosing

import pytest
import torch

from mmhandoff.core import LeaseLostError, check
from mmhandoff.core.sampling import Sampling
from tests.support.layouts import inline_rows
from tests.support.services import eventually, here


class Lender:
    def __init__(self, checked):
        self.checked, self.events = checked, []

    async def read(self, window):
        self.events.append("read")
        return inline_rows(self.checked.handoff)

    def verify(self):
        self.events.append("verify")

    async def first_step(self, engine):
        async with aclosing(engine.generate(self.checked, self, Sampling())) as steps:
            return await anext(steps)


@pytest.fixture
async def lender(qwen, files):
    async with here(qwen.encoder) as client, await client.encode(files.mixed()) as handoff:
        return Lender(check(await client.fetch(handoff)))


def before(engine, name, action):
    work = getattr(engine._language, name)

    def preceded(*args):
        action()
        return work(*args)

    setattr(engine._language, name, preceded)


async def test_read_only_rows_are_placed_as_gather_lays_them_out(qwen, lender):
    rows = inline_rows(lender.checked.handoff)
    window = lender.checked.window(0, lender.checked.num_tokens)
    assert not any(each.flags.writeable for each in rows)
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(), torch.inference_mode():
            warnings.simplefilter("error")
            inputs = qwen.engine._language.place(window, rows)
    finally:
        torch.set_warn_always(False)
    expected = torch.from_numpy(window.gather(rows)[:, window.media_mask])
    assert torch.equal(inputs, expected)


async def test_rows_that_were_overwritten_reach_neither_the_model_nor_its_cache(qwen, lender):
    engine = qwen.new_engine(prefix_cache_bytes=1 << 30)
    for name in ("place", "prefill"):
        before(engine, name, lambda name=name: lender.events.append(name))

    def verify():
        raise LeaseLostError("lease.slot_reused", "as the test asked")

    lender.verify = verify
    with pytest.raises(LeaseLostError):
        await lender.first_step(engine)
    assert lender.events == ["read", "place"]
    assert engine._prefixes.num_bytes == 0


async def test_a_cancel_waits_for_a_copy_that_has_begun(qwen, lender):
    engine, entered, go_on = qwen.new_engine(), threading.Event(), threading.Event()
    before(engine, "place", lambda: (entered.set(), go_on.wait(20)))
    task = asyncio.create_task(lender.first_step(engine))
    await eventually(entered.is_set)
    task.cancel()
    for _ in range(20):
        await asyncio.sleep(0)
    has_ended_early = task.done()
    go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not has_ended_early


async def test_a_cancel_drops_a_copy_that_is_queued_behind_another_request(qwen, lender):
    engine, go_on, read = qwen.new_engine(), threading.Event(), lender.read
    before(engine, "place", lambda: lender.events.append("place"))
    others = []

    async def read_behind_another(window):
        others.append(engine._thread.submit(go_on.wait, 20))
        return await read(window)

    lender.read = read_behind_another
    task = asyncio.create_task(lender.first_step(engine))
    await eventually(lambda: others)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not others[0].done()
    go_on.set()
    await engine._run(lambda: None)
    assert lender.events == ["read"]
