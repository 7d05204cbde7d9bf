import asyncio

import pytest

from mmhandoff.transport.budget import Budget


async def waiting(budget, num_bytes):
    before, task = budget.num_waiting, asyncio.create_task(budget.take(num_bytes))
    await asyncio.sleep(0)
    assert budget.num_waiting == before + 1
    return task


async def test_small_claims_pass_a_blocked_one_only_while_they_leave_it_room():
    budget = Budget(100)
    first = await budget.take(40)
    large = await waiting(budget, 70)
    passers = [await budget.take(10, timeout=0) for _ in range(3)]
    assert budget.used_bytes == 70
    fourth = await waiting(budget, 10)
    passers[0].release()
    await fourth
    assert await budget.take(1, timeout=0) is None
    passers[1].resize(9)
    assert await budget.take(1, timeout=0)
    first.release()
    assert (await large).num_bytes == 70
    assert (budget.used_bytes, budget.num_waiting) == (100, 0)


async def test_claims_that_cannot_pass_are_served_in_order_of_arrival():
    budget = Budget(100)
    share = await budget.take(100)
    tasks = [await waiting(budget, size) for size in (90, 60, 50)]
    for left, task in zip((2, 1, 0), tasks, strict=True):
        share.release()
        share = await task
        assert budget.num_waiting == left


async def test_a_claim_over_the_whole_budget_runs_alone_and_one_of_nothing_never_waits():
    budget = Budget(100)
    first = await budget.take(1)
    huge = await waiting(budget, 500)
    assert await budget.take(1, timeout=0) is None
    assert await budget.take(0, timeout=0)
    first.release()
    await huge
    assert await budget.take(0, timeout=0)
    assert budget.used_bytes == 500


async def test_a_share_may_overdraw_and_is_released_once():
    budget = Budget(100)
    share, other = await budget.take(10), await budget.take(5)
    share.resize(200)
    assert budget.used_bytes == 205
    share.release()
    share.release()
    share.resize(7)
    assert budget.used_bytes == other.num_bytes == 5


@pytest.mark.parametrize("turns", [0, 1, 2])
async def test_a_cancel_loses_nothing_even_as_the_claim_is_granted(turns):
    budget = Budget(100)
    first = await budget.take(100)
    cancelled, behind = await waiting(budget, 100), await waiting(budget, 30)
    first.release()
    for _ in range(turns):
        await asyncio.sleep(0)
    cancelled.cancel()
    await behind
    assert cancelled.cancelled()
    assert (budget.used_bytes, budget.num_waiting) == (30, 0)
