"""The built-in engine. It sees a prompt only through windows, and it does not batch."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import count
from typing import Any, TypeVar

import torch

from mmhandoff.adapters.interface import Backend, DeviceRowSource, RowSource, Step
from mmhandoff.adapters.transformers.device import watching
from mmhandoff.adapters.transformers.grammar import Grammar, index_tokens
from mmhandoff.adapters.transformers.language import Cache, Inputs, LanguageModel
from mmhandoff.adapters.transformers.prefix_cache import PrefixCache
from mmhandoff.adapters.transformers.sampler import Sampler
from mmhandoff.adapters.transformers.weights import load_half, open_checkpoint
from mmhandoff.core import features, shapes
from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.sampling import Sampling
from mmhandoff.core.window import Window
from mmhandoff.transport.threads import finish_or_drop

T = TypeVar("T")


class TransformersEngine:
    reads_device_rows = True
    layout_features = shapes.FEATURES

    def __init__(self, backend: Backend) -> None:
        checkpoint = open_checkpoint(backend)
        if "longrope" in str(getattr(checkpoint.text_config, "rope_parameters", "")):
            raise InvalidRequestError(
                "model.unsupported",
                "transformers chooses longrope's frequencies by the length of each chunk, so the "
                "built-in engine would answer a long prompt wrongly",
            )
        model = load_half(backend, checkpoint, vision=False)
        self.model = checkpoint.identity
        self.context_tokens = checkpoint.context_tokens
        self.tokenizer = checkpoint.tokenizer.backend_tokenizer
        self._device = model.device
        self._language = LanguageModel(checkpoint, model, backend.prefix_cache_bytes > 0)
        self.prefix_reuse = self._language.reuses_prefixes
        self._prefixes = PrefixCache(backend.prefix_cache_bytes)
        self.chunk_tokens = backend.chunk_tokens
        # A request queues one step at a time here, so requests take turns chunk by chunk.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._compiler = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        self.sampling_features = set(features.OF_ENGINES)
        if end_ids := self._language.end_ids:
            with checkpoint.load_errors():
                tokens = index_tokens(self.tokenizer, self.model.format.vocab_size, end_ids)
            self._compiled = lru_cache(4)(partial(Grammar, tokens))  # `n` answers share a schema
        else:  # with no end token, the model could not stop after the JSON
            self.sampling_features.remove("response_format")

    async def generate(
        self, checked: CheckedHandoff, rows: RowSource, sampling: Sampling
    ) -> AsyncGenerator[Step, None]:
        language, grammar = self._language, None
        if schema := sampling.json_schema:  # first, so that a refusal costs no prefill
            loop = asyncio.get_running_loop()
            grammar = await loop.run_in_executor(
                self._compiler, lambda: self._compiled(schema).fork()
            )
        sampler = Sampler(sampling, checked.handoff.token_ids, language.end_ids, grammar)
        keys, cache, cached_tokens = await self._run(self._begin, checked)
        for window in self._windows(checked, cached_tokens):
            inputs = await self._inputs(rows, window)
            logits = await self._run(language.prefill, cache, window, inputs)

        def first_step() -> Step:
            if keys:
                self._prefixes.add(keys, language.states(cache))
            return sampler.draw(logits, cached_tokens)

        def step_after(token_id: int, index: int) -> Step:
            positions = checked.decode_positions(index, index + 1)
            return sampler.draw(language.decode(cache, token_id, positions), cached_tokens)

        step = await self._run(first_step)
        for index in count(checked.num_tokens):
            yield step
            step = await self._run(step_after, step.token_id, index)

    def _windows(self, checked: CheckedHandoff, start: int) -> Iterator[Window]:
        """A chunk stops short of an uncuttable run that it would cut, or else takes it whole."""
        while start < checked.num_tokens:
            before, after = checked.nearest_cuts(min(start + self.chunk_tokens, checked.num_tokens))
            yield checked.window(start, start := before if before > start else after)

    async def _inputs(self, source: RowSource, window: Window) -> Inputs:
        if isinstance(source, DeviceRowSource) and source.is_on_device:
            rows = await self._run(self._language.room_for_rows, window)
            await source.copy_to(window, rows.data_ptr())
            return await self._run(self._language.place, window, rows)
        lent = await source.read(window)
        placing = self._thread.submit(self._infer, self._language.place, window, lent)
        inputs = await finish_or_drop(placing)
        source.verify()
        return inputs

    def _begin(self, checked: CheckedHandoff) -> tuple[list[bytes], Cache, int]:
        keys = checked.block_keys(1) if self.prefix_reuse else []
        states = self._prefixes.find(keys[:-1])  # the last token must run, for its logits
        hit, _ = checked.nearest_cuts(states[0].shape[-2] if states else 0)
        kept = [state[..., :hit, :] for state in states if hit]
        return keys, self._language.new_cache(kept), hit

    async def _run(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._infer, work, *args))

    def _infer(self, work: Callable[..., T], *args: Any) -> T:
        with torch.inference_mode(), watching(self._device):
            return work(*args)
