"""What an encoder finds wrong only after its early handoff has left, as a caller sees it."""

import logging
from dataclasses import replace

import pytest

from mmhandoff.core import InvalidRequestError, LeaseLostError, LimitExceededError
from tests.support.refusals import refused
from tests.support.services import until_nothing_is_held
from tests.support.synthetic import recipe, request

VIDEO = recipe(256, steps=2)
FIELD = "messages[0].content[0]"


def fail_late(rig, error):
    """Fail an item's last step once, after prefill has run a window of its first."""
    left, gate = [error], rig.encoder.gate(0, 1)

    def spoil(rows, step):
        if step and left:
            raise left.pop()
        return rows

    async def after_window():
        gate.set()

    rig.encoder.spoil, rig.engine.after_window = spoil, after_window


@pytest.mark.parametrize("transport", ["shared_memory", "bulk_socket", "grpc"])
@pytest.mark.parametrize(
    ("kind", "rule"),
    [(InvalidRequestError, "media.undecodable"), (LimitExceededError, "limit.image_pixels")],
)
async def test_a_media_error_keeps_its_class_rule_and_field(rig, transport, kind, rule):
    fail_late(rig, kind(rule, f"{FIELD} is damaged", FIELD))
    async with rig.here(transport) as client:
        with refused(rule, "is damaged", kind=kind) as caught:
            await client.chat(request(VIDEO)).result()
        await until_nothing_is_held(client)
    assert caught.value.field == FIELD
    assert rig.encoder.prepared == [0]  # not tried again


@pytest.mark.parametrize("transport", ["shared_memory", "bulk_socket", "grpc"])
async def test_a_mispredicted_item_is_encoded_again_and_not_early(rig, transport, caplog):
    fail_late(rig, LeaseLostError("lease.mispredicted", "it has other frames", FIELD))
    async with rig.here(transport) as client:
        answer = await rig.answers(client, VIDEO)
    assert not answer.handoff.leases[0].pending
    assert rig.encoder.prepared == [0, 0]
    said = ("mmhandoff.client", logging.WARNING, "encoding again after lease.mispredicted")
    assert said in caplog.record_tuples


async def test_generate_encodes_its_own_mispredicted_handoff_again(rig):
    fail_late(rig, LeaseLostError("lease.mispredicted", "it has other frames", FIELD))
    async with rig.here("shared_memory") as client:
        async with await client.encode(request(VIDEO), early=True) as handoff:
            answer = await client.generate(handoff, request(VIDEO)).result()
            with refused("lease.mispredicted"):  # a copy might have been edited
                await client.generate(replace(handoff), request(VIDEO)).result()
        await until_nothing_is_held(client)
    assert answer.token_ids == rig.expected(VIDEO)
    assert answer.handoff.leases != handoff.leases
