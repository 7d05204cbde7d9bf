"""The tables in docs/models.md, and what they should say."""

import re

from mmhandoff.adapters.interface import PlansItems
from tests.support.checkpoints import RECIPES
from tests.support.services import ROOT

_OWN_TEMPLATES = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5")  # of those with no recipe


def _cells_under(heading):
    section = (ROOT / "docs/models.md").read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    _, *lines = (line for line in section.splitlines() if line.startswith("| `"))  # the header
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def _names(cell):
    return re.findall("`(.+?)`", cell)


def names_under(heading):
    return {name for first, *_ in _cells_under(heading) for name in _names(first)}


def rows():
    return {name: rest for first, *rest in _cells_under("Served types") for name in _names(first)}


def row_of(model, engine):
    identity = engine.model
    recipe = RECIPES.get(identity.family)
    has_own_template = recipe.has_real_template if recipe else identity.family in _OWN_TEMPLATES
    notes = {
        "planned": isinstance(model.encoder, PlansItems),
        "deepstack": identity.deepstack_levels,
        "uncuttable": identity.format.uncuttable,
        "no reuse": not engine.prefix_reuse,
    }
    return [
        ", ".join(identity.format.pad_ids).capitalize(),
        {"plain": "Plain", "mrope": "mRoPE"}[identity.position_scheme],
        ", ".join(note for note, holds in notes.items() if holds).capitalize(),
        "Its own" if has_own_template else "Another",
    ]
