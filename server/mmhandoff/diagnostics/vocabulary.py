"""A model's tokenizer, without the model: it spells tokens, and finds the media in a dump."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mmhandoff.adapters.models.families import FAMILIES, family_of
from mmhandoff.adapters.models.identity import tokenizer_digest
from mmhandoff.core import InvalidRequestError
from mmhandoff.diagnostics.prompt import Prompt, Role, stretches

# A handoff says itself how its media is framed, but a dump cannot.
_MARKER = re.compile("|".join({family_of(name).marker_pattern for name in FAMILIES}))
_TIMESTAMP = re.compile(
    "|".join({f"{family_of(name).frames.label}$" for name in ("qwen3_vl", "smolvlm")})
)
_MAX_TIMESTAMP_TOKENS = 24


class Vocabulary:
    def __init__(self, model: str) -> None:
        # The base install lacks these.
        from tokenizers import Tokenizer

        from mmhandoff.adapters.models.hub import model_folder

        self._name, folder = model, model_folder(model, weights=False)
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            config = json.loads((folder / "config.json").read_bytes())
            pads = {Role.VIDEO: config.get("video_token_id"), Role.IMAGE: config["image_token_id"]}
        except Exception as error:  # tokenizers raises the base class
            message = f"cannot read the tokenizer and the pad ids of {model!r}: {error!r}"
            raise InvalidRequestError("model.unloadable", message) from None
        family = FAMILIES.get(str(config.get("model_type")))
        self._stamps_videos = bool(family and family.frames)
        self._pads = {role: pad for role, pad in pads.items() if pad is not None}

    def spell(self, ids: Iterable[int]) -> str:
        return "".join(
            self._tokenizer.decode([each], skip_special_tokens=False)
            if 0 <= each < 2**32 and self._tokenizer.id_to_token(each) is not None
            else f"<id {each}>"
            for each in ids
        )

    def label(self, prompt: Prompt) -> Prompt:
        """A dump gains roles. A handoff has its own."""
        if prompt.handoff:
            is_ours = prompt.handoff.model.tokenizer_digest == tokenizer_digest(
                self._tokenizer.get_vocab()
            )
            warning = "" if is_ours else f", made with another vocabulary than {self._name}'s"
            return replace(prompt, form=prompt.form + warning)
        ids, roles = prompt.ids, np.zeros_like(prompt.ids)
        added = self._tokenizer.get_added_tokens_decoder()
        markers = [each for each, token in added.items() if _MARKER.fullmatch(token.content)]
        roles[np.isin(ids, markers)] = Role.MARKER
        for role, pad in self._pads.items():
            roles[ids == pad] = role
        for found, text in stretches(roles)[:-1]:
            if found == Role.TEXT and roles[text.stop] == Role.MARKER:
                tail = ids[text.offset : text.stop][-_MAX_TIMESTAMP_TOKENS:].tolist()
                roles[text.stop - self._timestamp_length(tail) : text.stop] = Role.TIMESTAMP
        return replace(prompt, roles=roles, stamps_videos=self._stamps_videos)

    def _timestamp_length(self, ids: list[int]) -> int:
        if not (match := _TIMESTAMP.search(self.spell(ids))):
            return 0
        return next(n for n in range(1, len(ids) + 1) if self.spell(ids[-n:]).endswith(match[0]))
