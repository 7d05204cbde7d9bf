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
from mmhandoff.adapters.shared.launch import ServerSettings, host_intake, refuse_revision
from mmhandoff.adapters.shared.rotary import RotaryTable
from mmhandoff.adapters.vllm import whole_runs
from mmhandoff.adapters.vllm.architectures import (
    architecture_of,
    refuse_misread_config,
    rotary_table_size,
    stock_takes_handoffs,
)
from mmhandoff.adapters.vllm.plugin import MISTRAL_WEIGHTS, PREFIX
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.model import ModelIdentity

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

    refuse_revision(given)
    folder = model_folder(os.fspath(model))
    architecture = _architecture_in(folder)
    settings = asdict(host_intake(intake, "vLLM"))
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
    if any(folder.glob(MISTRAL_WEIGHTS)):
        given = {"config_format": "hf", "tokenizer_mode": "hf", **given}
    return {
        "model": str(folder),
        "hf_overrides": overrides,
        "ec_transfer_config": connector,
        "worker_extension_cls": WORKER_EXTENSION,
        **given,
    }


def without_tower(model: str | os.PathLike[str], **given: Any) -> dict[str, Any]:
    """`engine_args` for an engine that gets no raw media, and so need not load the vision tower.

    The tower stays if `hf_overrides` names one of vLLM's own classes, which cannot do without it.
    """
    overrides, compilation = given.get("hf_overrides", {}), given.get("compilation_config")
    has_plugin = isinstance(overrides, Mapping) and all(
        name.startswith(PREFIX) for name in overrides.get("architectures", ())
    )
    options = (
        compilation if isinstance(compilation, Mapping) else getattr(compilation, "__dict__", {})
    )
    if has_plugin and not options.get("cudagraph_mm_encoder"):  # vLLM would refuse to start
        given.setdefault("language_model_only", True)
    return engine_args(model, **given)


def connector_settings(transfer_config: Any) -> ServerSettings:
    """Reads `ec_connector_extra_config`. It names an `encoder` only under vLLM's own server."""
    try:
        settings = ServerSettings(**transfer_config.ec_connector_extra_config)
    except TypeError as error:
        message = f"ec_connector_extra_config: {error}"
        raise InvalidRequestError("setting.invalid", message) from None
    for name in ("encoder", "allow_encoder", "compatible_digest"):
        if isinstance(getattr(settings, name), str):
            message = f"ec_connector_extra_config: {name} must be a list"
            raise InvalidRequestError("setting.invalid", message)
    return settings


@dataclass(frozen=True, kw_only=True)
class Target:
    """What `describe` found out about an engine. Only `model` is public."""

    model: ModelIdentity
    tokenizer: Tokenizer = field(repr=False)
    context_tokens: int
    max_item_rows: int
    # The longest input that is sure to be scheduled. None if vLLM may cut one between steps.
    max_input_tokens: int | None
    sliding_window: int | None
    has_connector: bool
    has_worker_extension: bool
    # An instance of vLLM's own model, with no weights. None if the engine runs the plug-in's.
    stock_model: Any = field(repr=False)

    @property
    def rotary_table(self) -> RotaryTable:
        size = rotary_table_size(self.model.name, self.model.family)
        return RotaryTable("vLLM", size, self.context_tokens)


def describe(vllm_config: Any) -> Target:
    """Refuse an engine that would answer a handoff wrongly, and read its model's identity."""
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.multimodal.encoder_budget import MultiModalBudget

    from mmhandoff.adapters.models.checkpoint import Checkpoint

    config, transfer = vllm_config.model_config, vllm_config.ec_transfer_config
    if not (folder := Path(config.model)).is_dir():
        message = f"the engine's model is {config.model!r}, but its identity is read from a folder"
        raise InvalidRequestError("setting.invalid", message)
    has_plugin = config.architecture == _architecture_in(folder)
    _refuse_unfit(config, has_plugin)
    _warn_of_gpu_settings(vllm_config, has_plugin)
    dtype = str(config.dtype).removeprefix("torch.")
    checkpoint = Checkpoint(config.model, folder, dtype)
    if config.uses_mrope != ((scheme := checkpoint.identity.position_scheme) == "mrope"):
        message = f"transformers gives this checkpoint {scheme} positions, and vLLM would not"
        raise InvalidRequestError("model.unsupported", message)
    whole_runs.refuse_unfit(vllm_config, checkpoint.identity)
    budget = MultiModalBudget(vllm_config, MULTIMODAL_REGISTRY, enable_cache=False)
    return Target(
        model=checkpoint.identity,
        tokenizer=checkpoint.tokenizer.backend_tokenizer,
        context_tokens=config.max_model_len,
        max_item_rows=budget.get_encoder_budget(),
        max_input_tokens=_max_input_tokens(vllm_config),
        sliding_window=config.get_sliding_window(),
        has_connector=bool(transfer) and transfer.ec_connector_module_path == CONNECTOR_MODULE,
        has_worker_extension=vllm_config.parallel_config.worker_extension_cls == WORKER_EXTENSION,
        stock_model=None if has_plugin else _without_weights(config),
    )


def _architecture_in(folder: Path) -> str:
    return architecture_of(json.loads((folder / "config.json").read_bytes()))


def _max_input_tokens(vllm_config: Any) -> int | None:
    scheduler, drafter = vllm_config.scheduler_config, vllm_config.speculative_config
    if not scheduler.disable_chunked_mm_input:
        return None
    kept = drafter.max_num_new_slots_for_drafting if drafter else 0
    caps = scheduler.max_num_scheduled_tokens, scheduler.long_prefill_token_threshold
    step = min([scheduler.max_num_batched_tokens - kept, *filter(None, caps)])
    # The step before an input ends early by a drafter's lookahead, and the next step must hold
    # those tokens as well as the input.
    return int(step - vllm_config.num_prefill_lookahead_tokens)


def _refuse_unfit(config: Any, has_plugin: bool) -> None:
    media, family = config.get_multimodal_config(), family_of(config.hf_config.model_type)
    if media.is_multimodal_pruning_enabled():
        raise InvalidRequestError(
            "engine.pruning_enabled",
            "vLLM's own video pruning is on, and it moves positions wherever a chunk ends inside "
            "a video; turn it off, and set video_pruning_rate in requests instead",
        )
    modality = "image" if "image" in family.modalities else family.modalities[0]
    if media.get_limit_per_prompt(modality) == 0:
        if not has_plugin:
            raise InvalidRequestError(
                "setting.invalid",
                f"limit_mm_per_prompt or language_model_only allows no {modality}; vLLM's own "
                "model then leaves out its tower, and with it the deepstack rows of a handoff",
            )
        if not media.is_mm_embeds_enabled(modality):
            raise InvalidRequestError(
                "setting.invalid",
                f"vLLM is set to take no {modality}, not even as embeddings, so it has no room "
                "for a handoff's rows; set enable_mm_embeds, and leave allow_embeds on",
            )
    refuse_misread_config(config.hf_config)
    if not (has_plugin or stock_takes_handoffs(config)):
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
    """A bare instance is enough, since `get_mrope_input_positions` reads only `self.config`."""
    kind, _ = config.registry.resolve_model_cls(config.architecture, config)
    model = kind.__new__(kind)
    vars(model)["config"] = config.hf_config
    return model
