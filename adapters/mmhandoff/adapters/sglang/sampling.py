"""The prefill service's sampling options as SGLang's, and SGLang's outputs as steps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from mmhandoff.adapters.interface import Step
from mmhandoff.adapters.shared.sampling import require_finite
from mmhandoff.core import features
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.sampling import GREEDY_BELOW, Sampling, finite_penalty, likeliest


def offered(llm: Any) -> list[str]:
    has_grammars = llm.tokenizer_manager.config_value("grammar_backend") != "none"
    return [name for name in features.OF_ENGINES if has_grammars or name != "response_format"]


def sampling_params(llm: Any, sampling: Sampling) -> dict[str, Any]:
    """Values are kept within float32. The service itself decodes text and finds stop strings."""
    from sglang.srt.sampling.sampling_params import SamplingParams

    manager, has_schema = llm.tokenizer_manager, bool(sampling.json_schema)
    is_greedy = sampling.temperature < GREEDY_BELOW
    is_seeded = sampling.seed is not None and not is_greedy
    if is_seeded and not _honours_seeds(manager):
        message = "with speculative decoding, SGLang needs enable_deterministic_inference for seeds"
        raise InvalidRequestError("sampling.invalid", message, "seed")
    params = {
        "max_new_tokens": sampling.max_tokens,
        "temperature": 0.0 if is_greedy else min(sampling.temperature, 1e30),
        "top_p": max(sampling.top_p, 1e-30),
        "top_k": sampling.top_k or -1,
        "min_p": sampling.min_p,
        "sampling_seed": sampling.seed,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": finite_penalty(sampling.repetition_penalty),
        "logit_bias": {str(id): bias for id, bias in sampling.logit_bias.items()} or None,
        "stop_token_ids": list(sampling.stop_token_ids),
        # No token may follow a complete JSON value, so the answer must be allowed to end.
        "ignore_eos": sampling.ignore_eos and not has_schema,
        "min_new_tokens": 0 if has_schema else sampling.min_tokens,
        "json_schema": sampling.json_schema or None,
    }
    try:  # SGLang checks on submission too, but with an error that looks like any other refusal
        SamplingParams(**params).verify(manager.model_config.vocab_size)
    except ValueError as error:
        raise InvalidRequestError("sampling.invalid", f"SGLang: {error}") from None
    return params


def steps(output: Mapping[str, Any], sampling: Sampling) -> Iterator[Step]:
    """The new tokens in one output of an incremental stream."""
    info = output["meta_info"]
    chosen, finish = info["output_token_logprobs"], info["finish_reason"] or {}
    tops = info["output_top_logprobs"] if sampling.top_logprobs else [()] * len(chosen)
    for number, ((logprob, token_id, _), top) in enumerate(zip(chosen, tops, strict=True), 1):
        require_finite(_unclamped(logprob))
        is_end = finish.get("type") == "stop" and number == len(chosen)
        is_end |= token_id in sampling.stop_token_ids  # SGLang's `ignore_eos` ignores these too
        entries = likeliest({id: _unclamped(each) for each, id, _ in top}, sampling.top_logprobs)
        yield Step(token_id, logprob, is_end, info["cached_tokens"], top_logprobs=entries)


def _unclamped(logprob: float) -> float:
    """SGLang reports the lowest float32, and not -inf, for a token that is ruled out."""
    return -math.inf if logprob < -3e38 else logprob


def _honours_seeds(manager: Any) -> bool:
    is_speculative = manager.config_value("speculative_algorithm")
    return not is_speculative or bool(manager.config_value("enable_deterministic_inference"))
