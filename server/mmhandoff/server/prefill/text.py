"""Token ids to text, as they come, and up to a stop string."""

from __future__ import annotations

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class TextStream:
    """What `push` and `flush` return joins to the whole decoded answer, less any stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self.has_stopped = False
        self._tokenizer = tokenizer
        self._stop = stop
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._token_ids: list[int] = []
        self._num_decoded = 0
        self._withheld = ""

    def push(self, token_id: int) -> str:
        self._token_ids.append(token_id)
        return self._release(self._decoder.step(self._tokenizer, token_id) or "")

    def flush(self) -> str:
        """What was withheld, and a character that was never finished."""
        if self.has_stopped:
            return ""
        whole = self._tokenizer.decode(self._token_ids, skip_special_tokens=True)
        return self._release(whole[self._num_decoded :]) + self._withheld

    def _release(self, new: str) -> str:
        self._num_decoded += len(new)
        text = self._withheld + new
        if found := [index for stop in self._stop if (index := text.find(stop)) >= 0]:
            self.has_stopped, self._withheld = True, ""
            return text[: min(found)]
        # A tail that could grow into a stop string waits.
        may_begin = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stop)
        )
        cut = next(may_begin, len(text))
        self._withheld = text[cut:]
        return text[:cut]
