"""Runs `mmhandoff check`: compares the services with the model in one process, for a verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mmhandoff.adapters.models.families import served_types
from mmhandoff.client import Client
from mmhandoff.core import InternalError, InvalidRequestError, wire
from mmhandoff.diagnostics.cases import CONTROL, FAILED, PASSED, WHOLE, Cases, Outcome
from mmhandoff.diagnostics.wording import one_line
from mmhandoff.v1 import prefill_pb2

if TYPE_CHECKING:
    from mmhandoff.diagnostics.reference import Reference

# Chunks change the order of sums, so half floats differ by rounding. docs/tools.md has figures.
TOLERANCES = {"float32": 1e-4, "float16": 3e-2, "bfloat16": 2.5e-1}
INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True, kw_only=True)
class Report:
    verdict: str
    model: str
    model_type: str
    engine: str
    dtype: str
    chunk_tokens: int | None
    tolerance: float
    proved: list[str]  # kinds of media
    not_proved: list[str]  # the others that the model takes
    allow_flag: str | None  # for the services, if an unlisted type has passed
    notes: list[str]
    cases: list[Outcome]


def check_parity(
    client: Client,
    prefill: prefill_pb2.PrefillServiceInfoResponse,
    bodies: Sequence[dict[str, Any]],
    *,
    model: str,
    device: str,
    tolerance: float | None,
    chunk_tokens: int | None,
    timeout: float | None,
    on_progress: Callable[[int], object],
) -> Report:
    """Each body is one user turn. `model` is loaded whole in this process, as the reference."""
    served = prefill.info.model
    reference = _load_reference(model, served.dtype, device)
    if reference.model_type != served.family:
        message = f"{model!r} is a {reference.model_type}, but prefill serves a {served.family}"
        raise InvalidRequestError("model.mismatch", message)
    tolerance = TOLERANCES[served.dtype] if tolerance is None else tolerance
    is_listed = served.family in served_types()
    outcomes = []
    for body in bodies:
        cases = Cases(
            client=client,
            reference=reference,
            body=body,
            tolerance=tolerance,
            chunk_tokens=chunk_tokens,
            prefix_reuse=prefill.prefix_reuse,
            is_listed=is_listed,
            timeout=timeout,
        )
        for outcome in cases.outcomes() if is_listed or len(bodies) == 1 else _if_served(cases):
            outcomes.append(outcome)
            on_progress(len(outcomes))
    controls = [each for each in outcomes if each.case == CONTROL]
    verdict = PASSED if {each.result for each in controls} == {PASSED} else INCONCLUSIVE
    if any(each.result == FAILED for each in outcomes):
        verdict = FAILED
    proved = [kind for each in controls for kind in each.media if verdict == PASSED]
    may_allow = verdict == PASSED and not is_listed
    return Report(
        verdict=verdict,
        model=model,
        model_type=served.family,
        engine=prefill.info.engine,
        dtype=served.dtype,
        chunk_tokens=chunk_tokens,
        tolerance=tolerance,
        proved=proved,
        not_proved=[kind for kind in modalities_of(prefill) if kind not in proved],
        allow_flag=f"--allow-model-type {served.family}" if may_allow else None,
        notes=reference.notes,
        cases=outcomes,
    )


def modalities_of(prefill: prefill_pb2.PrefillServiceInfoResponse) -> list[str]:
    return list(wire.read_identity(prefill.info.model).format.pad_ids)


def _if_served(cases: Cases) -> Iterator[Outcome]:
    """An unlisted type's config can name a kind that the encoder refuses, which harms nobody."""
    try:
        yield from cases.outcomes()
    except InvalidRequestError as error:
        if cases.was_encoded:
            raise
        outcome = Outcome(WHOLE, cases.media)
        outcome.miss(f"the encoder refuses it: {one_line(error)}")
        yield outcome


def _load_reference(model: str, dtype: str, device: str) -> Reference:
    from mmhandoff.adapters.models.hub import model_folder
    from mmhandoff.adapters.models.weight_files import quantisation_method
    from mmhandoff.diagnostics.reference import Reference

    folder = model_folder(model)
    advice = "give the unquantised release as --model, and a --tolerance that allows for that"
    try:
        reference = Reference(folder, dtype, device)
    except InternalError as error:
        if not (method := quantisation_method(folder)):
            raise
        message = f"{model!r} is quantised with {method}, and {error.message}; {advice}"
        raise InvalidRequestError("reference.unsupported", message) from None
    if method := quantisation_method(folder):
        reference.notes.append(
            f"the reference is quantised with {method}, which transformers may not read as the "
            f"engine does; if log-probs alone differ, {advice}"
        )
    return reference
