"""A user's program, for the SDK of release 0.1.0. It prints its answers, as JSON."""

import json
import sys

from mmhandoff import client

answers = []
for addresses, request in json.loads(sys.argv[1]):
    with client.Client(**addresses) as own:
        answer = own.chat(request).result()
    answers.append([answer.token_ids, answer.logprobs])
print(json.dumps({"source": client.__file__, "answers": answers}))
