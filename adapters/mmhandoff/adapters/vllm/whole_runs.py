"""Models such as Gemma 3, whose image tokens attend both ways: no step may begin or end in a run.

Each run is given to vLLM as one input. vLLM builds its attention mask from the inputs' ranges, and
`disable_chunked_mm_input` keeps each input in one step. scheduler.py keeps prefix hits out of runs.
"""

from __future__ import annotations

from typing import Any

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.model import ModelIdentity

_SCHEDULER = f"{__package__}.scheduler.WholeRunScheduler"


def configure(vllm_config: Any) -> None:
    if vllm_config.model_config.is_mm_prefix_lm:
        scheduler = vllm_config.scheduler_config
        scheduler.disable_chunked_mm_input = True
        scheduler.scheduler_cls = scheduler.scheduler_cls or _SCHEDULER


def refuse_unfit(vllm_config: Any, model: ModelIdentity) -> None:
    if vllm_config.model_config.is_mm_prefix_lm != bool(model.format.uncuttable):
        which = "does not" if model.format.uncuttable else "alone would"
        message = f"vLLM {which} attend both ways inside an image of {model.family!r}"
        raise InvalidRequestError("model.unsupported", message)
    if not model.format.uncuttable:
        return
    fact = f"{model.family!r} attends both ways inside an image"
    if backend := _causal_backend(vllm_config):
        message = f"{fact}, but vLLM's {backend} attention back end would attend only backwards"
        raise InvalidRequestError("model.unsupported", message)
    could_cut = {
        "another scheduler_cls": vllm_config.scheduler_config.scheduler_cls != _SCHEDULER,
        "a KV connector": vllm_config.kv_transfer_config is not None,
        "a drafter that reads several tokens ahead": vllm_config.num_prefill_lookahead_tokens > 1,
    }
    for setting, is_set in could_cut.items():
        if is_set:
            message = f"{fact}, and {setting} could begin a step there"
            raise InvalidRequestError("setting.invalid", message)


def _causal_backend(vllm_config: Any) -> str | None:
    """The attention back end that vLLM would choose, if that one can only attend backwards."""
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import get_attn_backend

    if current_platform.is_cuda_alike():  # there vLLM itself rules such a back end out
        return None
    config = vllm_config.model_config
    with set_current_vllm_config(vllm_config):
        backend = get_attn_backend(
            config.get_head_size(),
            config.dtype,
            vllm_config.cache_config.cache_dtype,
            use_mm_prefix=True,
        )
    return None if backend.supports_mm_prefix() else str(backend.get_name())
