"""From turns to token ids, keeping track of which control tokens each item wrote.

Typed text never becomes a control token. So the n-th control token in the ids is the n-th one in
the text, and an item owns exactly those that lie in its expansion. Nothing is searched for.

A control token that a caller types is broken up by a random string, the guard, while the template
runs. The guard is then removed, and that text is tokenised as ordinary characters.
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
from mmhandoff.adapters.models.families import MODALITIES
from mmhandoff.adapters.models.template import ChatTemplate, placeholder_part
from mmhandoff.core.errors import InternalError, InvalidRequestError, LimitExceededError
from mmhandoff.core.model import PromptFormat

Spliced = tuple[str, list[tuple[int, int]]]  # the text, and the characters of each item in it

_SPACE_FIRST = '"prepend_scheme":"first"'
_SLICE_CHARACTERS = 16_384
_TOKENS_PER_CUT = 64  # a generous bound on the tokens that slicing through a word can add


@dataclass(frozen=True)
class Prompt:
    token_ids: NDArray[np.int64]
    controls: list[NDArray[np.int64]]  # per item, the indices of its pads and markers


class PromptWriter:
    """`write` may be called from several threads at once."""

    def __init__(self, processor: Any, prompt_format: PromptFormat, max_tokens: int) -> None:
        self._processor = processor
        self._max_tokens = max_tokens
        self._template = ChatTemplate(processor)
        tokenizer = processor.tokenizer
        # This first call also turns off any saved padding and truncation. No later one changes the
        # tokenizer, which would fail with "Already borrowed" while another thread was using it.
        self._start_ids: list[int] = tokenizer.encode("")
        self._start: str = tokenizer.decode(self._start_ids)
        named = {each: _placeholder(processor, each) for each in MODALITIES}
        placeholders = {str(token): each for each, token in named.items() if token}
        self._placeholders, self._placed = placeholders, _any_of(list(placeholders))
        self._pad_ids = list(set(prompt_format.pad_ids.values()))
        # Not every checkpoint flags these as special.
        written = re.findall(r"<\|\w+\|>", str(processor.chat_template))
        structural = {*placeholders, *written}
        of_media = {*self._pad_ids, *prompt_format.group_start_ids, *prompt_format.group_end_ids}
        controls = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or token.content in structural or token_id in of_media
        }
        self._control_ids = np.array(list(controls.values()))
        self._controls = _any_of(list(controls))
        pads = tokenizer.convert_ids_to_tokens(self._pad_ids)
        self._runs = re.compile("|".join(f"({re.escape(pad)})+" for pad in pads))
        reserved = [*controls, *placeholders]
        self._reserved, self._longest = _any_of(reserved), max(map(len, reserved))
        self._beginnings = {token[:stop] for token in reserved for stop in range(1, len(token))}
        described = tokenizer.backend_tokenizer.to_str()
        self._at_start = self._further_on = _as_characters(described, list(controls))
        # Llama's tokenizer adds a space at the start of a text, but not after a control token.
        if _SPACE_FIRST in described:
            never = described.replace(_SPACE_FIRST, _SPACE_FIRST.replace("first", "never"))
            self._further_on = _as_characters(never, list(controls))

    def write(self, turns: Sequence[Turn], inputs: TemplateInputs) -> Prompt:
        """Text far past `max_tokens` is refused. The caller must check that the whole fits."""
        items, run_lengths = self._with_one_pad_per_run(expansions_in(turns))
        # Set between the characters of a typed control token, so that nothing recognises it.
        guard = secrets.token_hex(16)
        rendered = self._render(turns, inputs, guard)
        self._refuse_long_text(rendered, guard, len(items))
        text, replaced = self._expand(rendered, items)
        short_ids = np.array(self._tokenise(text, guard), np.int64)

        starts = np.array([match.start() for match in self._controls.finditer(text)])
        is_control = np.isin(short_ids, self._control_ids)
        is_pad = np.isin(short_ids, self._pad_ids)
        if (len(starts), len(run_lengths)) != (is_control.sum(), is_pad.sum()):
            raise InternalError(
                "prompt.controls_mismatch",
                f"the text has {len(starts)} control tokens and {len(run_lengths)} runs of pads, "
                f"but its ids have {is_control.sum()} and {is_pad.sum()}",
            )
        # Each run was tokenised as one pad, and is now given its length.
        repeats = np.ones_like(short_ids)
        repeats[is_pad] = run_lengths
        indices = np.flatnonzero(is_control.repeat(repeats))
        edges = np.append(0, repeats[is_control].cumsum())  # of each short control, in `indices`
        spans = (edges[np.searchsorted(starts, span)] for span in replaced)
        # As the processor does, unless the template has already begun the prompt.
        start = np.array([] if rendered.startswith(self._start) else self._start_ids, np.int64)
        return Prompt(
            np.append(start, short_ids.repeat(repeats)),
            [indices[first:stop] + len(start) for first, stop in spans],
        )

    def _with_one_pad_per_run(self, items: list[Expansion]) -> tuple[list[Expansion], list[int]]:
        """Shorten each run to one pad, and give its length. Tokenising every pad is far slower."""
        lengths = []

        def first(run: re.Match[str]) -> str:
            pad = run[run.lastindex or 0]
            lengths.append(len(run[0]) // len(pad))
            return pad

        return [replace(item, text=self._runs.sub(first, item.text)) for item in items], lengths

    def _refuse_long_text(self, rendered: str, guard: str, num_items: int) -> None:
        """Refuse a huge text without tokenising it all.

        Slices are counted until they pass `max_tokens`, or until the whole cannot reach twice that.
        Media is not counted, since a video may have more pads than the context until it is pruned.
        """
        least = -num_items * _TOKENS_PER_CUT  # an expansion takes the place of some of this text
        bytes_left = _num_bytes(rendered) - len(guard) * rendered.count(guard)
        if bytes_left <= 2 * self._max_tokens:
            return
        for number, piece in enumerate(self._controls.split(rendered)):
            typed = piece.replace(guard, "")
            for start in range(0, len(typed), _SLICE_CHARACTERS):
                part = typed[start : start + _SLICE_CHARACTERS]
                least += 1 if number % 2 else len(self._typed_ids(part))
                least -= _TOKENS_PER_CUT * (start + len(part) < len(typed))
                if least > self._max_tokens:
                    raise LimitExceededError(
                        "limit.prompt_tokens",
                        f"the prompt has at least {least} tokens, but the model's context and "
                        f"max_prompt_tokens allow {self._max_tokens}",
                        "messages",
                    )
                bytes_left -= _num_bytes(part)
                if least + bytes_left <= 2 * self._max_tokens:
                    return

    def _render(self, turns: Sequence[Turn], inputs: TemplateInputs, guard: str) -> str:
        messages = [
            {"role": turn.role, "content": self._content(turn, guard)}
            | self._guarded(turn.extras, guard)
            for turn in turns
        ]
        tools, arguments = self._guarded([inputs.tools, inputs.arguments], guard)
        try:
            return self._template.render(
                messages, replace(inputs, tools=tools, arguments=arguments)
            )
        except InvalidRequestError as error:  # it may quote the text
            message = error.message.replace(guard, "")[:400]
            raise InvalidRequestError(error.rule, message, error.field) from None

    def _guarded(self, value: Any, guard: str) -> Any:
        """Break up the control tokens in every string of a JSON value, keys included."""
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
                content += [placeholder_part(part.modality) for part in parts]
                continue
            # A template joins text parts, so a control token could be typed across two.
            if self._reserved.search(joined := "".join(parts)):
                parts = [joined]
            content += [{"type": "text", "text": self._guarded(part, guard)} for part in parts]
        return content

    def _expand(self, text: str, items: Sequence[Expansion]) -> Spliced:
        placed = [self._placeholders[token] for token in self._placed.findall(text)]
        if placed != (sent := [item.modality for item in items]):
            is_reordered = sorted(placed) == sorted(sent)
            hint = (
                "send them in that order" if is_reordered else "does it allow media in that role?"
            )
            raise InvalidRequestError(
                "request.media_unplaced",
                f"the messages hold {sent} but the model's chat template has places for {placed}; "
                + hint,
                "messages",
            )
        try:
            return self._splice(text, items) if items else (text, [])
        except StopIteration:
            message = "the model's processor needs more than the items' text to write them"
            raise InternalError("prompt.controls_mismatch", message) from None

    def _splice(self, text: str, items: Sequence[Expansion]) -> Spliced:
        [spliced], [replaced] = self._processor.get_text_with_replacements(
            [text],
            *([item.text for item in items if item.modality == each] for each in MODALITIES),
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
                token_ids += self._typed_ids(piece.replace(guard, ""), is_first=not number)
        return token_ids

    def _typed_ids(self, text: str, is_first: bool = False) -> list[int]:
        tokenizer = self._at_start if is_first else self._further_on
        # As a batch, for which the GIL is released.
        [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)


def _as_characters(described: str, controls: list[str]) -> Tokenizer:
    """A copy of a tokenizer that knows no control token."""
    tokenizer = Tokenizer.from_str(described)
    tokenizer.add_special_tokens(controls)
    tokenizer.encode_special_tokens = True
    return tokenizer


def _placeholder(processor: Any, modality: str) -> Any:
    """What a template writes for an item, if the processor knows that kind."""
    own = getattr(processor, f"{modality}_placeholder_token", None)
    return own or getattr(processor, f"{modality}_token", None)


def _num_bytes(text: str) -> int:
    """A byte makes at most about one token."""
    return len(text.encode(errors="replace"))


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True)))})")
