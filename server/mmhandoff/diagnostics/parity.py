"""The services against the model in one process. It asks of them only what any caller may."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mmhandoff.client import Answer, Client
from mmhandoff.core import (
    CorruptDataError,
    Handoff,
    InternalError,
    InvalidHandoffError,
    InvalidRequestError,
    LimitExceededError,
    UnavailableError,
)
from mmhandoff.diagnostics import primers
from mmhandoff.diagnostics.compare import DIFFERS, SAME, compare
from mmhandoff.diagnostics.prompt import Prompt, prompt_of
from mmhandoff.diagnostics.wording import one_line
from mmhandoff.v1 import prefill_pb2

if TYPE_CHECKING:
    from mmhandoff.diagnostics.reference import Reference

# Chunks change the order of sums, so half floats differ by rounding. docs/tools.md has figures.
TOLERANCES = {"float32": 1e-4, "float16": 3e-2, "bfloat16": 2.5e-1}
PASSED, FAILED, NOT_EXERCISED, INCONCLUSIVE = "passed", "failed", "not exercised", "inconclusive"
LAYOUT = {"tokens": "ids", "positions": "positions", "delta": "delta"}
CONTROL = "control: wrong rows show"

_ANSWER_TOKENS = 8  # all but the first are placed by the delta
_TAIL_TOKENS = 9  # too few for most engines to run without padding
_SHIFTS = 4
# What a service that has a fault says to a right request. Other errors end the check.
_SYMPTOMS = (InternalError, InvalidHandoffError, CorruptDataError, UnavailableError)


@dataclass
class Outcome:
    case: str
    result: str = PASSED
    index: int | None = None  # where the chunk was cut, or the hit ended
    layout: dict[str, str] = field(default_factory=dict)
    logprob_gap: float | None = None
    notes: list[str] = field(default_factory=list)

    def fail(self, why: str) -> None:
        self.result = FAILED
        self.notes.append(why)

    def miss(self, why: str) -> None:
        self.result = FAILED if self.result == FAILED else NOT_EXERCISED
        self.notes.append(why)


@dataclass(frozen=True, kw_only=True)
class Report:
    verdict: str
    model: str
    engine: str
    dtype: str
    chunk_tokens: int | None
    tolerance: float
    notes: list[str]
    cases: list[Outcome]


def check_parity(
    client: Client,
    prefill: prefill_pb2.PrefillServiceInfoResponse,
    body: dict[str, Any],
    *,
    model: str,
    device: str,
    tolerance: float | None,
    chunk_tokens: int | None,
    timeout: float | None,
    on_progress: Callable[[int], object],
) -> Report:
    """`body` is one user turn. `model` is loaded whole in this process, as the reference."""
    served = prefill.info.model
    reference = _load_reference(model, served.dtype, device, body)
    if reference.family != served.family:
        message = f"{model!r} is a {reference.family}, but prefill serves a {served.family}"
        raise InvalidRequestError("model.mismatch", message)
    tolerance = TOLERANCES[served.dtype] if tolerance is None else tolerance
    cases = _Cases(client, reference, body, tolerance, chunk_tokens, prefill.prefix_reuse, timeout)
    outcomes = []
    for outcome in cases.outcomes():
        outcomes.append(outcome)
        on_progress(len(outcomes))
    results = {outcome.case: outcome.result for outcome in outcomes}
    verdict = PASSED if results.get(CONTROL) == PASSED else INCONCLUSIVE
    return Report(
        verdict=FAILED if FAILED in results.values() else verdict,
        model=model,
        engine=prefill.info.engine,
        dtype=served.dtype,
        chunk_tokens=chunk_tokens,
        tolerance=tolerance,
        notes=reference.notes,
        cases=outcomes,
    )


def _load_reference(model: str, dtype: str, device: str, body: dict[str, Any]) -> Reference:
    from mmhandoff.adapters.models.hub import model_folder
    from mmhandoff.adapters.models.quantisation import method_of
    from mmhandoff.diagnostics.reference import Reference

    folder = model_folder(model)
    content, options = body["messages"][0]["content"], body["mm_processor_kwargs"]
    advice = "give the unquantised release as --model, and a --tolerance that allows for that"
    try:
        reference = Reference(folder, dtype, device, content, options)
    except InternalError as error:
        if not (method := method_of(folder)):
            raise
        message = f"{model!r} is quantised with {method}, and {error.message}; {advice}"
        raise InvalidRequestError("reference.unsupported", message) from None
    if method := method_of(folder):
        reference.notes.append(
            f"the reference is quantised with {method}, which transformers may not read as the "
            f"engine does; if log-probs alone differ, {advice}"
        )
    return reference


@dataclass(frozen=True)
class _Asked:
    before: str  # the text that was put before the media
    handoff: Handoff


@dataclass
class _Cases:
    client: Client
    reference: Reference
    body: dict[str, Any]
    tolerance: float
    chunk_tokens: int | None
    prefix_reuse: bool
    timeout: float | None
    _held: ExitStack = field(default_factory=ExitStack)
    _salt: str = field(default_factory=lambda: secrets.token_hex(16))
    _layouts: dict[str, Prompt] = field(default_factory=dict)
    _encoded: dict[str, _Asked] = field(default_factory=dict)

    def outcomes(self) -> Iterator[Outcome]:
        with self._held:
            whole = self._attempt("the prompt as it is", lambda o: self._judge(o, self._encode("")))
            yield whole
            if "" not in self._encoded:
                return
            asked = self._encoded[""]
            for case, run in (*self._cuts(asked), *self._hits(asked)):
                yield self._attempt(case, run)
            yield self._attempt(CONTROL, lambda outcome: self._control(outcome, asked))

    def _attempt(self, case: str, run: Callable[[Outcome], object]) -> Outcome:
        outcome = Outcome(case)
        try:
            run(outcome)
        except LimitExceededError as error:
            if not self._encoded:
                raise
            outcome.miss(one_line(error))
        except _SYMPTOMS as error:
            if error.rule.startswith("reference."):
                raise
            outcome.fail(one_line(error))
        return outcome

    def _cuts(self, asked: _Asked) -> Iterator[tuple[str, Callable[[Outcome], object]]]:
        first, last = asked.handoff.items[0].runs[0], asked.handoff.items[-1].runs[-1]
        yield "chunk cut at first pad", lambda o: self._cut(o, asked, first.offset)
        if last.length > 1:
            middle = last.offset + last.length // 2
            yield "chunk cut inside a run", lambda o: self._cut(o, asked, middle)
        yield "chunk cut after last pad", lambda o: self._cut(o, asked, last.stop)

    def _cut(self, outcome: Outcome, asked: _Asked, index: int) -> None:
        if not self.chunk_tokens:
            outcome.miss("the service does not state its chunk size; give it as --chunk-tokens")
        elif shifted := self._shifted(asked, index):
            outcome.index = index + len(shifted.handoff.token_ids) - len(asked.handoff.token_ids)
            self._judge(outcome, shifted)
        else:
            outcome.miss("no text before the media brought this token to a cut")

    def _shifted(self, asked: _Asked, index: int) -> _Asked | None:
        """With text before the media, so that the token at `index` begins a chunk."""
        shifted = asked
        for _ in range(_SHIFTS):
            moved = len(shifted.handoff.token_ids) - len(asked.handoff.token_ids)
            if not (short := -(index + moved) % (self.chunk_tokens or 1)):
                return shifted
            # These vocabularies have a token for each digit.
            digits = itertools.islice(itertools.cycle("1234567890"), len(shifted.before) + short)
            shifted = self._encode("".join(digits))
        return None

    def _hits(self, asked: _Asked) -> Iterator[tuple[str, Callable[[Outcome], object]]]:
        handoff = asked.handoff
        runs = [run for item in handoff.items for run in item.runs]

        def first_pad(outcome: Outcome) -> None:
            # A cache of whole blocks can stop there only if a block does, as at a chunk cut.
            shifted = self._shifted(asked, runs[0].offset) or asked
            start = shifted.handoff.items[0].runs[0].offset
            self._hit(outcome, shifted, primers.before_the_media, lambda end: end == start)

        def inside(outcome: Outcome) -> None:
            def is_inside(end: int) -> bool:
                return any(run.offset < end < run.stop for run in runs)

            self._hit(outcome, self._inline(asked), primers.inside_a_run, is_inside)

        def parting_at(index: int, low: int, high: int) -> Callable[[Outcome], object]:
            return lambda outcome: self._hit(
                outcome,
                asked,
                lambda real: primers.with_another_token(real, index),
                lambda end: low <= end < high,
            )

        def other_rows(outcome: Outcome) -> None:
            self._hit(outcome, self._inline(asked), primers.with_other_rows, lambda _: True)

        yield "prefix hit to first pad", first_pad
        yield "prefix hit into a run", inside
        for item in handoff.items:
            if len(item.groups) > 1 and (stamp := item.groups[-1].timestamp_tokens):
                span = item.runs[0].offset + 1, item.runs[-1].stop
                yield "prefix hit to last frame", parting_at(stamp.stop - 1, *span)
                break
        length = len(handoff.token_ids)
        text = runs[-1].stop + len(handoff.model.format.group_end_ids) + 1
        tail = min(max(length - _TAIL_TOKENS, text), length - 1)
        yield "prefix hit past media", parting_at(tail, runs[-1].stop, length)
        yield "prefix of other media", other_rows

    def _hit(
        self,
        outcome: Outcome,
        asked: _Asked,
        primer_of: Callable[[Handoff], Handoff],
        is_as_named: Callable[[int], bool],
    ) -> None:
        if not self.prefix_reuse:
            outcome.miss("the service reuses no prefixes")
            return
        salt = secrets.token_hex(16)
        try:
            self._answer(primer_of(asked.handoff), salt, 1)
        except (InvalidHandoffError, InvalidRequestError) as error:
            outcome.miss(f"the request that fills the cache was refused: {one_line(error)}")
            return
        outcome.index = self._judge(outcome, asked, salt).usage.cached_tokens
        if not is_as_named(outcome.index):
            outcome.miss(f"it was compared, but the service reused {outcome.index:,} tokens")

    def _control(self, outcome: Outcome, asked: _Asked) -> None:
        wrong = self._answer(primers.with_other_rows(self._inline(asked).handoff))
        outcome.logprob_gap = self._gap(asked, wrong)
        if outcome.logprob_gap <= self.tolerance:
            outcome.miss("reversing an item's rows moved no log-prob by more than the tolerance")

    def _judge(self, outcome: Outcome, asked: _Asked, salt: str | None = None) -> Answer:
        if asked.before not in self._layouts:
            self._layouts[asked.before] = Prompt(*self.reference.layout(asked.before))
        findings = compare(self._layouts[asked.before], prompt_of(asked.handoff))
        outcome.layout = {name: findings[aspect].status for aspect, name in LAYOUT.items()}
        if first := next((findings[a] for a in LAYOUT if findings[a].status != SAME), None):
            sides = " (A is the reference, and B the encoder)" * (first.status == DIFFERS)
            outcome.fail(first.message + sides)

        answer = self._answer(asked.handoff, salt)
        usage, length = answer.usage, len(asked.handoff.token_ids)
        if usage.prompt_tokens != length:
            outcome.fail(f"prefill ran {usage.prompt_tokens:,} tokens of a prompt of {length:,}")
        if usage.cached_tokens and not salt:
            outcome.fail(f"prefill reused {usage.cached_tokens:,} tokens under a new cache salt")
        outcome.logprob_gap = self._gap(asked, answer)
        if not outcome.logprob_gap <= self.tolerance:
            outcome.result = FAILED
        return answer

    def _gap(self, asked: _Asked, answer: Answer) -> float:
        if not 0 < len(answer.token_ids) == len(answer.logprobs):
            raise InternalError("rpc.unfinished", "the answer has not one log-prob for each token")
        chosen, best = self.reference.scores(asked.before, answer.token_ids)
        # If a greedy answer passed over a better token, one of the two is out by half its lead.
        return float(np.maximum(np.abs(chosen - answer.logprobs), (best - chosen) / 2).max())

    def _encode(self, before: str) -> _Asked:
        """The run has one salt here, so the tower runs once, and never for an earlier run."""
        if before not in self._encoded:
            [turn] = self.body["messages"]
            content = [{"type": "text", "text": before}] * bool(before) + turn["content"]
            body = self.body | {"messages": [turn | {"content": content}], "cache_salt": self._salt}
            encoded = self.client.encode(body, timeout=self.timeout)
            self._encoded[before] = _Asked(before, self._held.enter_context(encoded))
        return self._encoded[before]

    def _inline(self, asked: _Asked) -> _Asked:
        return replace(asked, handoff=self.client.fetch(asked.handoff, timeout=self.timeout))

    def _answer(
        self, handoff: Handoff, salt: str | None = None, max_tokens: int = _ANSWER_TOKENS
    ) -> Answer:
        """A new salt gives an empty prefix cache, and leaves nothing that other callers can hit."""
        salted = replace(handoff, cache_salt=salt or secrets.token_hex(16))
        sampling = {"max_tokens": max_tokens, "temperature": 0}
        return self.client.generate(salted, sampling, timeout=self.timeout).result()
