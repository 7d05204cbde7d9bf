"""One SGLang engine: the arguments that fit it for handoffs, and what it can then be given."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from mmhandoff.adapters.shared.launch import (
    flag_of,
    host_intake,
    refuse_revision,
    require_interleaved,
    unfit,
)
from mmhandoff.adapters.shared.rotary import RotaryTable
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.transport.intake import Intake, IntakeSettings, encoder_channels, open_intake

# tests/sglang/test_types.py holds each of these to transformers.
PROVEN = ("qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_vl", "qwen3_vl_moe")

_PROCESSORS_VARIABLE = "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE"
_PROCESSORS = f"{__package__}.processors"
_OWN_SPLIT = "it belongs to SGLang's own encoder split"
# The arguments under which SGLang would ignore a handoff's rows or positions, or refuse them.
_UNFIT = {
    "language_model_only": "SGLang then takes no rows, and has no mRoPE",
    "language_only": _OWN_SPLIT,
    "encoder_only": _OWN_SPLIT,
    "enable_token_space_processor": "SGLang then loads no processor from another package",
    "rl_on_policy_target": "SGLang then gives media the positions of text",
    "is_embedding": "a handoff is a prompt to answer",
}
# Without this argument, a batch that has both a handoff and raw media crashes the scheduler.
_SPLITS_BATCHES = "enable_adaptive_dispatch_to_encoder"


def engine_args(model: str | os.PathLike[str], **given: Any) -> dict[str, Any]:
    """Keyword arguments for `sglang.Engine`, with those in `given`.

    `model` is a folder or a hub name. This sets SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE, since no
    argument can name a processor.
    """
    from mmhandoff.adapters.models.hub import model_folder

    refuse_revision(given)
    _refuse_unfit(given.get)
    if "model_path" in given:
        raise InvalidRequestError("setting.invalid", "name the model once, not in model_path too")
    folder = model_folder(os.fspath(model))
    _require_proven(json.loads((folder / "config.json").read_bytes()).get("model_type"))
    if (os.environ.get(_PROCESSORS_VARIABLE) or _PROCESSORS) != _PROCESSORS:
        raise unfit(_PROCESSORS_VARIABLE, "SGLang loads one such package, and the handoff needs it")
    os.environ[_PROCESSORS_VARIABLE] = _PROCESSORS
    return {**given, "model_path": str(folder), _SPLITS_BATCHES: True}


def describe(engine: Any, *, intake: Mapping[str, Any] | None = None) -> Target:
    """Refuse an engine that would answer a handoff wrongly, and read its model's identity.

    `intake` says how rows are fetched: its keys are prefill flags, such as `allow_encoder`.
    """
    settings = host_intake(intake, "SGLang")
    encoder_channels(settings)  # what the first fetch would refuse
    return Target(engine.tokenizer_manager, settings)


class Target:
    """What `describe` found out about an engine. Only `model` is public."""

    def __init__(self, manager: Any, settings: IntakeSettings) -> None:
        from mmhandoff.adapters.models.checkpoint import Checkpoint

        config = manager.model_config
        _refuse_unfit(manager.config_value)
        _require_proven(config.hf_config.model_type)
        has_processor = type(manager.mm_processor).__module__.startswith(_PROCESSORS)
        folder = Path(config.model_path)
        if not (has_processor and manager.config_value(_SPLITS_BATCHES) and folder.is_dir()):
            raise InvalidRequestError(
                "setting.invalid",
                "this engine cannot take handoffs; start it with engine_args(), with "
                "SGLang's own model, and with multimodal input left on",
            )
        dtype = str(config.dtype).removeprefix("torch.")
        checkpoint = Checkpoint(config.model_path, folder, dtype)
        require_interleaved(checkpoint.config, "SGLang")
        self.model = checkpoint.identity
        self.tokenizer = checkpoint.tokenizer.backend_tokenizer
        self._trained_positions = checkpoint.context_tokens
        self._manager, self._settings = manager, settings

    # These are read on each use, since SGLang sets them only once it has sized its KV cache.

    @property
    def context_tokens(self) -> int:
        return int(self._manager.max_req_len - self._manager.num_reserved_tokens)

    @property
    def max_prompt_tokens(self) -> int:
        return int(self._manager.max_req_input_len)

    @property
    def rotary_table(self) -> RotaryTable:
        usable = self._trained_positions - self._manager.num_reserved_tokens  # for draft tokens
        return RotaryTable("SGLang", usable, self.context_tokens)

    @cached_property
    def intake(self) -> Intake:
        """It belongs to the event loop that first uses it, and is never closed."""
        return open_intake(self._settings, ExitStack())


def _refuse_unfit(value_of: Callable[[str], object]) -> None:
    for name, reason in _UNFIT.items():
        if value_of(name):
            raise unfit(flag_of(name), reason)
    if value_of("model_impl") not in (None, "auto", "sglang"):
        raise unfit("--model-impl", "only SGLang's own models take rows and positions")


def _require_proven(model_type: object) -> None:
    if model_type not in PROVEN:
        raise InvalidRequestError(
            "model.unsupported",
            f"model type {model_type!r} is not served on SGLang: it has not been shown to give "
            f"right answers there. These are: {', '.join(PROVEN)}",
        )
