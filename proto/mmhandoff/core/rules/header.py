"""Rules on the version, the model and the token ids."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from operator import attrgetter

import numpy as np

from mmhandoff.core import shapes
from mmhandoff.core.errors import Violation
from mmhandoff.core.handoff import MAJOR, Handoff, Version
from mmhandoff.core.model import (
    FRAME_LABELS,
    NORMAL_FORMS,
    POSITION_SCHEMES,
    ModelIdentity,
    PromptFormat,
)
from mmhandoff.core.tensor import ROW_DTYPES, Array

_REQUIRED_FACTS = (
    "family",
    "vision_digest",
    "tokenizer_digest",
    "processor_digest",
    "hidden_size",
    "format.vocab_size",
    "format.spatial_merge_size",
)


def version(version: Version) -> Iterator[Violation]:
    if version.major != MAJOR:
        yield Violation(
            "version.major_unsupported",
            f"the handoff is of major version {version.major}, but this release reads {MAJOR}",
            "version.major",
        )
    if unknown := [name for name in version.required_features if name not in shapes.FEATURES]:
        message = f"the handoff requires {', '.join(map(repr, unknown))}, which this release lacks"
        yield Violation("version.feature_unsupported", message, "version.required_features")


def features(handoff: Handoff) -> Iterator[Violation]:
    """Every feature in use must be listed as required, or an older receiver would misread it.

    Plain pruning is left to the rule `retention.unsupported`.
    """
    named = (*handoff.version.required_features, shapes.PLAIN_PRUNING)
    if missing := [name for name in shapes.features_used(handoff) if name not in named]:
        message = f"the handoff uses {', '.join(map(repr, missing))}, which it does not require"
        yield Violation("version.feature_missing", message, "version.required_features")


def identity(model: ModelIdentity) -> Iterator[Violation]:
    if model.position_scheme not in POSITION_SCHEMES:
        yield Violation(
            "model.scheme_unsupported",
            f"position scheme {model.position_scheme!r} is not {' or '.join(POSITION_SCHEMES)}",
            "model.position_scheme",
        )
    if model.dtype not in ROW_DTYPES:
        yield Violation(
            "model.dtype_unsupported",
            f"dtype {model.dtype!r} is not one of {', '.join(ROW_DTYPES)}",
            "model.dtype",
        )
    label = model.format.frame_label
    if label and (label not in FRAME_LABELS or model.format.timestamps_in_prompt):
        yield Violation(
            "model.label_unsupported",
            f"frame label {label!r} is not one of {', '.join(FRAME_LABELS)}, or stands beside "
            "timestamps_in_prompt",
            "model.format.frame_label",
        )
    yield from _modalities(model.format)
    required: tuple[str, ...] = _REQUIRED_FACTS
    if shapes.label_side(model.format) in FRAME_LABELS:
        required += ("format.group_start_ids", "format.group_end_ids")
    for path in required:
        if not attrgetter(path)(model):
            yield Violation("model.incomplete", f"the model's {path} is not set", f"model.{path}")


def _modalities(prompt_format: PromptFormat) -> Iterator[Violation]:
    """A modality that this release does not know is allowed here, and refused on an item."""
    taken, uncuttable = prompt_format.modalities, prompt_format.uncuttable
    pad_ids, problems = prompt_format.pad_ids, {}
    if taken and (not pad_ids or len(set(taken)) < len(taken)):
        problems["modalities"] = "must name image, video or audio, and nothing twice"
    # A misspelt name would leave its runs to be cut.
    if uncuttable and len(set(uncuttable).intersection(taken or pad_ids)) < len(uncuttable):
        problems["uncuttable"] = "must name only modalities that the model takes, and each once"
    for modality, pad in pad_ids.items():
        if not 0 <= pad < 1 << 32:
            problems[f"{modality}_pad_id"] = "must be an unsigned 32-bit number"
    for name, problem in problems.items():
        message = f"the model's format.{name} is {getattr(prompt_format, name)!r}, but {problem}"
        yield Violation("model.modalities_invalid", message, f"model.format.{name}")


def same_model(
    theirs: ModelIdentity, ours: ModelIdentity, compatible_digests: Collection[str] | None = None
) -> Iterator[Violation]:
    """Where the handoff's model, `theirs`, differs from `ours`.

    A receiver gives `compatible_digests`, even if empty. It accepts those digests, and any digest
    with the same normal form as its own. With None, `ours` is what the encoder itself reports for a
    lease, and the handoff must match that exactly.
    """
    if compatible_digests is None:
        for path in NORMAL_FORMS.values():
            if getattr(theirs, path) not in ("", getattr(ours, path)):
                yield _mismatch(path, getattr(theirs, path), getattr(ours, path))
    if theirs == ours:
        return
    for path in theirs.facts() | ours.facts():
        found, expected = map(attrgetter(path), (theirs, ours))
        if found != expected and not _is_accepted(path, theirs, ours, compatible_digests):
            yield _mismatch(path, found, expected)


def _is_accepted(
    path: str, theirs: ModelIdentity, ours: ModelIdentity, declared: Collection[str] | None
) -> bool:
    if declared is None or not path.endswith("_digest"):
        return False
    if getattr(theirs, path) in ([declared] if isinstance(declared, str) else declared):
        return True
    return "" != _normal_form(theirs, path) == _normal_form(ours, path)


def _normal_form(model: ModelIdentity, path: str) -> str:
    """A normal form is stated as "digest:form", and counts only if that digest is the model's."""
    stated: str = getattr(model, NORMAL_FORMS[path]) if path in NORMAL_FORMS else ""
    digest, _, form = stated.rpartition(":")
    return form if digest == getattr(model, path) else ""


def _mismatch(path: str, found: object, expected: object) -> Violation:
    message = f"the handoff was made with {path} {found!r} but is read with {expected!r}"
    if path == "dtype":
        message += "; give both services the same --dtype"
    elif path.endswith("_digest"):
        message += "; if the two can stand in for each other, give the first as --compatible-digest"
    return Violation("model.mismatch", message, f"model.{path}")


def prompt(handoff: Handoff, ids: Array) -> Iterator[Violation]:
    vocab_size = handoff.model.format.vocab_size
    if not len(ids):
        yield Violation("prompt.empty", "the prompt has no tokens", "token_ids")
    elif ids.dtype.kind not in "iu" or ids.ndim != 1:
        message = f"token ids are {ids.dtype} {list(ids.shape)} but must be a flat list of integers"
        yield Violation("prompt.token_out_of_range", message, "token_ids")
    elif ids.min() < 0 or ids.max() >= vocab_size:
        # A pad needs no embedding, and Kimi K2.5's for video has none.
        is_pad = np.isin(ids, list(handoff.model.format.pad_ids.values()))
        for index in np.flatnonzero((ids < 0) | ((ids >= vocab_size) & ~is_pad))[:1]:
            yield Violation(
                "prompt.token_out_of_range",
                f"token {index} has id {ids[index]} but the vocabulary has {vocab_size}",
                f"token_ids[{index}]",
            )
