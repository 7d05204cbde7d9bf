"""Reads `cases.json`, whose format docs/conformance.md describes, and runs it on this library."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, Literal

from google.protobuf.json_format import ParseDict

from mmhandoff.core import (
    CheckedHandoff,
    InvalidHandoffError,
    InvalidRequestError,
    LimitExceededError,
    Limits,
    MMHandoffError,
    ModelIdentity,
    check,
    from_bytes,
    wire,
)
from mmhandoff.v1 import model_pb2


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    model: str  # cases for different models may share a name
    receiver: ModelIdentity
    handoff: bytes
    rules: Sequence[str] = ()  # a refusal must name one of these; empty for a valid handoff
    limits: Mapping[str, int] = field(default_factory=dict)
    windows: Sequence[Mapping[str, Any]] = ()
    next_position: int | None = None
    features: Sequence[str] = ()  # `rules` holds only for a receiver that has all of these
    refused_windows: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True)
class Outcome:
    name: str
    model: str | None
    status: Literal["passed", "failed", "skipped"]
    reason: str = ""


class Failed(Exception):
    """The receiver did not do what the case says."""


class Skipped(Exception):
    """The case cannot be put to this receiver."""


def load_cases(*, with_features: bool = False) -> list[Case]:
    """The cases for every receiver; `with_features` adds those that need an optional feature."""
    kit = json.loads(files("mmhandoff.conformance").joinpath("cases.json").read_bytes())
    models = {
        name: wire.read(ParseDict(fields, model_pb2.ModelIdentity()), ModelIdentity)
        for name, fields in (kit["models"] | kit["feature_models"]).items()
    }
    return [
        Case(
            **case | {"handoff": base64.b64decode(case["handoff"])}, receiver=models[case["model"]]
        )
        for case in kit["cases"] + (kit["feature_cases"] if with_features else [])
    ]


def outcome_of(case: Case, attempt: Callable[[Case], None]) -> Outcome:
    try:
        attempt(case)
    except Skipped as reason:
        return Outcome(case.name, case.model, "skipped", str(reason))
    except (Failed, MMHandoffError) as reason:
        return Outcome(case.name, case.model, "failed", str(reason))
    return Outcome(case.name, case.model, "passed")


def require_refusal(case: Case, who: str, call: Callable[[], object]) -> None:
    """`call` must fail under one of the case's rules, with that rule's status code."""
    expected = " or ".join(case.rules)
    try:
        call()
    except MMHandoffError as error:
        if error.rule not in case.rules:
            raise Failed(f"{who} must refuse it as {expected}, but said {error}") from None
        kind = LimitExceededError if error.rule.startswith("limit.") else InvalidHandoffError
        if error.code != kind.code:
            raise Failed(f"{who} gave {error.rule} as {error.code}, not {kind.code}") from None
    else:
        raise Failed(f"{who} accepted it, but must refuse it as {expected}")


def run_on_library() -> Iterator[Outcome]:
    return (outcome_of(case, _attempt) for case in load_cases(with_features=True))


def checked(case: Case) -> CheckedHandoff:
    return check(from_bytes(case.handoff), model=case.receiver, limits=Limits(**case.limits))


def _attempt(case: Case) -> None:
    if case.rules:
        require_refusal(case, "check", lambda: checked(case))
        return
    prompt = checked(case)
    rows = [item.rows.array() for item in prompt.handoff.items]
    for expected in case.windows:
        start, stop = expected["start"], expected["stop"]
        window = prompt.window(start, stop, pad_to=expected["size"])
        for name, found in (
            ("token_ids", window.token_ids[: stop - start]),
            ("positions", window.positions[..., : stop - start]),
            ("media_mask", window.media_mask),
            ("rows", window.gather(rows)),
        ):
            if found.tolist() != expected[name]:
                raise Failed(f"[{start}, {stop}) has {name} {found.tolist()}, not {expected[name]}")
    for expected in case.refused_windows:
        _require_uncut(prompt, expected)
    following = prompt.decode_positions(prompt.num_tokens, prompt.num_tokens + 1)
    if (following != case.next_position).any():
        raise Failed(f"the next token is at {following.ravel().tolist()}, not {case.next_position}")


def _require_uncut(prompt: CheckedHandoff, expected: Mapping[str, Any]) -> None:
    start, stop, index = expected["start"], expected["stop"], expected["index"]
    if (cuts := list(prompt.nearest_cuts(index))) != expected["nearest_cuts"]:
        raise Failed(f"the cuts nearest {index} are {expected['nearest_cuts']}, not {cuts}")
    try:
        prompt.window(start, stop)
    except InvalidRequestError as error:
        if error.rule != "window.inside_run":
            raise
    else:
        raise Failed(f"[{start}, {stop}) was sliced, but it cuts a run at {index}")
