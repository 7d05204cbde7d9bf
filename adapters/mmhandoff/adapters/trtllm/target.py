"""An `LLM` or a `MultimodalEncoder`: its start, its model, what it can take, and its failures."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import transformers

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.models.checkpoint import Checkpoint, first_line
from mmhandoff.adapters.shared.launch import output_to_stderr
from mmhandoff.adapters.trtllm import handles, models, state
from mmhandoff.core.errors import (
    InternalError,
    InvalidHandoffError,
    InvalidRequestError,
    LimitExceededError,
    MMHandoffError,
    UnavailableError,
)

# The model's identity is read from --model, and these would make the engine differ from it.
_RESERVED = {"model", "tokenizer", "custom_tokenizer", "skip_tokenizer_init", "dtype"}
_PROBE_TOKENS = 1024

_checkpoints: WeakKeyDictionary[Any, Checkpoint] = WeakKeyDictionary()


def checkpoint_of(engine: Any) -> Checkpoint:
    """The first call for an engine hashes its vision weights."""
    if engine not in _checkpoints:
        _require_supported()
        # `args.model` may be a hub name, whose files depend on a revision.
        folder = Path(engine._hf_model_dir)
        verbosity = transformers.logging.get_verbosity()  # this process is the caller's
        try:
            _checkpoints[engine] = models.open_checkpoint(str(engine.args.model), folder)
        finally:
            transformers.logging.set_verbosity(verbosity)
    return _checkpoints[engine]


def start(kind: str, backend: Backend) -> Any:
    """Starts the engine's class of that name: "LLM" or "MultimodalEncoder"."""
    if reserved := sorted(_RESERVED & backend.engine_args.keys()):
        raise _invalid(f"--engine-args may not set {reserved}, which come from --model")
    if backend.device not in ("auto", "cuda"):
        raise _invalid(f"device is {backend.device!r}; give TensorRT-LLM CUDA_VISIBLE_DEVICES")
    with output_to_stderr():
        _require_supported()
        checkpoint = models.open_checkpoint(backend.name, backend.folder)
        if kind == "LLM":
            needs_tower = models.SPLITS[checkpoint.identity.family].needs_tower
            os.environ[models.NO_TOWER] = "0" if needs_tower else "1"
        else:
            models.require_encoder(checkpoint.identity)
        if backend.dtype not in ("auto", saved := checkpoint.identity.dtype):
            raise _invalid(f"dtype is {backend.dtype!r}, but TensorRT-LLM runs this in {saved!r}")
        make = getattr(sys.modules["tensorrt_llm"], kind)
        try:
            engine = make(model=str(backend.folder), **backend.engine_args)
        except (TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:500]
            raise _invalid(f"TensorRT-LLM refuses its arguments: {reason}") from None
        except RuntimeError as error:
            message = f"TensorRT-LLM cannot load {backend.name!r}: {first_line(error)}"
            raise InvalidRequestError("model.unloadable", message) from None
    _checkpoints[engine] = checkpoint
    return engine


def require_context(engine: Any, num_tokens: int) -> None:
    """Refuses a long prompt here. The worker would do so without freeing the request's handles."""
    if num_tokens >= (most := context_tokens(engine)):
        message = f"the prompt has {num_tokens} tokens, which leaves none of the engine's {most}"
        raise LimitExceededError("limit.prompt_tokens", message, "token_ids")


def require_room(llm: Any, num_tokens: int) -> None:
    require_context(llm, num_tokens)
    args = llm.args
    if not args.enable_chunked_prefill and num_tokens > (args.max_num_tokens or num_tokens):
        raise LimitExceededError(
            "limit.engine_tokens",
            f"the prompt has {num_tokens} tokens, but the engine's max_num_tokens is "
            f"{args.max_num_tokens}; raise it, or set enable_chunked_prefill",
            "token_ids",
        )


def require_transceiver(llm: Any) -> None:
    if not getattr(llm.args.cache_transceiver_config, "backend", None):
        raise _invalid("a separate decode worker needs a backend in cache_transceiver_config")


def require_own_process(encoder: Any) -> None:
    from tensorrt_llm.executor.base_worker import BaseWorker

    if isinstance(encoder._executor, BaseWorker):
        raise _invalid(
            "the encoder's worker is in this process, which cannot open its own CUDA handles; "
            "unset TLLM_WORKER_USE_SINGLE_PROCESS"
        )


def reuses_prefixes(llm: Any) -> bool:
    """Whether the engine really reuses KV blocks.

    For a model with recurrent layers, the worker may turn reuse off and report nothing. So such a
    model is given one prompt twice, to see whether the second is a hit.
    """
    from tensorrt_llm import SamplingParams

    checkpoint, is_on = checkpoint_of(llm), bool(llm.args.kv_cache_config.enable_block_reuse)
    layers = getattr(checkpoint.text_config, "layer_types", None) or ()
    if not (is_on and "linear_attention" in layers):
        return is_on
    length = min(_PROBE_TOKENS, context_tokens(llm) - 1, llm.args.max_num_tokens or _PROBE_TOKENS)
    prompt = {"prompt_token_ids": checkpoint.tokenizer.encode("a")[-1:] * length}
    salt = secrets.token_hex()
    with typed_errors(llm):
        for _ in range(2):
            output = llm.generate_async(prompt, SamplingParams(max_tokens=1), cache_salt=salt)
            output.result()
    return bool(output.cached_tokens)


def context_tokens(engine: Any) -> int:
    most = checkpoint_of(engine).context_tokens
    return int(min(most, engine.args.max_seq_len or most))


@contextmanager
def typed_errors(engine: Any) -> Iterator[None]:
    try:
        yield
    except MMHandoffError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {first_line(error)}"
        if not engine._check_health():
            raise UnavailableError("engine.dead", f"TensorRT-LLM has stopped ({reason})") from error
        raise InternalError(
            "engine.request_failed", f"TensorRT-LLM failed with {reason}"
        ) from error


def _invalid(message: str) -> InvalidRequestError:
    return InvalidRequestError("setting.invalid", message)


def _require_supported() -> None:
    """The installed release is judged by its features, not by its number."""
    import tensorrt_llm
    from tensorrt_llm.inputs.multimodal import MultimodalInput
    from tensorrt_llm.llmapi import llm

    has_runs = _has_field(MultimodalInput, "multimodal_run_positions")
    if not (has_runs and hasattr(llm, "PreprocessedInputs")):
        raise InvalidHandoffError(
            "engine.unsupported",
            f"TensorRT-LLM {tensorrt_llm.__version__} cannot be given a prompt whose video has "
            "several runs of pads; install 1.3.0rc25 or later",
        )
    params = tensorrt_llm.DisaggregatedParams
    if lacking := [
        name for name in (*handles.FIELDS, *state.FIELDS) if not _has_field(params, name)
    ]:
        raise InvalidHandoffError(
            "engine.unsupported",
            f"the DisaggregatedParams of TensorRT-LLM {tensorrt_llm.__version__} lacks "
            f"{', '.join(lacking)}; install a release from 1.3.0rc25 to 1.4.0rc4",
        )


def has_layout_field() -> bool:
    """Without it, the engine's own handoff rebuilds the prompt, and loses a video's timestamps."""
    from tensorrt_llm import DisaggregatedParams

    return _has_field(DisaggregatedParams, "multimodal_input_layout")


def _has_field(kind: type, name: str) -> bool:
    return any(field.name == name for field in fields(kind))
