"""The prefill service's sampling options as the engine's, which silently ignores those it lacks."""

from __future__ import annotations

import secrets
from collections.abc import Collection
from typing import Any

import torch
from packaging.version import Version
from transformers import GenerationConfig

from mmhandoff.adapters.models.checkpoint import Checkpoint
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.sampling import GREEDY_BELOW, Sampling, finite_penalty

# Earlier releases accept these options but ignore them, so only the version tells if they work.
_NEWER_OPTIONS = ("frequency_penalty", "presence_penalty", "repetition_penalty", "min_p")
_NEWER_OPTIONS_SINCE = Version("1.3.0rc25")


def offered(llm: Any) -> list[str]:
    import tensorrt_llm

    args, names = llm.args, ["stop_token_ids", "ignore_eos"]
    if args.guided_decoding_backend:
        names.append("response_format")
    # The other options need the engine's TorchSampler. Later releases have no `sampler_type`.
    if not args.speculative_config and getattr(args, "sampler_type", None) != "TRTLLMSampler":
        names += ["logit_bias", "min_tokens", "top_logprobs"]
        if Version(tensorrt_llm.__version__) >= _NEWER_OPTIONS_SINCE:
            names += _NEWER_OPTIONS
    return names


def sampling_params(sampling: Sampling, vocab_size: int, num_prompt_tokens: int) -> Any:
    """Stop strings are the service's to find. Values are kept within the engine's 32-bit types."""
    from tensorrt_llm import SamplingParams

    options: dict[str, Any] = {"temperature": 0.0}
    if sampling.temperature >= GREEDY_BELOW:
        options = {
            "temperature": min(sampling.temperature, 1e30),
            "top_p": max(sampling.top_p, 1e-30),
            "top_k": min(sampling.top_k, vocab_size),
            "min_p": sampling.min_p or None,
            # The engine's seeds are unsigned, and its default is always the same one.
            "seed": secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**64,
        }
    if sampling.repetition_penalty != 1:
        options["repetition_penalty"] = finite_penalty(sampling.repetition_penalty)
    if sampling.frequency_penalty or sampling.presence_penalty:
        options["frequency_penalty"] = sampling.frequency_penalty
        options["presence_penalty"] = sampling.presence_penalty
        options["prompt_ignore_length"] = num_prompt_tokens  # or these two would count the prompt
    if biases := sampling.logit_bias:
        options["embedding_bias"] = dense = torch.zeros(vocab_size, dtype=torch.float32)
        dense[list(biases)] = torch.tensor(list(biases.values()), dtype=torch.float32)
    if sampling.json_schema:
        options["guided_decoding"] = _guided(sampling)
    return SamplingParams(
        max_tokens=sampling.max_tokens,
        min_tokens=sampling.min_tokens or None,
        stop_token_ids=list(sampling.stop_token_ids) or None,
        ignore_eos=_never_stops(sampling),
        logprobs=sampling.top_logprobs,
        detokenize=False,
        include_stop_str_in_output=True,  # or a model's second end token would be cut off
        **options,
    )


def end_ids(checkpoint: Checkpoint) -> set[int]:
    """The tokenizer's end-of-sequence token and the checkpoint's, as the engine finds them."""
    stated = None
    if (checkpoint.folder / "generation_config.json").is_file():
        stated = GenerationConfig.from_pretrained(checkpoint.folder).eos_token_id
    found = [checkpoint.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
    return {each for each in found if each is not None}


def ends_answer(sampling: Sampling, ends: Collection[int], token_id: int, index: int) -> bool:
    """Whether this token ends the answer.

    The engine may generate past a stop token, or report "length" if it was the last token allowed.
    """
    is_stop = token_id in sampling.stop_token_ids or (token_id in ends and not sampling.ignore_eos)
    return is_stop and index >= sampling.min_tokens


def _never_stops(sampling: Sampling) -> bool:
    """Whether to set the engine's `ignore_eos`, and leave `ends_answer` to find the end.

    That flag turns off stop tokens too. `min_tokens` also needs it, since the engine would suppress
    only the first of a model's end-of-sequence tokens.
    """
    return bool(sampling.ignore_eos or sampling.min_tokens) and not sampling.json_schema


def _guided(sampling: Sampling) -> Any:
    from tensorrt_llm.sampling_params import GuidedDecodingParams

    if sampling.min_tokens:  # a complete value would leave no legal token, and crash the worker
        message = "on TensorRT-LLM, min_tokens cannot be used with response_format"
        raise InvalidRequestError("sampling.invalid", message, "min_tokens")
    return GuidedDecodingParams(json=sampling.json_schema)
