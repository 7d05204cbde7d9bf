"""Each rule, broken alone by the conformance kit's cases, and what those cannot express."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from mmhandoff.conformance.cases import checked, load_cases
from mmhandoff.core import InvalidHandoffError, MMHandoffError, TensorHandle, check
from tests.support.layouts import Movie, Picture, edit, write
from tests.support.refusals import refused

GOOD = write(1, Movie(), 1, Picture(), 1)
CASES = load_cases(with_features=True)
INVALID = [case for case in CASES if case.rules and case.rules != ["wire.malformed"]]


def named(case):
    return f"{case.name}-{case.model}"


@pytest.mark.parametrize("case", INVALID, ids=named)
def test_a_case_breaks_its_rules_and_no_other_and_the_field_is_named(case):
    with pytest.raises(MMHandoffError) as caught:
        checked(case)
    assert sorted({each.rule for each in caught.value.violations}) == case.rules
    assert all(each.field for each in caught.value.violations)


@pytest.mark.parametrize("case", [case for case in INVALID if case.limits], ids=named)
def test_a_limit_admits_its_value_and_a_refusal_gives_both_numbers(case):
    [(name, limit)] = case.limits.items()
    checked(replace(case, limits={name: limit + 1}))
    with refused(case.rules[0], f": {limit + 1},", f"is {limit}"):
        checked(case)


@pytest.mark.parametrize("token", [-1, 9.7])
def test_a_token_id_that_the_wire_could_not_carry_is_refused(token):
    with refused("prompt.token_out_of_range"):
        check(edit(GOOD, "token_ids.0", token))


@pytest.mark.parametrize("path", GOOD.model.facts())
def test_each_fact_of_the_model_is_compared(path):
    ours = edit(GOOD.model, path, lambda fact: not fact if fact is True else fact * 2 or 7)
    with refused("model.mismatch", path):
        check(GOOD, model=ours)


def test_only_digests_can_be_declared_compatible():
    ours = replace(GOOD.model, vision_digest="other", name="another name")
    check(GOOD, model=ours, compatible_digests=["v"])
    with refused("model.mismatch", "dtype"):
        check(GOOD, model=replace(ours, dtype="float16"), compatible_digests=["v", "float32"])


def test_a_refusal_gives_both_lengths_and_the_likely_cause():
    longer = write(12_231)
    with pytest.raises(InvalidHandoffError) as caught:
        check(replace(longer, token_ids=longer.token_ids[:12_073]))
    assert str(caught.value) == (
        "mrope.length_mismatch: positions cover 12231 tokens but the prompt has 12073; "
        "was the prompt rebuilt after encoding?"
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -np.nan])
def test_what_is_not_finite_is_found_in_every_dtype(dtype, value):
    largest = ml_dtypes.finfo(dtype).max
    rows = np.tile(np.array([largest, -largest], dtype), (4, 3))
    handoff = edit(write(Picture(), 1), "model.dtype", dtype)
    check(edit(handoff, "items.0.rows", TensorHandle.inline(rows)))
    rows[3, 5] = value
    with refused("rows.not_finite", "row 3"):
        check(edit(handoff, "items.0.rows", TensorHandle.inline(rows)))
