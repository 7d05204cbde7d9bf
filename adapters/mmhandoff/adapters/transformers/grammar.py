"""Holds an answer to a JSON Schema, by llguidance. Every method blocks."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from mmhandoff.core.errors import InvalidRequestError

# Room for a new line and its indent. With no bound, a weak model pads until `max_tokens`.
_WHITESPACE = r"[ \n\t]{1,24}"


def index_tokens(tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> LLTokenizer:
    """It holds the GIL for about two seconds on a real vocabulary, so it is done at loading."""
    size = max(vocab_size, tokenizer.get_vocab_size())
    return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(end_ids))


class Grammar:
    """One answer. It allows no control token, but for an end token once the JSON is whole."""

    def __init__(self, tokens: LLTokenizer, schema: str) -> None:
        try:
            grammar = LLMatcher.grammar_from_json_schema(
                schema,
                # Otherwise a schema's own "x-guidance" could have keywords ignored.
                overrides={
                    "whitespace_pattern": _WHITESPACE,
                    "lenient": False,
                    "coerce_one_of": False,
                },
            )
        except ValueError as error:
            raise _unenforceable(str(error)) from None
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokens, grammar, log_level=0, limits=limits)
        self.allowed()  # some faults show only in a mask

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
