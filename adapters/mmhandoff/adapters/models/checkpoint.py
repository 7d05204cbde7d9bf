"""Opens a checkpoint: its family, config, tokenizer, processor and identity, but no weights."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from mmhandoff.adapters.models import identity, normal_form
from mmhandoff.adapters.models.families import family_of
from mmhandoff.adapters.models.quantisation import quantised_tensor
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.model import ModelIdentity, PromptFormat
from mmhandoff.core.tensor import ROW_DTYPES


class Checkpoint:
    def __init__(self, name: str, folder: Path, dtype: str = "auto") -> None:
        """The dtype "auto" is the one that the checkpoint was saved in."""
        self.name, self.folder = name, folder
        # Its advice is about calls that the operator does not make.
        transformers.logging.set_verbosity_error()
        with self.load_errors():
            self.family = family_of(
                json.loads((folder / "config.json").read_bytes()).get("model_type")
            )
            self.config = transformers.AutoConfig.from_pretrained(folder)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            self.identity = self._identity(dtype)
        self.context_tokens: int = self.config.text_config.max_position_embeddings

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
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            message = f"cannot load {self.name!r}: {first_line(error)}"
            raise InvalidRequestError("model.unloadable", message) from None

    @cached_property
    def _processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.folder)

    def _identity(self, dtype: str) -> ModelIdentity:
        config, family = self.config, self.family
        if dtype == "auto":
            saved = config.dtype or config.text_config.dtype or "float32"
            dtype = str(saved).removeprefix("torch.")
        if dtype not in ROW_DTYPES:
            message = f"dtype {dtype!r} is not auto or one of {', '.join(ROW_DTYPES)}"
            raise InvalidRequestError("setting.invalid", message)
        vocabulary = self.tokenizer.get_vocab()
        levels = config.vision_config.deepstack_visual_indexes if family.has_deepstack else ()
        vision = identity.vision_digest(self.folder, family.vision_weights)
        processor = identity.processor_digest(self.folder)
        return ModelIdentity(
            name=self.name,
            family=config.model_type,
            vision_digest=vision,
            vision_normal_form=self._vision_normal_form(vision),
            tokenizer_digest=identity.tokenizer_digest(vocabulary),
            processor_digest=processor,
            processor_normal_form=self._processor_normal_form(processor),
            position_scheme=family.position_scheme,
            hidden_size=config.text_config.hidden_size,
            deepstack_levels=len(levels),
            dtype=dtype,
            format=PromptFormat(
                vocab_size=config.text_config.vocab_size,
                image_pad_id=config.image_token_id,
                video_pad_id=getattr(config, "video_token_id", config.image_token_id),
                spatial_merge_size=attrgetter(family.merge_size_path)(config),
                timestamps_in_prompt=family.timestamps is not None,
                group_start_ids=tuple(vocabulary[token] for token in family.group_start),
                group_end_ids=tuple(vocabulary[token] for token in family.group_end),
            ),
        )

    def _vision_normal_form(self, digest: str) -> str:
        names = self.family.vision_weights
        if quantised_tensor(self.folder, names, vision=True):  # its values are not its weights
            return ""
        return f"{digest}:{normal_form.of_tower(self.folder, names, self.config)}"

    def _processor_normal_form(self, digest: str) -> str:
        try:
            processor = self._processor
        except Exception:  # an engine needs none, and an encoder's `load_processor` reports it
            return ""
        return f"{digest}:{normal_form.of_processor(processor)}"


def first_line(error: Exception) -> str:
    text = repr(error) if isinstance(error, KeyError) else str(error)
    return (text.strip() or repr(error)).splitlines()[0][:300]
