"""Where rows are copied on their way, as docs/transports.md counts it."""

from contextlib import ExitStack, aclosing

import numpy as np
import pytest

from mmhandoff.adapters.transformers import encoder, language, whole_item
from mmhandoff.core import check
from mmhandoff.server.encoder import item
from mmhandoff.transport.intake import IntakeSettings, open_intake
from mmhandoff.transport.reader import RangeReader, RowReader
from tests.support import synthetic
from tests.support.chats import ask, image
from tests.support.services import here
from tests.support.synthetic import recipe, request
from tests.support.watching import watch


@pytest.mark.parametrize(("family", "writer"), [("qwen3_vl", encoder), ("llava", whole_item)])
async def test_the_built_in_tower_writes_to_the_slot_and_the_engine_copies_from_it(
    tiny, files, monkeypatch, family, writer
):
    model = tiny(family)
    written = watch(monkeypatch, writer, "write_rows", lambda rows, *_: rows[0].ctypes.data)
    slots = watch(monkeypatch, item.EncodedItem, "accept", lambda _, own, *__: own.rows.ctypes.data)
    stored = watch(monkeypatch, item, "store_rows", lambda *_: True)
    lent = watch(monkeypatch, RowReader, "read", lambda rows, *_: rows[0].ctypes.data)
    copied = watch(monkeypatch, language, "copy_rows", lambda _, __, source: source.data_ptr())
    async with here(model.encoder, model.engine) as client:
        await client.chat(ask(image(files.picture()))).result()
    assert (len(written), written, stored) == (1, slots, [])
    assert (len(copied), copied) == (1, lent)


@pytest.mark.parametrize(
    ("transport", "pinned", "is_direct"),
    [
        ("bulk_socket", None, True),
        ("grpc", None, True),
        ("grpc", range(4, 12), True),
        ("grpc", range(16), False),  # the pin brings rows that the caller may be reading
        ("shared_memory", None, False),
    ],
)
async def test_a_receiver_that_keeps_rows_has_them_received_in_place(
    rig, transport, pinned, is_direct
):
    sent = synthetic.block(16, 512, "bfloat16", 0).view(np.uint16)
    own = np.zeros((16, 512), synthetic.ROW_DTYPES["bfloat16"])
    with ExitStack() as resources:
        intake = open_intake(IntakeSettings(shm_dir=rig.folder, transport=transport), resources)
        async with (
            rig.here() as client,
            await client.encode(request(recipe(16))) as handoff,
            RangeReader(check(handoff), intake) as reader,
        ):
            await reader.pin({0: pinned} if pinned else {})
            async with aclosing(reader.lend(0, range(4, 12), 16, own)) as stretches:
                [arrived] = [
                    (source is own, source[4:12].view(np.uint16).copy())
                    async for source, _ in stretches
                ]
    assert arrived[0] == is_direct
    assert np.array_equal(arrived[1], sent[4:12])
    changed = own.view(np.uint16).any(axis=1).nonzero()[0].tolist()
    assert changed == (list(range(4, 12)) if is_direct else [])
