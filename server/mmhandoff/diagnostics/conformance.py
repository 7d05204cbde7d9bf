"""Runs the cases on a prefill service, fitted to the model and the limits that it declares."""

from __future__ import annotations

import secrets
from contextlib import suppress
from dataclasses import fields, replace

from mmhandoff.client import Client
from mmhandoff.conformance.cases import (
    Case,
    Failed,
    Outcome,
    Skipped,
    load_cases,
    outcome_of,
    require_refusal,
)
from mmhandoff.core import (
    Handoff,
    InvalidRequestError,
    LimitExceededError,
    Limits,
    MMHandoffError,
    ModelIdentity,
    from_bytes,
    violations,
    wire,
)
from mmhandoff.core.rules import header
from mmhandoff.diagnostics.fitting import after_text, fit, past_limit, suits

# Between float32 answers with and without a prefix hit. Half precision is too noisy to compare.
_TOLERANCE = 1e-3
_MIN_VOCAB_SIZE = 16
_MAX_ROW_WIDTH = 1 << 20
_MAX_CHUNK_TOKENS = 1 << 14  # of a prompt that is sent to put a chunk's end inside a run


def run_on_service(client: Client, timeout: float) -> list[Outcome]:
    """One outcome for each case name. It raises if the service cannot be tested at all."""
    service = _Service(client, timeout)
    by_name: dict[str, list[Case]] = {}
    for case in load_cases(with_features=True):
        by_name.setdefault(case.name, []).append(case)
    outcomes, refusals = [], []
    for name, cases in by_name.items():
        suitable = [case for case in cases if suits(_parsed(case), case.receiver, service.model)]
        if not cases[0].rules and all(map(service.lacks, cases)):
            refusals.append(service.refusal_of((suitable or cases)[0]))
        elif suitable:
            outcomes.append(outcome_of(suitable[0], service.attempt))
        else:
            reason = f"it is for other kinds of model: {', '.join(case.model for case in cases)}"
            outcomes.append(Outcome(name, None, "skipped", reason))
    # Otherwise low enough limits would let a service pass by refusing everything.
    valid = [outcome for outcome in outcomes if outcome.name.startswith("valid/")]
    if all(outcome.status == "skipped" for outcome in valid):
        raise _unusable(valid[0].reason)
    return outcomes + refusals


def _unusable(reason: str) -> InvalidRequestError:
    message = f"no valid case can be fitted to what the service declares: {reason}"
    return InvalidRequestError("conformance.target_unusable", message)


def _parsed(case: Case) -> Handoff:
    if "wire.malformed" in case.rules:
        return Handoff(model=case.receiver, token_ids=())
    return from_bytes(case.handoff)


class _Service:
    def __init__(self, client: Client, timeout: float) -> None:
        self._client, self._timeout = client, timeout
        described = client.prefill_info(timeout=timeout)
        self.model = wire.read(described.info.model, ModelIdentity)
        for broken in header.identity(self.model):
            raise _unusable(str(broken))
        vocab_size, width = self.model.format.vocab_size, self.model.row_width
        if vocab_size < _MIN_VOCAB_SIZE or width > _MAX_ROW_WIDTH:
            raise _unusable(f"a vocabulary of {vocab_size}, and rows {width} wide")
        self._declared = dict(described.info.limits)
        self._limits = Limits(
            **{each.name: self._declared.get(each.name, 1 << 63) for each in fields(Limits)}
        )
        self._compares = self.model.dtype == "float32"
        self._features = set(described.info.features)

    def lacks(self, case: Case) -> str:
        """The features that the case needs and the service does not declare, as text."""
        return ", ".join(repr(name) for name in case.features if name not in self._features)

    def refusal_of(self, case: Case) -> Outcome:
        """For a valid case that requires a feature which the service lacks."""
        handoff = from_bytes(case.handoff)
        # The version is judged first, so the rest need not fit.
        if suits(handoff, case.receiver, self.model):
            handoff = fit(handoff, case.receiver, self.model)
        handoff = _salted(replace(handoff, model=self.model))
        refused = replace(case, rules=["version.feature_unsupported"])
        outcome = outcome_of(refused, lambda case: self._require_refusal(case, handoff))
        reason = f"the service lacks {self.lacks(case)}, so {outcome.reason or 'it refused it'}"
        return replace(outcome, reason=reason)

    def attempt(self, case: Case) -> None:
        if lacking := self.lacks(case):
            raise Skipped(f"the service lacks {lacking}")
        handoff = self._fitted(case)
        if case.rules:
            self._require_refusal(case, handoff)
            return
        try:
            self._check(handoff)
            cold = self._first_logprob(handoff)
            if case.name.startswith("fault/"):
                self._resume(case, handoff, cold)
                if case.refused_windows:
                    self._cross_a_chunk(case, handoff)
        except MMHandoffError as error:
            raise Failed(f"it is valid, but the service said {error}") from None

    def _require_refusal(self, case: Case, handoff: Handoff) -> None:
        # A strict Check does not prove that Generate is strict.
        require_refusal(case, "Check", lambda: self._check(handoff))
        require_refusal(case, "Generate", lambda: self._first_logprob(handoff))

    def _fitted(self, case: Case) -> Handoff:
        if "wire.malformed" in case.rules:
            raise Skipped("it cannot be parsed, so it cannot be fitted")
        handoff = fit(from_bytes(case.handoff), case.receiver, self.model)
        for name in case.limits:
            handoff = past_limit(handoff, name, self._declared)
        # Fitting can cure a fault, when two pad ids become one, or add one, under a low limit.
        found = violations(handoff, model=self.model, limits=self._limits)
        if stray := [each for each in found if each.rule not in case.rules]:
            raise Skipped(f"for this service it breaks {stray[0]}")
        if case.rules and not found:
            raise Skipped("for this model it is valid")
        return _salted(handoff)

    def _cross_a_chunk(self, case: Case, handoff: Handoff) -> None:
        """Add text in front, so that the first chunk ends inside a run unless there is a hit."""
        chunk_tokens, run = self._declared.get("chunk_tokens", 0), handoff.items[0].runs[0]
        if not 0 < chunk_tokens <= _MAX_CHUNK_TOKENS:
            return
        length = -(run.offset + run.length // 2) % chunk_tokens
        longer = _salted(after_text(handoff, length))
        with suppress(LimitExceededError):  # a chunk may be longer than the model's context
            self._resume(case, longer, self._first_logprob(longer), length)

    def _resume(self, case: Case, handoff: Handoff, cold: float, num_added: int = 0) -> None:
        """Windows cannot be seen from outside, but a prefix hit chooses where the first begins."""
        found = {"when it came again": self._first_logprob(handoff)}
        # Other rows make another item, so the hit that this leaves ends at the first pad.
        decoy = fit(from_bytes(case.handoff), case.receiver, self.model, seed=1)
        decoy = _salted(after_text(decoy, num_added) if num_added else decoy)
        self._first_logprob(decoy)
        following = replace(handoff, cache_salt=decoy.cache_salt)
        found["after the same prompt with other rows"] = self._first_logprob(following)
        for when, logprob in found.items():
            if self._compares and not abs(logprob - cold) <= _TOLERANCE:
                raise Failed(f"the first log-prob was {cold:.5f}, but {logprob:.5f} {when}")

    def _check(self, handoff: Handoff) -> None:
        self._client.check(handoff, timeout=self._timeout)

    def _first_logprob(self, handoff: Handoff) -> float:
        answer = self._client.generate(handoff, {"max_tokens": 1}, timeout=self._timeout).result()
        if (found := answer.usage.prompt_tokens) != (sent := len(handoff.token_ids)):
            raise Failed(f"Generate ran a prompt of {found} tokens, but was sent {sent}")
        if (counts := (len(answer.token_ids), len(answer.logprobs))) != (1, 1):
            raise Failed(f"Generate gave {counts[0]} tokens and {counts[1]} log-probs, not one")
        return answer.logprobs[0]


def _salted(handoff: Handoff) -> Handoff:
    """Under a new salt, it shares no cache entry with real traffic or with another case."""
    return replace(handoff, cache_salt=f"conformance-{secrets.token_hex(8)}")
