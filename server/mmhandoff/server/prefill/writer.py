"""One answer's steps, as the messages that carry them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mmhandoff.adapters.interface import Step
from mmhandoff.core.sampling import Sampling
from mmhandoff.server.prefill.text import TextStream, Vocabulary
from mmhandoff.v1.prefill_pb2 import GenerateResponse

if TYPE_CHECKING:
    from mmhandoff.adapters.models.response import Parser


class Writer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        sampling: Sampling,
        index: int,
        with_pieces: bool,
        parser: Parser | None,
    ) -> None:
        self.index = index
        self._vocabulary = vocabulary
        self._sampling = sampling
        self._with_pieces = with_pieces
        self._parser = parser
        unwritten = set() if sampling.keep_special_tokens else set(vocabulary.special)
        if parser:
            unwritten -= parser.delimiter_ids
        self._text = TextStream(vocabulary.tokenizer, sampling.stop, unwritten, sampling.min_tokens)

    @property
    def has_stopped(self) -> bool:
        return self._text.has_stopped

    def write(self, step: Step) -> GenerateResponse:
        token_id, piece = step.token_id, self._vocabulary.piece
        response = GenerateResponse(index=self.index, token_ids=[token_id], logprobs=[step.logprob])
        if self._with_pieces:
            response.pieces.append(piece(token_id))
        if count := self._sampling.top_logprobs:
            candidates = response.top_logprobs.add().candidates
            for each, logprob in step.top_logprobs[:count]:
                candidates.add(token_id=each, logprob=logprob, piece=piece(each))
        # As in vLLM, the token that ends an answer is among its ids but not in its text.
        is_terminator = step.is_end and (
            token_id in self._sampling.stop_token_ids or token_id in self._vocabulary.special
        )
        if not is_terminator:
            self._add(response, self._text.push(token_id), is_last=False)
        return response

    def end(self, response: GenerateResponse) -> None:
        """Add to the last message all that was held back."""
        response.index = self.index
        self._add(response, self._text.flush(), is_last=True)

    def _add(self, response: GenerateResponse, text: str, is_last: bool) -> None:
        if self._parser is None:
            response.text += text
            return
        parsed = self._parser.push(text, is_last)
        response.text += parsed.text
        response.reasoning += parsed.reasoning
        for name, arguments in parsed.calls:
            response.tool_calls.add(name=name, arguments_json=arguments)
