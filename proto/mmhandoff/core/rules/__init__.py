"""The table of rules. Sender and receiver run the same ones. docs/protocol.md lists their ids."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from mmhandoff.core.errors import Violation
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.limits import Limits
from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.rules import groups, header, items, mrope, runs, sizes
from mmhandoff.core.tensor import Array


@dataclass
class _Given:
    handoff: Handoff
    limits: Limits
    receiver: ModelIdentity | None = None
    compatible_digests: Collection[str] = ()

    @cached_property
    def ids(self) -> Array:
        """Made lazily, so that the limit on the prompt's length is checked first."""
        ids = self.handoff.token_ids
        return np.array(ids, None if len(ids) else np.int64)


class Rule(NamedTuple):
    """`violations` goes by `stage`, and `every_violation` by `premises`.

    `premises` are patterns. The rule cannot run after a fault whose id or field matches one.
    """

    stage: int
    subject: str
    premises: tuple[str, ...]
    run: Callable[[_Given], Iterable[Violation]]


def _same_model(given: _Given) -> Iterable[Violation]:
    if given.receiver is None:
        return ()
    return header.same_model(given.handoff.model, given.receiver, given.compatible_digests)


_VERSION = ("version.*_unsupported",)  # another version may have other rules
_BOUNDED = (*_VERSION, "limit.prompt_tokens", "limit.items", "limit.runs", "limit.extension_bytes")
_PADS = (*_BOUNDED, "model.modalities_invalid")
_FORMAT = (
    *(*_PADS, "model.scheme_unsupported", "model.label_unsupported"),
    "model.format.spatial_merge_size",
)
_GRIDS = (*_FORMAT, "item.modality_unsupported", "item.grid_invalid", "retention.*")
_ROWS = (*_GRIDS, "model.dtype_unsupported", "model.hidden_size", "runs.empty")
_GROUPS = (*_GRIDS, "model.format.group_*", "runs.empty", "groups.count_*", "groups.rows_*")
_LAYOUT = (
    *(*_GROUPS, "prompt.empty", "mrope.*", "runs.*", "rows.grid_mismatch"),
    *("groups.*", "timestamps.tokens_*", "markers.*"),
)
_VOCABULARY = (*_PADS, "model.format.vocab_size")
_SCHEME = (*_BOUNDED, "model.scheme_unsupported")

RULES = (
    Rule(1, "the version", (), lambda g: header.version(g.handoff.version)),
    Rule(2, "the model", _VERSION, lambda g: header.identity(g.handoff.model)),
    Rule(2, "sizes", _VERSION, lambda g: sizes.counts(g.handoff, g.limits)),
    Rule(3, "the receiver's model", (), _same_model),
    Rule(4, "token ids", _VOCABULARY, lambda g: header.prompt(g.handoff, g.ids)),
    Rule(4, "features", _PADS, lambda g: header.features(g.handoff)),
    Rule(5, "the shape of positions", _SCHEME, lambda g: mrope.shape(g.handoff)),
    Rule(5, "grids", _FORMAT, lambda g: items.description(g.handoff)),
    Rule(5, "runs", _PADS, lambda g: runs.placement(g.handoff, g.ids)),
    Rule(5, "extensions", _BOUNDED, lambda g: sizes.extensions(g.handoff, g.limits)),
    Rule(6, "rows", _ROWS, lambda g: items.rows(g.handoff, g.limits)),
    Rule(6, "special tokens", _PADS, lambda g: runs.special_tokens(g.handoff, g.ids)),
    Rule(6, "frame groups", _GRIDS, lambda g: groups.table(g.handoff)),
    Rule(7, "timestamp tokens and markers", _GROUPS, lambda g: groups.in_prompt(g.handoff, g.ids)),
    Rule(8, "the values of positions", _LAYOUT, lambda g: mrope.values(g.handoff)),
)
_STAGES = [tuple(stage) for _, stage in groupby(RULES, lambda rule: rule.stage)]


def violations(
    handoff: Handoff,
    *,
    model: ModelIdentity | None = None,
    compatible_digests: Collection[str] = (),
    limits: Limits | None = None,
) -> tuple[Violation, ...]:
    """The faults that `check` would raise, or an empty tuple. The arguments are those of `check`.

    Rules run in stages, each of which relies on those before it. The first stage that finds a
    fault is the last to run, so the result holds causes rather than their consequences.
    """
    given = _Given(handoff, limits or Limits(), model, compatible_digests)
    for stage in _STAGES:
        if found := tuple(violation for rule in stage for violation in rule.run(given)):
            return found
    return ()


def every_violation(handoff: Handoff) -> tuple[list[Violation], dict[str, str]]:
    """The faults of every stage; and for each subject left unjudged, the fault that blocked it."""
    given, found, unjudged = _Given(handoff, Limits()), list[Violation](), {}
    for rule in RULES:
        obstacles = (
            fault.rule
            for fault, pattern in product(found, rule.premises)
            if fnmatchcase(fault.rule, pattern) or fnmatchcase(fault.field, pattern)
        )
        if obstacle := next(obstacles, None):
            unjudged[rule.subject] = obstacle
        else:
            found += rule.run(given)
    return found, unjudged
