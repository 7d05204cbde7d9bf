"""Token ids to text, as they come, and up to a stop string; and one token's own bytes."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

# Byte-level BPE spells a printable byte as itself, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special: dict[int, str] = {
            token_id: token.content for token_id, token in added.items() if token.special
        }
        # Asked, since a decoder may be a sequence of others.
        decoder = tokenizer.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["Ã©"]) == "é"
        self._has_byte_fallback = decoder is not None and decoder.decode(["<0x41>"]) == "A"

    def piece(self, token_id: int) -> bytes:
        """What the token adds to a text. A model's vocabulary may be padded with ids of no text."""
        token = self.tokenizer.id_to_token(token_id)
        if token is None:
            return b""
        if self._is_byte_level and all(letter in _BYTE_OF for letter in token):
            return bytes(_BYTE_OF[letter] for letter in token)
        if self._has_byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # A decoder may drop the space that begins a text.
        once, twice = (self.tokenizer.decode([token_id] * times, False) for times in (1, 2))
        return str(twice[len(once) :]).encode()


class TextStream:
    """What `push` and `flush` return joins to the whole decoded answer, less any stop string.

    As in vLLM, a stop string counts only if it ends after the first `min_tokens` tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        unwritten: Collection[int],
        min_tokens: int = 0,
    ) -> None:
        self.has_stopped = False
        self._tokenizer = tokenizer
        self._stop = stop
        self._unwritten = unwritten
        self._min_tokens = min_tokens
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._token_ids: list[int] = []
        self._num_pushed = 0
        self._num_decoded = 0
        self._withheld = ""

    def push(self, token_id: int) -> str:
        self._num_pushed += 1
        if token_id in self._unwritten:
            return ""
        self._token_ids.append(token_id)
        return self._release(self._decoder.step(self._tokenizer, token_id) or "")

    def flush(self) -> str:
        """What was withheld, and a character that was never finished."""
        if self.has_stopped:
            return ""
        whole = self._tokenizer.decode(self._token_ids, skip_special_tokens=False)
        return self._release(whole[self._num_decoded :]) + self._withheld

    def _release(self, new: str) -> str:
        self._num_decoded += len(new)
        if not self._stop:
            return new
        text, old = self._withheld + new, len(self._withheld)
        stops = self._stop if self._num_pushed > self._min_tokens else ()
        places = (text.find(stop, max(0, old - len(stop) + 1)) for stop in stops)
        if found := [index for index in places if index >= 0]:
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
