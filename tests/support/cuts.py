"""A prompt with its rows and its right answer, to be run in windows of a test's own choice."""

from contextlib import aclosing
from itertools import pairwise

import numpy as np
import torch

from mmhandoff.core import check
from mmhandoff.core.sampling import Sampling
from tests.support.layouts import inline_rows
from tests.support.oracle import TOLERANCE
from tests.support.services import here


class Case:
    @classmethod
    async def of(cls, model, request):
        self = cls()
        async with here(model.encoder) as client, await client.encode(request) as handoff:
            self.checked = check(await client.fetch(handoff))
        self.model, self.rows = model, inline_rows(self.checked.handoff)
        self.expected = model.oracle.answer(request | {"max_tokens": 2})
        assert list(handoff.token_ids) == self.expected.prompt
        return self

    async def read(self, window):
        return self.rows

    def verify(self):
        pass

    def agrees(self, steps):
        tokens, logprobs = zip(*steps, strict=True)
        return list(tokens) == self.expected.token_ids and np.allclose(
            logprobs, self.expected.logprobs, 0, TOLERANCE
        )

    async def through(self, engine):
        async with aclosing(engine.generate(self.checked, self, Sampling())) as stream:
            steps = [await anext(stream) for _ in self.expected.token_ids]
        return [(step.token_id, step.logprob) for step in steps], steps[0].cached_tokens

    @torch.inference_mode()
    def cut_at(self, *cuts, spoil=lambda window: window):
        language, length = self.model.engine._language, self.checked.num_tokens
        cache = language.new_cache()
        for start, stop in pairwise([0, *cuts, length]):
            window = spoil(self.checked.window(start, stop))
            logits = language.prefill(cache, window, language.place(window, self.rows))
        steps = []
        for index in range(length, length + len(self.expected.token_ids)):
            logprob, token = logits.log_softmax(-1).max(-1)
            steps.append((int(token), float(logprob)))
            positions = self.checked.decode_positions(index, index + 1)
            logits = language.decode(cache, int(token), positions)
        return steps
