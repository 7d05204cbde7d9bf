"""From the SDK's deltas to the chunks that Dynamo's front end reads."""

from __future__ import annotations

import codecs
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from mmhandoff.client import Answer, Delta
from mmhandoff.client.answer import openai_usage
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.model import ModelIdentity

Chunk = dict[str, Any]
_LayOut = Callable[[str], Awaitable[Handoff]]  # lays out a chat that is only the given text

_THINK = "<think>"


class Reply:
    """One request's chunks. Each of its `n` answers begins with `opening`."""

    def __init__(self, with_logprobs: bool, opening: str) -> None:
        self._with_logprobs = with_logprobs
        self._openings: defaultdict[int, str] = defaultdict(lambda: opening)
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = defaultdict[int, codecs.IncrementalDecoder](lambda: decoder("replace"))

    def chunk(self, delta: Delta) -> Chunk:
        text, self._openings[delta.index] = self._openings[delta.index] + delta.text, ""
        # Given the text, the front end neither decodes the ids nor looks for stop strings.
        chunk: Chunk = {"index": delta.index, "token_ids": list(delta.token_ids), "text": text}
        if self._with_logprobs and delta.token_ids:
            chunk |= {"log_probs": list(delta.logprobs), "tokens": self._tokens(delta)}
            if any(delta.top_logprobs):
                chunk["top_logprobs"] = _candidates(delta)
        return chunk

    def _tokens(self, delta: Delta) -> list[str]:
        """The front end takes a token's bytes from its text, so a character must not be split."""
        if not delta.pieces:  # from a 0.1.0 service
            return [""] * (len(delta.token_ids) - 1) + [delta.text]
        decoder = self._decoders[delta.index]
        tokens = [decoder.decode(piece) for piece in delta.pieces]
        tokens[-1] += decoder.decode(b"", final=bool(delta.finish_reason))
        return tokens


def _candidates(delta: Delta) -> list[list[dict[str, Any]]]:
    return [
        [
            {
                "rank": rank,
                "token_id": token_id,
                "token": piece.decode(errors="replace"),
                "bytes": list(piece),
                "logprob": logprob,
            }
            for rank, (token_id, logprob, piece) in enumerate(candidates, 1)
        ]
        for candidates in delta.top_logprobs
    ]


def last_chunks(answer: Answer) -> Iterator[Chunk]:
    for choice in answer.choices:
        yield {
            "index": choice.index,
            "token_ids": [],
            "text": "",
            "finish_reason": choice.finish_reason,
            "completion_usage": openai_usage(answer.usage),
        }


class OpenReasoning:
    """Finds a prompt that ends with "<think>", so that the answer can begin with that tag.

    Dynamo's parser would look at the prompt itself, but it never sees the real one.
    """

    def __init__(self) -> None:
        self._model: ModelIdentity | None = None
        self._token: int | None = None

    async def opening(self, handoff: Handoff, lay_out: _LayOut) -> str:
        if self._model != handoff.model:
            self._token, self._model = await _think_token(lay_out), handoff.model
        return _THINK if self._token in list(handoff.token_ids[-2:]) else ""  # a newline may follow


async def _think_token(lay_out: _LayOut) -> int | None:
    """The id of the tag, or None if the tag is not one token.

    A worker has no tokenizer, so it compares the prompts of a chat with one tag and with two.
    """
    once, twice = [(await lay_out(_THINK * count)).token_ids for count in (1, 2)]
    if len(twice) != len(once) + 1:
        return None
    return next((int(new) for old, new in zip(once, twice, strict=False) if old != new), None)
