"""The prefill service's sampling options as vLLM's, and vLLM's outputs as steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mmhandoff.adapters.interface import Step
from mmhandoff.adapters.shared.sampling import bad_schema, require_finite
from mmhandoff.core import features
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.sampling import GREEDY_BELOW, Sampling, finite_penalty, likeliest

_MAX_BARRED = 128  # stop tokens that `min_tokens` can suppress; more would crash the worker


def offered(vllm_config: Any) -> list[str]:
    has_top = vllm_config.model_config.max_logprobs != 0
    return [name for name in features.OF_ENGINES if has_top or name != "top_logprobs"]


def sampling_params(llm: Any, sampling: Sampling) -> Any:
    """Blocks while vLLM checks a schema. The service itself decodes text and finds stop strings."""
    from vllm import SamplingParams
    from vllm.exceptions import VLLMClientError
    from vllm.sampling_params import RequestOutputKind

    try:
        params = SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=0 if sampling.temperature < GREEDY_BELOW else sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            seed=None if sampling.seed is None else sampling.seed % 2**63,  # to vLLM, -1 is none
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            repetition_penalty=finite_penalty(sampling.repetition_penalty),
            logit_bias=dict(sampling.logit_bias) or None,
            stop_token_ids=list(sampling.stop_token_ids),
            # No token may follow a complete JSON value, so the answer must be allowed to end.
            ignore_eos=sampling.ignore_eos and not sampling.json_schema,
            min_tokens=sampling.min_tokens,
            logprobs=sampling.top_logprobs,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        _verify(llm, params)
    except (VLLMClientError, ValueError) as error:
        raise InvalidRequestError("sampling.invalid", f"vLLM: {error}") from None
    if sampling.min_tokens:
        _require_few_barred(llm, params)
    if sampling.json_schema:
        _add_schema(llm, params, sampling.json_schema)
    return params


def steps(output: Any, num_top: int) -> Iterator[Step]:
    (new,) = output.outputs
    for number, (token_id, entries) in enumerate(zip(new.token_ids, new.logprobs, strict=True), 1):
        require_finite(logprob := entries[token_id].logprob)
        top = likeliest({id: each.logprob for id, each in entries.items()}, num_top)
        is_end = new.finish_reason == "stop" and number == len(new.token_ids)
        yield Step(token_id, logprob, is_end, output.num_cached_tokens or 0, top_logprobs=top)


def _verify(llm: Any, params: Any) -> None:
    """vLLM checks these on submission too, but with an error that looks like any other refusal."""
    config = llm.vllm_config
    structured, tokenizer = config.structured_outputs_config, llm.input_processor.tokenizer
    params.verify(config.model_config, config.speculative_config, structured, tokenizer)


def _require_few_barred(llm: Any, params: Any) -> None:
    whole = params.clone()
    whole.update_from_generation_config(
        llm.input_processor.generation_config_fields, llm.renderer.get_eos_token_id()
    )
    if (count := len(whole.all_stop_token_ids)) > _MAX_BARRED:
        message = (
            f"with min_tokens, vLLM takes {_MAX_BARRED} stop and end-of-sequence tokens in all, "
            f"not {count}"
        )
        raise InvalidRequestError("sampling.invalid", message, "stop_token_ids")


def _add_schema(llm: Any, params: Any, schema: str) -> None:
    from vllm.sampling_params import StructuredOutputsParams

    params.structured_outputs = StructuredOutputsParams(json=schema)
    try:
        _verify(llm, params)
    except Exception as error:  # each grammar library has errors of its own
        raise bad_schema("vLLM", error) from None
