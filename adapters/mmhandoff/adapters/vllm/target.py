"""One vLLM engine: the arguments that fit it for handoffs, and what it can then be given."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmhandoff.adapters.models.families import family_of
from mmhandoff.adapters.vllm.plugin import ARCHITECTURES, architecture_of
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.model import ModelIdentity
from mmhandoff.transport.intake import IntakeSettings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

CONNECTOR_MODULE = f"{__package__}.connector"
WORKER_EXTENSION = f"{CONNECTOR_MODULE}.WorkerExtension"

_log = logging.getLogger("mmhandoff.vllm")


def engine_args(
    model: str | os.PathLike[str], *, intake: Mapping[str, Any] | None = None, **given: Any
) -> dict[str, Any]:
    """Keyword arguments for `AsyncEngineArgs` or `LLM`. Those in `given` win.

    `model` is a folder or a hub name. `intake` says how workers fetch rows: its keys are prefill
    flags, such as `allow_encoder` and `tls_ca`. `language_model_only=True` leaves out the vision
    tower, and vLLM then refuses raw media.
    """
    from vllm.config import ECTransferConfig

    from mmhandoff.adapters.models.hub import model_folder

    if given.get("revision"):
        message = "revision would be ignored; download that revision, and give its folder"
        raise InvalidRequestError("setting.invalid", message)
    folder = model_folder(os.fspath(model))
    architecture = architecture_of(json.loads((folder / "config.json").read_bytes())["model_type"])
    try:
        settings = asdict(IntakeSettings(**intake or {}))
    except TypeError as error:
        raise InvalidRequestError("setting.invalid", f"intake: {error}") from None
    if settings["gpu"] is not None:
        message = "the vLLM adapter takes rows in host memory, so it cannot use CUDA IPC"
        raise InvalidRequestError("setting.invalid", message)
    overrides = given.pop("hf_overrides", {})
    if isinstance(overrides, Mapping):
        overrides = {"architectures": [architecture], **overrides}
    connector = given.pop(
        "ec_transfer_config",
        {
            "ec_connector": "HandoffConnector",
            "ec_connector_module_path": CONNECTOR_MODULE,
            "ec_role": "ec_consumer",
            "ec_connector_extra_config": settings,
        },
    )
    if isinstance(connector, Mapping):
        connector = ECTransferConfig(**connector)
    if given.get("language_model_only"):
        given["enable_mm_embeds"] = True  # or vLLM would have no encoder cache to hold rows
    return {
        "model": str(folder),
        "hf_overrides": overrides,
        "ec_transfer_config": connector,
        "worker_extension_cls": WORKER_EXTENSION,
        **given,
    }


def without_tower(model: str | os.PathLike[str], **given: Any) -> dict[str, Any]:
    """`engine_args` for an engine that gets no raw media. vLLM's own models keep their tower."""
    overrides, compilation = given.get("hf_overrides", {}), given.get("compilation_config")
    has_plugin = isinstance(overrides, Mapping) and all(
        name in ARCHITECTURES.values() for name in overrides.get("architectures", ())
    )
    options = (
        compilation if isinstance(compilation, Mapping) else getattr(compilation, "__dict__", {})
    )
    if has_plugin and not options.get("cudagraph_mm_encoder"):  # vLLM would refuse to start
        given.setdefault("language_model_only", True)
    return engine_args(model, **given)


@dataclass(frozen=True, kw_only=True)
class Target:
    """It comes from `describe`. Only `model` is public."""

    model: ModelIdentity
    tokenizer: Tokenizer = field(repr=False)
    context_tokens: int
    max_item_rows: int
    has_connector: bool
    has_worker_extension: bool
    # An instance of vLLM's own model, with no weights. None if the engine runs the plug-in's.
    stock_model: Any = field(repr=False)


def describe(vllm_config: Any) -> Target:
    """Refuse an engine that would answer a handoff wrongly, and read its model's identity."""
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.multimodal.encoder_budget import MultiModalBudget

    from mmhandoff.adapters.models.checkpoint import Checkpoint

    config, transfer = vllm_config.model_config, vllm_config.ec_transfer_config
    has_plugin = config.architecture == architecture_of(config.hf_config.model_type)
    _refuse_unfit(config, has_plugin)
    _warn_of_gpu_settings(vllm_config, has_plugin)
    dtype = str(config.dtype).removeprefix("torch.")
    checkpoint = Checkpoint(config.model, Path(config.model), dtype)
    budget = MultiModalBudget(vllm_config, MULTIMODAL_REGISTRY, enable_cache=False)
    return Target(
        model=checkpoint.identity,
        tokenizer=checkpoint.tokenizer.backend_tokenizer,
        context_tokens=config.max_model_len,
        max_item_rows=budget.get_encoder_budget(),
        has_connector=bool(transfer) and transfer.ec_connector_module_path == CONNECTOR_MODULE,
        has_worker_extension=vllm_config.parallel_config.worker_extension_cls == WORKER_EXTENSION,
        stock_model=None if has_plugin else _without_weights(config),
    )


def _refuse_unfit(config: Any, has_plugin: bool) -> None:
    if not Path(config.model).is_dir():
        message = f"the engine's model is {config.model!r}, but its identity is read from a folder"
        raise InvalidRequestError("setting.invalid", message)
    media = config.get_multimodal_config()
    if media.is_multimodal_pruning_enabled():
        raise InvalidRequestError(
            "engine.pruning_enabled",
            "vLLM's own video pruning is on, and it moves positions wherever a chunk ends inside "
            "a video; turn it off, and set video_pruning_rate in requests instead",
        )
    if media.get_limit_per_prompt("image") == 0:
        if not has_plugin:
            raise InvalidRequestError(
                "setting.invalid",
                "limit_mm_per_prompt or language_model_only allows no images; vLLM's own model "
                "then leaves out its vision tower, and with it the deepstack rows of a handoff",
            )
        if not media.is_mm_embeds_enabled("image"):
            raise InvalidRequestError(
                "setting.invalid",
                "vLLM is set to take neither images nor their embeddings, so it has no room for "
                "a handoff's rows; set enable_mm_embeds, and leave allow_embeds on",
            )
    interleaves = family_of(config.hf_config.model_type).interleaves_mrope
    if interleaves and not config.hf_text_config.rope_parameters.get("mrope_interleaved"):
        raise InvalidRequestError(
            "model.unsupported",
            'the rope parameters in config.json lack "mrope_interleaved": true; transformers '
            "assumes it for this family, but vLLM would rotate by other axes",
        )
    if not (has_plugin or config.uses_mrope):
        raise InvalidRequestError(
            "model.unsupported",
            f"{config.architecture} takes handoffs only through the model plug-in",
        )


def _warn_of_gpu_settings(vllm_config: Any, has_plugin: bool) -> None:
    cache = vllm_config.cache_config
    is_bounded = cache.gpu_memory_utilization or cache.kv_cache_memory_bytes
    if vllm_config.device_config.device_type != "cpu" and not is_bounded:
        _log.warning(
            "gpu_memory_utilization is not set, so vLLM will take nearly all of each GPU's "
            "memory; if an encoder shares one, set it to leave room, for instance to 0.7"
        )
    if has_plugin and vllm_config.compilation_config.cudagraph_mm_encoder:
        _log.warning(
            "cudagraph_mm_encoder has no effect with mmhandoff's model plug-in, since vLLM would "
            "send a handoff's rows to the vision tower's graph; it also keeps that tower loaded"
        )


def _without_weights(config: Any) -> Any:
    """`get_mrope_input_positions` is a method, but it reads nothing except `self.config`."""
    kind, _ = config.registry.resolve_model_cls(config.architecture, config)
    model = kind.__new__(kind)
    vars(model)["config"] = config.hf_config
    return model
