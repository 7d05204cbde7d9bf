"""Opens a checkpoint: its family, config, tokenizer, processor and identity, but no weights."""

from __future__ import annotations

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from mmhandoff.adapters.models import identity, normal_form
from mmhandoff.adapters.models.families import family_of, served_types
from mmhandoff.adapters.models.prompt_format import prompt_format
from mmhandoff.adapters.models.weight_files import quantised_tensor
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.tensor import ROW_DTYPES

_LOAD_ERRORS = (OSError, ValueError, KeyError, AttributeError, RuntimeError, SafetensorError)
_log = logging.getLogger("mmhandoff.server")


class Checkpoint:
    def __init__(
        self, name: str, folder: Path, dtype: str = "auto", allowed_types: Collection[str] = ()
    ) -> None:
        """The dtype "auto" is the one that the checkpoint was saved in."""
        self.name, self.folder = name, folder
        # Its warnings are about calls that the operator does not make.
        transformers.logging.set_verbosity_error()
        with self.load_errors():
            model_type = json.loads((folder / "config.json").read_bytes()).get("model_type")
            self.family = family_of(model_type, allowed_types)
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.text_config = self.config.get_text_config()
            self.tokenizer = self._load_tokenizer()
            self.identity = self._identity(dtype)
            self.context_tokens: int = self.text_config.max_position_embeddings
        if model_type not in served_types():
            _log.warning("model type %r is not listed, and is served as allowed", model_type)

    @property
    def has_grids(self) -> bool:
        """Whether a handoff describes an item's rows as the cells of a grid, or by their count."""
        return bool(self.family.tower) or self._position_scheme == "mrope"

    def load_processor(self) -> Any:
        with self.load_errors():
            processor = self._processor
        if not processor.chat_template:
            raise InvalidRequestError("model.unloadable", f"{self.name!r} has no chat template")
        return processor

    @contextmanager
    def load_errors(self) -> Iterator[None]:
        try:
            yield
        except _LOAD_ERRORS as error:
            message = f"cannot load {self.name!r}: {first_line(error)}"
            raise InvalidRequestError("model.unloadable", message) from None

    def _load_tokenizer(self) -> Any:
        try:
            # Where mistral-common is installed, transformers would use that in place of this file.
            return transformers.AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=False, mistral_format=False
            )
        except ValueError:
            if (self.folder / "tokenizer.json").is_file():
                raise
            raise ValueError("it has no tokenizer.json, and its own code is never run") from None

    @cached_property
    def _processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def _position_scheme(self) -> str:
        if stated := self.family.position_scheme:
            return stated
        kind = transformers.MODEL_MAPPING.get(type(self.config), None)
        return "mrope" if hasattr(kind, "get_rope_index") else "plain"

    def _identity(self, dtype: str) -> ModelIdentity:
        config, family = self.config, self.family
        if dtype == "auto":
            saved = config.dtype or self.text_config.dtype or "float32"
            dtype = str(saved).removeprefix("torch.")
        if dtype not in ROW_DTYPES:
            message = f"dtype {dtype!r} is not auto or one of {', '.join(ROW_DTYPES)}"
            raise InvalidRequestError("setting.invalid", message)
        levels = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None)
        vision = identity.vision_digest(self.folder, family.vision_weights, not family.tower)
        processor = identity.processor_digest(self.folder)
        return ModelIdentity(
            name=self.name,
            family=config.model_type,
            vision_digest=vision,
            vision_normal_form=self._vision_normal_form(vision),
            tokenizer_digest=identity.tokenizer_digest(self.tokenizer.get_vocab()),
            processor_digest=processor,
            processor_normal_form=self._processor_normal_form(processor),
            position_scheme=self._position_scheme,
            hidden_size=self.text_config.hidden_size,
            deepstack_levels=0 if family.ignores_deepstack else len(levels or ()),
            dtype=dtype,
            format=prompt_format(config, self.tokenizer, family, self.has_grids),
        )

    def _vision_normal_form(self, digest: str) -> str:
        names = self.family.vision_weights
        # A quantised tower's stored values cannot be compared with the original's weights.
        if quantised_tensor(self.folder, names, vision=True):
            return ""
        normal = normal_form.of_tower(self.folder, names, self.config, not self.family.tower)
        return f"{digest}:{normal}"

    def _processor_normal_form(self, digest: str) -> str:
        if not self.family.tower:  # we do not know which settings of its processor shape rows
            return ""
        try:
            processor = self._processor
        except Exception:  # an engine needs none, and an encoder's `load_processor` reports it
            return ""
        return f"{digest}:{normal_form.of_processor(processor)}"


def first_line(error: Exception) -> str:
    text = repr(error) if isinstance(error, KeyError) else str(error)
    return (text.strip() or repr(error)).splitlines()[0][:300]
