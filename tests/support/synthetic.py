"""Back ends that skip the model, for testing and timing everything around it at any size.

The encoder's "video" is a JSON recipe for rows. The engine's answer is a checksum of the rows that
it was given, so a right answer proves every byte.
"""

import asyncio
import ctypes
import json
import threading
import time
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import xxhash
from tokenizers import Tokenizer, models

from mmhandoff.adapters.interface import Expansion, Step, expansions_in
from mmhandoff.core import FrameGroup, Grid, Handoff, Item, Span, TensorHandle, UnavailableError
from mmhandoff.core.tensor import ROW_DTYPES, bytes_of
from tests.support import layouts

NUM_TOKENS = 8


def install(folder, width, dtype="bfloat16"):
    """Make `folder` a model, and a distribution that registers these as a third party's would."""
    (folder / "config.json").write_text(json.dumps({"width": width, "dtype": dtype}))
    (metadata := folder / "synthetic-1.dist-info").mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: synthetic\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[mmhandoff.encoders]\nsynthetic = {__name__}:Encoder\n"
        "pieces = tests.support.pieces:Encoder\n"
        "on_device = tests.gpu.tower:Encoder\n"
        f"[mmhandoff.engines]\nsynthetic = {__name__}:Engine\n"
    )
    return folder


def identity(folder):
    config = json.loads((folder / "config.json").read_text())
    model = layouts.model("plain", framed=False)
    model = layouts.edit(model, "format.vocab_size", 256)
    return replace(model, hidden_size=config["width"], deepstack_levels=0, dtype=config["dtype"])


def recipe(cells, steps=1, seed=0, **more):
    """`more` may hold `seconds` or `busy_seconds` per step, a file to `wait_for`, or a
    rule to `fail_with`.

    With `at`, the rows are those of `whole`, and are all ready at that time on the monotonic clock.
    """
    data = json.dumps({"cells": cells, "steps": steps, "seed": seed, **more}).encode()
    return {"type": "video", "video": data}


def request(*recipes, **fields):
    return {"messages": [{"role": "user", "content": recipes}], "max_tokens": NUM_TOKENS, **fields}


@lru_cache(2)
def block(cells, width, dtype, seed):
    """Finite values, which vary along rows and columns."""
    bits = f"u{ROW_DTYPES[dtype].itemsize}"
    firsts = (np.arange(seed, seed + cells) * 251).astype(bits)
    rows = np.add.outer(firsts, np.arange(width).astype(bits))
    rows &= 0x3FFF
    return rows.view(ROW_DTYPES[dtype])


@cache
def whole(num_rows, width):
    return block.__wrapped__(num_rows, width, "bfloat16", 0)


def blocks(model, cells, steps, seed, **_):
    for step in range(steps):
        yield block(cells, model.row_width, model.dtype, 1000 * seed + step)


def expected_tokens(model, *recipes):
    digest = xxhash.xxh3_64()
    for each in recipes:
        for rows in blocks(model, **json.loads(each["video"])):
            digest.update(bytes_of(rows))
    return tuple(digest.digest())


def wait_for(file):
    """A gate that works across processes."""
    while file and not Path(file).exists():
        time.sleep(0.01)


class Encoder:
    context_tokens = 1 << 20

    def __init__(self, backend):
        wait_for(backend.engine_args.get("load_after"))
        self.model = identity(backend.folder)
        self.prepared, self.towered = [], []  # seeds, as the work is done
        self.gates = {}  # by (seed, step): the tower waits for the event before that step
        self.spoil = lambda rows, step: rows

    def gate(self, seed, step):
        return self.gates.setdefault((seed, step), threading.Event())

    def options_for(self, options, modalities):
        return {"video": options}

    def prepare(self, media, options):
        spec = json.loads(media.content)
        self.prepared.append(spec["seed"])
        grid = Grid(spec["steps"], 2 * spec["cells"], 2)
        return Expansion(modality="video", text="", grid=grid), self._tower(spec)

    def _tower(self, spec):
        if "at" in spec:
            rows = whole(spec["cells"] * spec["steps"], self.model.row_width)
            time.sleep(max(0, spec["at"] - time.monotonic()))
            yield from np.split(rows, spec["steps"])
            return
        for step, rows in enumerate(blocks(self.model, **spec)):
            self.towered.append(spec["seed"])
            if gate := self.gates.get((spec["seed"], step)):
                assert gate.wait(60)
            wait_for(spec.get("wait_for"))
            if "fail_with" in spec:
                raise UnavailableError(spec["fail_with"], "as the test asked")
            time.sleep(spec.get("seconds", 0))
            if "busy_seconds" in spec:
                ctypes.PyDLL(None).sleep(spec["busy_seconds"])  # holds the GIL throughout
            yield self.spoil(rows, step)

    def lay_out(self, turns):
        ids, items = [layouts.TEXT], []
        for grid in (part.grid for part in expansions_in(turns)):
            cells = grid.h // 2
            count = grid.t * cells
            item = Item(
                modality="video",
                content_key=b"",
                grid=grid,
                runs=[Span(len(ids), count)],
                rows=TensorHandle(self.model.dtype, (count, self.model.row_width)),
                groups=[FrameGroup(step, Span(step * cells, cells)) for step in range(grid.t)],
            )
            items.append(item)
            ids += [layouts.VIDEO] * count + [layouts.TEXT]
        return Handoff(model=self.model, token_ids=ids, items=items)


class Engine:
    context_tokens = 1 << 20
    prefix_reuse = False
    reads_device_rows = True

    def __init__(self, backend):
        self.model = identity(backend.folder)
        self.tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(256)}, "0"))
        self.chunk_tokens = backend.chunk_tokens
        self.num_windows = 0
        self.arguments = backend.engine_args

    async def after_window(self):
        pass

    async def generate(self, checked, rows, sampling):
        digest = xxhash.xxh3_64()
        for start in range(0, checked.num_tokens, self.chunk_tokens):
            window = checked.window(start, min(start + self.chunk_tokens, checked.num_tokens))
            if rows.is_on_device:
                shape = (window.media_mask.sum(), self.model.row_width)
                packed = np.empty(shape, ROW_DTYPES[self.model.dtype])
                await rows.copy_to(window, packed.ctypes.data)
                digest.update(bytes_of(packed))
            else:
                [step] = await rows.gather(window)
                for placement in window.placements:
                    digest.update(bytes_of(step[placement.tokens]))
            self.num_windows += 1
            await self.after_window()
        while True:
            for byte in digest.digest():
                yield Step(byte, 0.0, False, 0, {"synthetic": b"\x01"})
                await self.after_token()

    async def after_token(self):
        if rule := self.arguments.get("fail_with"):
            raise UnavailableError(rule, "as the test asked")
        while (file := self.arguments.get("decode_after")) and not Path(file).exists():
            await asyncio.sleep(0.01)
