"""Opens a checkpoint: its family, config, tokenizer, processor and identity, but no weights."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from mmhandoff.adapters.models import identity
from mmhandoff.adapters.models.families import family_of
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
            processor = transformers.AutoProcessor.from_pretrained(self.folder)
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
        return ModelIdentity(
            name=self.name,
            family=config.model_type,
            vision_digest=identity.vision_digest(self.folder, family.vision_weights),
            tokenizer_digest=identity.tokenizer_digest(vocabulary),
            processor_digest=identity.processor_digest(self.folder),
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


def first_line(error: Exception) -> str:
    text = repr(error) if isinstance(error, KeyError) else str(error)
    return (text.strip() or repr(error)).splitlines()[0][:300]
