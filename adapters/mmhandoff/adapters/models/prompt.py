"""From turns to token ids, keeping track of which control tokens each item wrote.

Typed text never becomes a control token. So the n-th control token in the ids is the n-th one in
the text, and an item owns exactly those that lie in its expansion. Nothing is searched for.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from mmhandoff.adapters.interface import Expansion, TemplateInputs, Turn, expansions_in
from mmhandoff.adapters.models.families import Family
from mmhandoff.adapters.models.template import ChatTemplate
from mmhandoff.core.errors import InternalError, InvalidRequestError

Spliced = tuple[str, list[tuple[int, int]]]  # the text, and the characters of each item in it


@dataclass(frozen=True)
class Prompt:
    token_ids: NDArray[np.int64]
    controls: list[NDArray[np.int64]]  # per item, the indices of its pads and markers


class PromptWriter:
    def __init__(self, processor: Any, family: Family) -> None:
        self._processor = processor
        self._template = ChatTemplate(processor)
        tokenizer = processor.tokenizer
        placeholders = (processor.image_token, processor.video_token)
        # Not every checkpoint flags these as special.
        written = re.findall(r"<\|\w+\|>", str(processor.chat_template))
        structural = {*placeholders, *family.group_start, *family.group_end, *written}
        controls = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or token.content in structural
        }
        self._control_ids = np.array(list(controls.values()))
        self._controls = _any_of(list(controls))
        reserved = [*controls, *placeholders]
        self._reserved, self._longest = _any_of(reserved), max(map(len, reserved))
        self._beginnings = {token[:stop] for token in reserved for stop in range(1, len(token))}
        self._as_characters = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._as_characters.add_special_tokens(list(controls))
        self._as_characters.encode_special_tokens = True

    def write(self, turns: Sequence[Turn], inputs: TemplateInputs) -> Prompt:
        items = expansions_in(turns)
        # Set between the characters of a typed control token, so that nothing recognises it.
        guard = secrets.token_hex(16)
        text, replaced = self._expand(self._render(turns, inputs, guard), items)
        token_ids = np.array(self._tokenise(text, guard), np.int64)

        starts = np.array([match.start() for match in self._controls.finditer(text)])
        indices = np.flatnonzero(np.isin(token_ids, self._control_ids))
        if len(starts) != len(indices):
            raise InternalError(
                "prompt.controls_mismatch",
                f"the text has {len(starts)} control tokens but its ids have {len(indices)}",
            )
        spans = (np.searchsorted(starts, span) for span in replaced)
        return Prompt(token_ids, [indices[first:stop] for first, stop in spans])

    def _render(self, turns: Sequence[Turn], inputs: TemplateInputs, guard: str) -> str:
        messages = [
            {"role": turn.role, "content": self._content(turn, guard)}
            | self._guarded(turn.extras, guard)
            for turn in turns
        ]
        tools, arguments = self._guarded([inputs.tools, inputs.arguments], guard)
        try:
            rendered = self._template.render(
                messages, replace(inputs, tools=tools, arguments=arguments)
            )
        except InvalidRequestError as error:  # it may quote the text
            message = error.message.replace(guard, "")[:400]
            raise InvalidRequestError(error.rule, message, error.field) from None
        # As the processor does, unless the template has already begun the prompt.
        tokenizer = self._processor.tokenizer
        start = tokenizer.decode(tokenizer.encode(""))
        return rendered if rendered.startswith(start) else start + rendered

    def _guarded(self, value: Any, guard: str) -> Any:
        """Every string in a JSON value, keys included."""
        if isinstance(value, Mapping):
            return dict(self._guarded(list(value.items()), guard))
        if isinstance(value, list | tuple):
            return [self._guarded(each, guard) for each in value]
        if not isinstance(value, str):
            return value
        # The template could finish a token that the string begins, as with name + ">".
        end = len(value.rstrip())
        for start in reversed(range(max(0, end - self._longest), end)):
            if value[start:end] in self._beginnings:
                value = value[: start + 1] + guard + value[start + 1 :]
                break
        return self._reserved.sub(lambda match: guard.join(match[0]), value)

    def _content(self, turn: Turn, guard: str) -> Any:
        if isinstance(turn.content, str):
            return self._guarded(turn.content, guard)
        content = []
        for is_text, run in groupby(turn.content, key=lambda part: isinstance(part, str)):
            parts: list[Any] = list(run)
            if not is_text:
                content += [{"type": part.modality} for part in parts]
                continue
            # A template joins text parts, so a control token could be typed across two.
            if self._reserved.search(joined := "".join(parts)):
                parts = [joined]
            content += [{"type": "text", "text": self._guarded(part, guard)} for part in parts]
        return content

    def _expand(self, text: str, items: Sequence[Expansion]) -> Spliced:
        processor = self._processor
        modality_of = {processor.image_token: "image", processor.video_token: "video"}
        placed = [modality_of[token] for token in _any_of(list(modality_of)).findall(text)]
        if placed != (sent := [item.modality for item in items]):
            raise InvalidRequestError(
                "request.media_unplaced",
                f"the messages hold {sent} but the model's chat template has places for {placed}; "
                "does it allow media in that role?",
                "messages",
            )
        return self._splice(text, items) if items else (text, [])

    def _splice(self, text: str, items: Sequence[Expansion]) -> Spliced:
        [spliced], [replaced] = self._processor.get_text_with_replacements(
            [text],
            [item.text for item in items if item.modality == "image"],
            [item.text for item in items if item.modality == "video"],
        )
        return spliced, [entry["new_span"] for entry in replaced]

    def _tokenise(self, text: str, guard: str) -> list[int]:
        tokenizer = self._processor.tokenizer
        if guard not in text:
            return list(tokenizer.encode(text, add_special_tokens=False))
        # A tokenizer cuts at control tokens too, so these pieces tokenise as they would in place.
        token_ids: list[int] = []
        for number, piece in enumerate(self._controls.split(text)):
            if number % 2:
                token_ids.append(tokenizer.convert_tokens_to_ids(piece))
            elif piece:
                typed = piece.replace(guard, "")
                token_ids += self._as_characters.encode(typed, add_special_tokens=False).ids
        return token_ids


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True)))})")
