"""Holds an answer to a JSON Schema, by llguidance. Every method blocks."""

from __future__ import annotations

from collections.abc import Collection
from copy import copy
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from mmhandoff.core.errors import InvalidRequestError

# These outrank a schema's own "x-guidance", which could otherwise have keywords ignored.
_OPTIONS: Any = {
    "lenient": False,
    "coerce_one_of": False,
    # With free white space a weak model pads until `max_tokens`. A bounded `whitespace_pattern`
    # does not stop that in llguidance 1.7, which lets the pattern repeat.
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


def index_tokens(tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> LLTokenizer:
    """This holds the GIL for about two seconds on a real vocabulary, so it is done at start-up."""
    size = max(vocab_size, tokenizer.get_vocab_size())
    return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(end_ids))


class Grammar:
    """Constrains one answer. The only control token allowed is an end token after whole JSON."""

    def __init__(self, tokens: LLTokenizer, schema: str) -> None:
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_OPTIONS)
        except ValueError as error:
            raise _unenforceable(str(error)) from None
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokens, grammar, log_level=0, limits=limits)
        self.allowed()  # some faults show only in a mask

    def fork(self) -> Grammar:
        """The same schema for another answer, without compiling it again."""
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def allowed(self) -> torch.Tensor:
        """`[vocabulary]` booleans, for the next token."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._raise_if_failed()
        return torch.from_numpy(mask)

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        # A matcher that has failed allows an end token, as if the JSON were whole.
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())


def _unenforceable(cause: str) -> InvalidRequestError:
    cause = " ".join(cause.replace("<non-verbose/>", "").split())
    message = f"the JSON schema cannot be enforced: {cause:.300}"
    return InvalidRequestError("sampling.invalid", message, "response_format")
