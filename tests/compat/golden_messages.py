"""Adds to golden/messages.jsonl, and never changes what is there. `make snapshots` runs it.

A line has a message's type, its meaning in protobuf's JSON form, and its bytes. buf writes the
bytes, so they owe nothing to the Python code. Add a line without them to have them filled in.
"""

import base64
import json
import subprocess

from google.protobuf.descriptor import FieldDescriptor as Field

from tests.compat import schemas
from tests.support.services import ROOT

GOLDEN = ROOT / "tests/compat/golden"
PATH = GOLDEN / "messages.jsonl"

# Each is lost by a narrower type, or read differently by one with another encoding.
_SAMPLES = {
    Field.TYPE_BOOL: True,
    Field.TYPE_BYTES: base64.b64encode(b"\0\xff").decode(),
    Field.TYPE_DOUBLE: 0.15,
    Field.TYPE_FIXED64: str(2**64 - 2),
    Field.TYPE_FLOAT: -0.25,
    Field.TYPE_INT32: -3,
    Field.TYPE_INT64: str(-(2**40)),
    Field.TYPE_MESSAGE: {},
    Field.TYPE_SINT64: str(-(2**40)),
    Field.TYPE_STRING: "é",
    Field.TYPE_UINT32: 2**32 - 2,
    Field.TYPE_UINT64: str(2**64 - 2),
}


def read():
    return [json.loads(line) for line in PATH.read_text().splitlines()]


def uncovered(lines):
    """The fields that no line of their own message's type has set."""
    covered = {(line["type"], name) for line in lines for name in line["means"]}
    fields = (field for message in schemas.messages() for field in message.fields)
    return [field for field in fields if (field.containing_type.name, field.name) not in covered]


def _sample(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, value = field.message_type.fields
        return {str(_sample(key)): _sample(value)}
    value = _SAMPLES[field.type]
    # Fields of one type get different values, so that two cannot change places unseen.
    if field.type == Field.TYPE_STRING:
        value += field.name
    elif field.type == Field.TYPE_UINT32:
        value -= field.number
    elif field.type == Field.TYPE_UINT64:
        value = str(int(value) - field.number)
    elif field.type == Field.TYPE_DOUBLE:
        value += field.number
    return [value, value] if field.is_repeated else value


def _encoded(line):
    command = [schemas.BUF, "convert", ROOT / "proto", f"--type=mmhandoff.v1.{line['type']}"]
    command += ["--from=-#format=json", "--to=-#format=binpb"]
    means = json.dumps(line["means"]).encode()
    return subprocess.run(command, input=means, stdout=subprocess.PIPE, check=True).stdout.hex()


def main():
    lines = read()
    while fields := uncovered(lines):
        message = fields[0].containing_type
        one_per_oneof = {
            field.containing_oneof or field: field
            for field in fields
            if field.containing_type is message
        }
        means = {field.name: _sample(field) for field in one_per_oneof.values()}
        lines.append({"type": message.name, "means": means})
    for line in lines:
        if "bytes" not in line:
            line["bytes"] = _encoded(line)
    PATH.write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
