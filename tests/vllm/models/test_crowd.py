"""Gemma 4 under load: many kinds of request at once, in steps of any size, with preemptions."""

import random
from contextlib import ExitStack

import pytest

from tests.models.test_parity import items
from tests.support.chats import ask
from tests.support.oracle import TOLERANCE
from tests.vllm.bench import BOTH_WAYS, Bench, Run


def test_every_answer_in_a_crowd_is_right(models, files, tmp_path):
    image, other = items(files, "image")
    video, audio = items(files, "video")[0], items(files, "audio")[0]
    requests = [
        ask("x" * 40, image, other, "Which?"),
        ask("x" * 40, image, image, "The same?"),
        ask("x" * 40, image, audio, video, "And now?"),
        ask(video, "y" * 40, other),
        ask("x" * 90),
    ]
    model, chance = models.open(tmp_path, "gemma4", requests), random.Random(0)
    with ExitStack() as stack:
        bench = stack.enter_context(Bench(model, **BOTH_WAYS, prefix_cache_retention_interval=None))
        leased = [stack.enter_context(model.client.encode(request)) for request in requests]
        cases = [
            (handoff, expected)
            for own, expected in zip(leased, model.answers, strict=True)
            for handoff in (own, model.client.fetch(own))
        ]
        longest = max(run.length for own in leased for item in own.items for run in item.runs)
        bench.start_early(True)
        for _ in range(3):
            bench.forget()
            waiting, sent, outputs, num_preemptions = chance.sample(cases, len(cases)), {}, {}, 0
            while waiting or bench.engine.has_unfinished_requests():
                if waiting:
                    handoff, expected = waiting.pop()
                    sent[bench.add(bench.render(handoff))] = expected
                step = chance.randint(longest, 3 * longest)
                outputs |= {output.request_id: output for output in bench.compute(step)}
                if (running := bench.scheduler.running) and chance.random() < 0.3:
                    bench.scheduler._preempt_request(running.pop(chance.randrange(len(running))), 0)
                    num_preemptions += 1
                    if chance.random() < 0.3:
                        bench.scheduler.reset_prefix_cache(reset_running_requests=True)
            assert num_preemptions
            for name, expected in sent.items():
                assert list(outputs[name].outputs[0].token_ids) == expected.token_ids
                logprobs = Run(output=outputs[name]).logprobs
                assert logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)
