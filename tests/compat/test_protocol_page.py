"""docs/protocol.md has every field, call and rule id, and each rule's status code."""

import re
import struct

from mmhandoff import core
from mmhandoff.core.rules import RULES
from mmhandoff.core.tensor import checksum
from tests.compat import schemas
from tests.compat.rule_ids import rule_ids
from tests.support.services import ROOT

PAGE = (ROOT / "docs/protocol.md").read_text()
CALLERS = "adapters/mmhandoff/adapters/dynamo"  # its workers are clients of the services
_VECTORS = re.findall(r"(?m)\| `([0-9a-f]{16})` \| (\d+) \|$", PAGE)
_INPUTS = struct.pack("<4f", 1, 2, 3, 4), bytes(i % 251 for i in range(2048))
CHECKSUMS = {data: int(decimal) for data, (_, decimal) in zip(_INPUTS, _VECTORS, strict=True)}


def pairs(first, second):
    """From the tables with these two headings: each first cell, with each name in the second."""
    found = set()
    for table in re.findall(rf"(?m)^\| {first} \| {second} \|.*\n.*\n((?:\|.*\n)+)", PAGE):
        owner = None
        for row in table.splitlines():
            cells = row.split("|")
            owner = cells[1].strip(" `") or owner
            found |= {(owner, name) for name in re.findall(r"`(.+?)`", cells[2])}
    return found


def test_the_page_has_just_the_schemas_fields():
    fields = {(each.name, field.name) for each in schemas.messages() for field in each.fields}
    assert pairs("Message", "Field") == fields


def test_the_pages_checksums_are_right():
    assert [(f"{checksum(data):016x}", str(checksum(data))) for data in _INPUTS] == _VECTORS


def test_the_page_names_every_call():
    for service in (each for file in schemas.files() for each in file.services_by_name.values()):
        [sentence] = re.findall(rf"`{service.name}` has ([^.]*)", PAGE)
        assert set(re.findall(r"`(\w+)`", sentence)) == set(service.methods_by_name)


def test_the_page_has_just_the_rules_of_a_handoff():
    listed = {rule for _, rule in pairs("Stage", "Rule")}
    assert listed == set(rule_ids("proto/mmhandoff/core/rules"))


def test_the_page_has_the_stages_of_the_table_of_rules():
    assert {int(stage) for stage, _ in pairs("Stage", "Rule")} == {rule.stage for rule in RULES}


def test_the_page_has_every_other_rule_under_a_code_that_it_is_raised_with():
    raised = rule_ids("proto", "client", "adapters", "server/mmhandoff/server", skip=CALLERS)
    assert [rule for rule in sorted(raised) if f"`{rule}`" not in PAGE] == []
    for code, rule in pairs("Code", "Rule"):
        assert code in {getattr(core, kind).code for kind in raised[rule]}, rule


def test_the_page_has_every_exception_with_its_code():
    kinds = core.MMHandoffError.__subclasses__()
    assert pairs("Code", "Exception") == {(kind.code, kind.__name__) for kind in kinds}
