"""A receiver built on the core of release 0.1.0. It reads handoffs and prints verdicts, as JSON."""

import json
import sys

from mmhandoff import core

verdicts = []
for data in json.load(sys.stdin):
    handoff = core.from_bytes(bytes.fromhex(data))
    try:
        checked = core.check(handoff)
    except core.MMHandoffError as error:
        verdict = {"rule": error.rule, "message": error.message}
    else:
        window = checked.window(0, checked.num_tokens)
        rows = window.gather([item.rows.array() for item in handoff.items]).astype("float32")
        verdict = {"positions": window.positions.tolist(), "rows": rows.tolist()}
    verdicts.append(verdict | {"relayed": core.to_bytes(handoff).hex()})
print(json.dumps({"source": core.__file__, "verdicts": verdicts}))
