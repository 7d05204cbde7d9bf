"""The synthetic encoder as a back end that plans, so that it is decoded in pieces and batched."""

import json
import threading
import time
from functools import partial

from mmhandoff.adapters.interface import Expansion, Piece, Plan
from mmhandoff.core import Grid, InvalidRequestError
from mmhandoff.media import MispredictedError
from tests.support import synthetic

PIECE_BYTES = 1 << 20


class Encoder(synthetic.Encoder):
    """A piece is one step of a recipe, and has four patches a cell.

    A recipe may say at which step it is `damaged` or `crashes` the tower. With `claims`, that is
    the number of steps which its headers promise. The engine's arguments may give the seconds that
    the tower sleeps, `per_call` and `per_patch`, and the step at which it `hangs_at`.
    """

    batch_patches = 1024

    def __init__(self, backend):
        super().__init__(backend)
        self.decoded, self.batches, self.closed = [], [], []  # of (seed, step), and seeds
        self.decode_gates = {}
        self._sleep = [backend.engine_args.get(name, 0) for name in ("per_call", "per_patch")]
        self._hangs_at = backend.engine_args.get("hangs_at")

    def decode_gate(self, seed, step):
        return self.decode_gates.setdefault((seed, step), threading.Event())

    def plan(self, media, options, exact):
        spec = json.loads(media.content)
        self.prepared.append(spec["seed"])
        yield PIECE_BYTES if exact else None
        steps = spec["steps"] if exact else spec.get("claims", spec["steps"])
        return Plan(
            expansion=Expansion(modality="video", text="", grid=Grid(steps, 2 * spec["cells"], 2)),
            pieces=self._pieces(spec, steps, range(steps)),
            pieces_of=partial(self._pieces, spec, steps),
            num_pieces=steps,
            piece_bytes=PIECE_BYTES,
            decoder_bytes=0,
        )

    def _pieces(self, spec, steps, stretch):
        try:
            for step in range(stretch.start, min(stretch.stop, spec["steps"])):
                self.decoded.append((spec["seed"], step))
                if gate := self.decode_gates.get((spec["seed"], step)):
                    while not gate.wait(0.001) and not spec.get("blocks"):
                        yield None
                    assert gate.wait(60)
                if spec.get("damaged") == step:
                    raise InvalidRequestError("media.damaged", "as the test asked")
                yield Piece(Grid(1, 2 * spec["cells"], 2), (spec, step))
            if steps != spec["steps"] and stretch.stop == steps:
                raise MispredictedError
        finally:
            self.closed.append(spec["seed"])

    def run_tower(self, pieces, into):
        given = [piece.pixels for piece in pieces]
        self.batches.append([(spec["seed"], step) for spec, step in given])
        per_call, per_patch = self._sleep
        time.sleep(per_call + per_patch * sum(4 * len(rows) for rows in into))
        for (spec, step), rows in zip(given, into, strict=True):
            if gate := self.gates.get((spec["seed"], step)):
                assert gate.wait(60)
            if step == self._hangs_at:
                threading.Event().wait()
            if spec.get("crashes") == step:
                raise RuntimeError("as the test asked")
            seed, model = 1000 * spec["seed"] + step, self.model
            rows[:] = synthetic.block(len(rows), model.row_width, model.dtype, seed)
            if spec.get("not_finite") == step:
                rows[-1, -1] = float("nan")
        return into
