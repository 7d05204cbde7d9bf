"""A model's tokenizer, without the model: it spells tokens, and finds the media in a dump."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from mmhandoff.adapters.family import FrameFormat
from mmhandoff.adapters.models.families import FAMILIES, MODALITIES, Traits, family_of, served_types
from mmhandoff.adapters.models.identity import tokenizer_digest
from mmhandoff.adapters.models.prompt_format import label_length, pad_ids
from mmhandoff.core import InvalidRequestError, Span
from mmhandoff.core.tensor import Array
from mmhandoff.diagnostics.prompt import LABELS, PADS, Prompt, Role, covered, occurrences, stretches

# For a family that does not name its markers: the added tokens whose names speak of media.
_MARKER = r"(?i)[<\[].*(?:im(?:g|age)|vi(?:deo|sion)|audio|media|tile|patch|slice|row_\d).*"
_PAD_KEYS = ("{}_token_id", "{}_token_index", "{}_patch_id")
_MAX_LABEL_TOKENS = 24


class Vocabulary:
    def __init__(self, model: str) -> None:
        # The base install lacks these.
        from tokenizers import Tokenizer

        from mmhandoff.adapters.models.hub import model_folder

        self._name, folder = model, model_folder(model, weights=False)
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            config = json.loads((folder / "config.json").read_bytes())
            model_type = str(config.get("model_type"))
        except Exception as error:  # tokenizers raises the base class
            message = f"cannot read the tokenizer and the config of {model!r}: {error!r}"
            raise InvalidRequestError("model.unloadable", message) from None
        if model_type in served_types():
            self._family = family_of(model_type)
            writers = [self._family]
        else:  # it may well write times as a listed type does
            self._family = Traits(modalities=MODALITIES)
            writers = [f for f in FAMILIES.values() if isinstance(f, Traits) and f.spell_time]
        self._frames = {
            each.frames: Role.TIMESTAMP if each.spell_time else Role.LABEL
            for each in writers
            if each.frames
        }
        self._pads = pad_ids(self._family, partial(_pad_in, config))
        if not self._pads:
            message = f"cannot read the pad ids of {model!r}: its config names none"
            raise InvalidRequestError("model.unloadable", message)

    def spell(self, ids: Iterable[int]) -> str:
        return "".join(
            self._tokenizer.decode([each], skip_special_tokens=False)
            if self._has(each)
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
        marker = re.compile(self._family.marker_pattern or _MARKER)
        added = self._tokenizer.get_added_tokens_decoder()
        markers = [each for each, token in added.items() if marker.fullmatch(token.content)]
        roles[np.isin(ids, markers)] = Role.MARKER
        for modality, pad in reversed(self._pads.items()):
            roles[ids == pad] = PADS[modality]
        for frames, role in self._frames.items():
            self._mark_frames(ids, roles, frames, role)
        if not (own := self._family.frames) or not own.label:
            return replace(prompt, roles=roles)
        if self._pads.get("video") == self._pads.get("image"):
            _mark_labelled_runs_as_video(roles, own.label_follows)
        return replace(
            prompt, roles=roles, video_label=self._frames[own], label_follows=own.label_follows
        )

    def _mark_frames(self, ids: Array, roles: Array, frames: FrameFormat, label: Role) -> None:
        starts, ends = (
            occurrences(ids, self._tokenizer.encode(text, add_special_tokens=False).ids)
            for text in (frames.start, frames.end)
        )
        roles[covered([*starts, *ends], len(ids)) & (roles == Role.TEXT)] = Role.MARKER
        texts = [span for role, span in stretches(roles) if role == Role.TEXT and frames.label]
        if frames.label_follows:
            edges = {end.stop for end in ends}
            for text in (each for each in texts if each.offset in edges):
                length = self._label_length(ids, text, frames)
                roles[text.offset : text.offset + length] = label
        else:
            edges = {start.offset for start in starts}
            for text in (each for each in texts if each.stop in edges):
                roles[text.stop - self._label_length(ids, text, frames) : text.stop] = label

    def _label_length(self, ids: Array, text: Span, frames: FrameFormat) -> int:
        def spelt(length: int) -> str:
            start = text.offset if frames.label_follows else text.stop - length
            # Together, since a token that is decoded alone can lose its leading space.
            known = list(filter(self._has, ids[start : start + length].tolist()))
            return str(self._tokenizer.decode(known, skip_special_tokens=False))

        return label_length(frames, spelt, min(text.length, _MAX_LABEL_TOKENS))

    def _has(self, token: int) -> bool:
        return 0 <= token < 2**32 and self._tokenizer.id_to_token(token) is not None


def _pad_in(config: dict[str, Any], kind: str) -> int | None:
    """From config.json as it is stored, where a pad's id goes by several names."""
    named = (config.get(key.format(kind)) for key in _PAD_KEYS)
    return next((each for each in named if isinstance(each, int)), None)


def _mark_labelled_runs_as_video(roles: Array, label_follows: bool) -> None:
    """Where frames have an image's pad, only their labels tell them apart."""
    found = [each for each in stretches(roles) if each[0] != Role.MARKER]
    found = found[::-1] if label_follows else found
    for (neighbour, _), (role, span) in pairwise(found):
        if role == Role.IMAGE and neighbour in LABELS:
            roles[span.offset : span.stop] = Role.VIDEO
