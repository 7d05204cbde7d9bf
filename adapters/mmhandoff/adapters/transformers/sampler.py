"""From logits to a token, under one answer's options. Every method blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from mmhandoff.adapters.interface import Step
from mmhandoff.adapters.shared.sampling import require_finite
from mmhandoff.adapters.transformers.grammar import Grammar
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.sampling import GREEDY_BELOW, Sampling

_HUGE = 1e30  # still finite in float32 when it is divided by the lowest temperature


class Sampler:
    """Draws tokens as transformers' `generate` does, but from each request's own generator."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        end_ids: Collection[int],
        grammar: Grammar | None,
    ) -> None:
        self._sampling = sampling
        self._grammar = grammar
        self._in_prompt = set(map(int, prompt)) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()  # of the answer's tokens
        self._barred_early = torch.tensor([*end_ids, *sampling.stop_token_ids], dtype=torch.long)
        # Nothing can follow a whole JSON value, so a schema outranks `ignore_eos`.
        heeded = () if sampling.ignore_eos and not grammar else end_ids
        self._end_ids = {*heeded, *sampling.stop_token_ids}
        self._generator = torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed)

    def draw(self, logits: torch.Tensor, cached_tokens: int) -> Step:
        """From `[vocabulary]` logits. The log-probabilities are those before any option."""
        logits = logits.float().cpu()
        require_finite(float(logits.abs().max()))  # one NaN makes the maximum NaN
        token = self._choose(self._mask(self._adjust(logits.clone())))
        self._counts[token] += 1
        is_end = token in self._end_ids
        if self._grammar and not is_end:
            self._grammar.advance(token)
        logprobs = logits.log_softmax(-1)
        top: tuple[tuple[int, float], ...] = ()
        if self._sampling.top_logprobs:
            values, ids = logprobs.topk(self._sampling.top_logprobs)
            top = tuple(zip(ids.tolist(), values.tolist(), strict=True))
        return Step(token, float(logprobs[token]), is_end, cached_tokens, top_logprobs=top)

    def _adjust(self, scores: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        if bias := sampling.logit_bias:
            scores[list(bias)] += torch.tensor(list(bias.values()))
        if sampling.repetition_penalty != 1:
            seen = torch.tensor([[*self._in_prompt, *self._counts]])
            penalise = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
            scores = penalise(seen, scores[None])[0].nan_to_num().clamp(-_HUGE, _HUGE)
        if self._counts and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(list(self._counts.values()))
            penalties = sampling.frequency_penalty * counts + sampling.presence_penalty
            scores[list(self._counts)] -= penalties
        return scores

    def _mask(self, scores: torch.Tensor) -> torch.Tensor:
        if self._grammar:
            scores[~self._grammar.allowed()[: len(scores)]] = -torch.inf
        if self._counts.total() >= self._sampling.min_tokens:
            return scores
        longer = scores.index_fill(0, self._barred_early, -torch.inf)
        if longer.isfinite().any():
            return longer
        if self._grammar:  # the schema allows only an end token, and outranks `min_tokens`
            return scores
        message = "min_tokens cannot be reached, since stop_token_ids holds every token"
        raise InvalidRequestError("sampling.invalid", message, "min_tokens")

    def _choose(self, scores: torch.Tensor) -> int:
        sampling = self._sampling
        if sampling.temperature < GREEDY_BELOW:
            return int(scores.argmax())
        scores = scores[None] / min(sampling.temperature, _HUGE)
        if sampling.top_k:
            scores = TopKLogitsWarper(sampling.top_k)(None, scores)
        if sampling.top_p < 1:
            scores = TopPLogitsWarper(sampling.top_p)(None, scores)
        if sampling.min_p:
            scores = MinPLogitsWarper(sampling.min_p)(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
