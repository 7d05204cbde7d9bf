"""The cases that `mmhandoff check` runs on one question, using only calls that any caller has.

Filler text moves a chosen token to a chunk cut, and a primer decides where a prefix-cache hit ends.
Each answer is then compared with the reference's.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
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
    MMHandoffError,
    Span,
    UnavailableError,
)
from mmhandoff.diagnostics import primers
from mmhandoff.diagnostics.compare import DIFFERS, SAME, compare
from mmhandoff.diagnostics.filler import FILLERS, NO_FILLER, Filler
from mmhandoff.diagnostics.prompt import Prompt, prompt_of
from mmhandoff.diagnostics.wording import one_line

if TYPE_CHECKING:
    from mmhandoff.diagnostics.reference import Question, Reference, Scores

PASSED, FAILED, NOT_EXERCISED = "passed", "failed", "not exercised"
LAYOUT = {"tokens": "ids", "positions": "positions", "delta": "delta"}
WHOLE, CONTROL = "the prompt as it is", "control: wrong rows show"

_ANSWER_TOKENS = 8  # all but the first are placed by the delta
_TAIL_TOKENS = 9  # too few for most engines to run without padding
_SHIFTS = 4
_ROUNDING = 1e-4  # in float32; a smaller gap says nothing of its cause
# What a faulty service says to a valid request. Other errors end the check.
_SYMPTOMS = (InternalError, InvalidHandoffError, CorruptDataError, UnavailableError)
_UNDECLARED = (
    "the model attends both ways within a run of media, but its handoffs do not say so and prefill "
    "attended only backwards; register its family with attends_both_ways=True"
)
_IGNORED = "prefill attended only backwards within a run that the handoff calls uncuttable"


@dataclass
class Outcome:
    case: str
    media: list[str]  # the kinds in its prompt
    result: str = PASSED
    index: int | None = None  # where the chunk was cut, or the hit ended
    layout: dict[str, str] = field(default_factory=dict)
    logprob_gap: float | None = None
    notes: list[str] = field(default_factory=list)

    def fail(self, why: str) -> None:
        self.result = FAILED
        self.notes.append(why)

    def miss(self, why: str) -> None:
        """The case did not test what it is meant to. An earlier failure stands."""
        self.result = FAILED if self.result == FAILED else NOT_EXERCISED
        self.notes.append(why)


_Case = tuple[str, Callable[[Outcome], object]]


@dataclass(frozen=True)
class _Asked:
    """The question as it was encoded, after some filler."""

    filler: Filler
    handoff: Handoff
    stop: int | None = None  # of a prompt that was ended early, counted back from its real end

    @property
    def first_pad(self) -> int:
        return self.handoff.items[0].runs[0].offset

    @property
    def uncuttable(self) -> list[Span]:
        kinds = self.handoff.model.format.uncuttable
        return [run for item in self.handoff.items if item.modality in kinds for run in item.runs]


@dataclass(kw_only=True)
class Cases:
    client: Client
    reference: Reference
    body: dict[str, Any]
    tolerance: float
    chunk_tokens: int | None
    prefix_reuse: bool
    is_listed: bool
    timeout: float | None
    _question: Question = field(init=False)
    _held: ExitStack = field(default_factory=ExitStack)
    _salt: str = field(default_factory=lambda: secrets.token_hex(16))
    _layouts: dict[Filler, Prompt] = field(default_factory=dict)
    _encoded: dict[Filler, _Asked] = field(default_factory=dict)

    @property
    def media(self) -> list[str]:
        return list(dict.fromkeys(part["type"] for part in self._content if part["type"] != "text"))

    @property
    def was_encoded(self) -> bool:
        return bool(self._encoded)

    @property
    def _content(self) -> list[dict[str, Any]]:
        return list(self.body["messages"][0]["content"])

    def outcomes(self) -> Iterator[Outcome]:
        with self._held:
            yield self._attempt(WHOLE, self._whole)
            if not (asked := self._encoded.get(NO_FILLER)):
                return
            for case, run in (*self._cuts(asked), *self._hits(asked)):
                yield self._attempt(case, run)
            yield self._attempt(CONTROL, lambda outcome: self._control(outcome, asked))

    def _attempt(self, case: str, run: Callable[[Outcome], object]) -> Outcome:
        outcome = Outcome(case, self.media)
        try:
            run(outcome)
        except MMHandoffError as error:
            if isinstance(error, LimitExceededError) and self.was_encoded:
                outcome.miss(one_line(error))
            elif _is_symptom(error):
                outcome.fail(one_line(error))
            else:
                raise
        return outcome

    def _whole(self, outcome: Outcome) -> None:
        asked = self._encode(NO_FILLER)  # first, since the encoder explains bad media better
        self._question = self.reference.ask(self._content, self.body["mm_processor_kwargs"])
        answer = self._judge(outcome, asked)
        gap = self._gap(asked, answer)
        if gap < _ROUNDING or (self.is_listed and outcome.result == PASSED):
            return
        # A half float's tolerance could hide wrongly causal attention, so see which is nearer.
        causal = self._question.scores_if_causal(NO_FILLER, answer.token_ids, slice(None))
        if causal and _gap(causal, answer) < gap / 2:
            outcome.fail(_IGNORED if asked.uncuttable else _UNDECLARED)

    def _cuts(self, asked: _Asked) -> Iterator[_Case]:
        # Once an engine has moved a cut, nobody knows where its later ones fall.
        run = next(iter(asked.uncuttable), asked.handoff.items[-1].runs[-1])
        yield "chunk cut at first pad", lambda o: self._cut(o, asked, asked.first_pad)
        if run.length > 1:
            middle = run.offset + run.length // 2
            yield "chunk cut inside a run", lambda o: self._cut(o, asked, middle)
        yield "chunk cut after last pad", lambda o: self._cut(o, asked, run.stop)

    def _cut(self, outcome: Outcome, asked: _Asked, index: int) -> None:
        if not self.chunk_tokens:
            outcome.miss("the service does not state its chunk size; give it as --chunk-tokens")
        elif shifted := self._shifted(asked, index):
            outcome.index = index + shifted.first_pad - asked.first_pad
            answer = self._judge(outcome, shifted)
            if outcome.result == PASSED and _around(outcome.index, shifted.uncuttable):
                self._show_that_it_moved(outcome, shifted, answer, outcome.index)
        else:
            outcome.miss("no text before the media brought this token to a cut")

    def _show_that_it_moved(self, outcome: Outcome, asked: _Asked, answer: Answer, at: int) -> None:
        """A caller cannot see a cut, but it can see that the answer is not that of a cut run."""
        cut = self._question.scores_if_causal(asked.filler, answer.token_ids, slice(at, at + 1))
        if cut and (gap := _gap(cut, answer)) > self.tolerance:
            shift = f"one at {at:,} would have shifted a log-prob by {gap:.1e}"
            outcome.notes.append(f"the cut was moved; {shift}")
        else:
            outcome.miss("it was compared, but a cut in this run is not known to show")

    def _shifted(self, asked: _Asked, index: int) -> _Asked | None:
        """With text before the media, so that the token at `index` begins a chunk."""
        for filler in FILLERS:
            shifted = asked
            for _ in range(_SHIFTS):
                moved = shifted.first_pad - asked.first_pad
                if not (short := -(index + moved) % (self.chunk_tokens or 1)):
                    return shifted
                if shifted.filler.length and not moved:
                    break
                try:
                    shifted = self._encode(replace(filler, length=shifted.filler.length + short))
                except InvalidRequestError:  # the template takes no text there
                    break
        return None

    def _hits(self, asked: _Asked) -> Iterator[_Case]:
        handoff = asked.handoff
        runs = [run for item in handoff.items for run in item.runs]

        def first_pad(outcome: Outcome) -> None:
            # A cache of whole blocks can stop there only if a block does, as at a chunk cut.
            shifted = self._shifted(asked, asked.first_pad) or asked
            start = shifted.first_pad
            self._hit(outcome, shifted, primers.before_the_media, lambda end: end == start)

        def inside(outcome: Outcome) -> None:
            is_whole = runs[0] in asked.uncuttable
            shifted = (is_whole and self._shifted(asked, asked.first_pad)) or asked
            self._hit_in_run(outcome, self._inline(shifted), primers.inside_a_run, 0)

        def last_pad(outcome: Outcome) -> None:
            shifted = self._shifted(asked, runs[-1].stop - 1) or asked
            ended = primers.ending_with_the_media(shifted.handoff)
            stop = len(ended.token_ids) - len(shifted.handoff.token_ids)
            shifted = replace(shifted, handoff=ended, stop=stop or None)
            self._hit_in_run(outcome, shifted, lambda real: real, -1)

        def parting(
            primer: Callable[[Handoff], Handoff], low: int, high: int
        ) -> Callable[[Outcome], object]:
            return lambda outcome: self._hit(outcome, asked, primer, lambda end: low <= end < high)

        def other_rows(outcome: Outcome) -> None:
            self._hit(outcome, self._inline(asked), primers.with_other_rows, lambda _: True)

        yield "prefix hit to first pad", first_pad
        can_part = primers.can_part_inside_a_run(handoff)
        yield "prefix hit into a run", inside if can_part else last_pad
        if can_part and runs[-1] in asked.uncuttable:
            yield "prefix hit to last pad", last_pad
        for number, item in enumerate(handoff.items):
            if len(item.groups) > 1 and item.groups[-1].timestamp_tokens:
                span = item.runs[0].offset + 1, item.runs[-1].stop
                primer = partial(primers.before_the_last_frame, number=number)
                yield "prefix hit to last frame", parting(primer, *span)
                break
        length = len(handoff.token_ids)
        text = runs[-1].stop + len(handoff.model.format.group_end_ids) + 1
        tail = min(max(length - _TAIL_TOKENS, text), length - 1)
        primer = partial(primers.with_another_token, index=tail)
        yield "prefix hit past media", parting(primer, runs[-1].stop, length)
        yield "prefix of other media", other_rows

    def _hit_in_run(
        self, outcome: Outcome, asked: _Asked, primer_of: Callable[[Handoff], Handoff], number: int
    ) -> None:
        """The primer matches into run `number`. A hit may end there unless it is uncuttable."""
        runs = [run for item in asked.handoff.items for run in item.runs]
        if (run := runs[number]) not in asked.uncuttable:
            self._hit(outcome, asked, primer_of, lambda end: bool(_around(end, runs)))
            return
        self._hit(outcome, asked, primer_of, lambda end: end > 0)
        if outcome.result == PASSED and (outcome.index or 0) <= run.offset:
            outcome.notes.append(f"the hit was moved back, out of the uncuttable run {run}")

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
            if _is_bad_window(error):
                raise
            outcome.miss(f"the request that fills the cache was refused: {one_line(error)}")
            return
        outcome.index = self._judge(outcome, asked, salt).usage.cached_tokens
        if run := _around(outcome.index, asked.uncuttable):
            outcome.fail(f"the hit ended inside the uncuttable run {run}")
        elif not is_as_named(outcome.index):
            outcome.miss(f"it was compared, but the service reused {outcome.index:,} tokens")

    def _control(self, outcome: Outcome, asked: _Asked) -> None:
        wrong = self._answer(primers.with_other_rows(self._inline(asked).handoff))
        outcome.logprob_gap = self._gap(asked, wrong)
        if outcome.logprob_gap <= self.tolerance:
            outcome.miss("reversing an item's rows moved no log-prob by more than the tolerance")

    def _judge(self, outcome: Outcome, asked: _Asked, salt: str | None = None) -> Answer:
        if asked.filler not in self._layouts:
            self._layouts[asked.filler] = Prompt(*self._question.layout(asked.filler))
        whole = self._encoded[asked.filler].handoff
        findings = compare(self._layouts[asked.filler], prompt_of(whole))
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
        return _gap(self._question.scores(asked.filler, answer.token_ids, asked.stop), answer)

    def _encode(self, filler: Filler) -> _Asked:
        """All cases share one new salt, so the tower runs once, and no earlier rows are reused."""
        if filler not in self._encoded:
            own = {"messages": filler.messages(self._content), "cache_salt": self._salt}
            encoded = self.client.encode(self.body | own, timeout=self.timeout)
            self._encoded[filler] = _Asked(filler, self._held.enter_context(encoded))
        return self._encoded[filler]

    def _inline(self, asked: _Asked) -> _Asked:
        return replace(asked, handoff=self.client.fetch(asked.handoff, timeout=self.timeout))

    def _answer(
        self, handoff: Handoff, salt: str | None = None, max_tokens: int = _ANSWER_TOKENS
    ) -> Answer:
        """A new salt gives an empty prefix cache, and leaves nothing that other callers can hit."""
        salted = replace(handoff, cache_salt=salt or secrets.token_hex(16))
        sampling = {"max_tokens": max_tokens, "temperature": 0}
        return self.client.generate(salted, sampling, timeout=self.timeout).result()


def _gap(scores: Scores, answer: Answer) -> float:
    """The largest difference in log-prob between the reference and the answer."""
    chosen, best = scores
    # If a greedy answer passed over a better token, one of the two is out by half its lead.
    return float(np.maximum(np.abs(chosen - answer.logprobs), (best - chosen) / 2).max())


def _around(index: int, runs: list[Span]) -> Span | None:
    return next((run for run in runs if run.offset < index < run.stop), None)


def _is_symptom(error: MMHandoffError) -> bool:
    is_ours = error.rule.startswith("reference.")
    return _is_bad_window(error) or (isinstance(error, _SYMPTOMS) and not is_ours)


def _is_bad_window(error: MMHandoffError) -> bool:
    """The core has refused what the engine asked of it. No caller chooses a window."""
    return error.rule.startswith("window.")
