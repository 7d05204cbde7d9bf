"""Gemma attends both ways inside an image. Each guard is also taken away, to see what it does."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from vllm import EngineArgs
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from mmhandoff.adapters.vllm import describe, render
from mmhandoff.adapters.vllm.scheduler import WholeRunScheduler
from mmhandoff.adapters.vllm.target import without_tower
from mmhandoff.core import check
from tests.support.chats import ask, image
from tests.support.oracle import TOLERANCE
from tests.support.refusals import refused
from tests.vllm.bench import BOTH_WAYS, Bench, Run, greedy
from tests.vllm.environment import SMALL


@pytest.fixture(scope="module")
def gemma(models, files, tmp_path_factory):
    parts = "x" * 46, image(files.picture(0)), "x" * 10, image(files.picture(1)), "What is this?"
    model = models.open(tmp_path_factory.mktemp("gemma"), "gemma3", [request := ask(*parts)])
    with model.client.encode(request) as model.handoff:
        yield model


@pytest.fixture(scope="module")
def bench(gemma):
    with Bench(gemma, **BOTH_WAYS, prefix_cache_retention_interval=None) as running:
        yield running


def run_in_steps(bench, handoff, num_tokens):
    bench._steps.clear()
    name, outputs = bench.add(bench.render(handoff)), []
    while bench.engine.has_unfinished_requests():
        outputs += bench.compute(num_tokens)
    [*_, output] = (each for each in outputs if each.request_id == name)
    return Run(list(bench._steps), output)


def cuts_inside_runs(run, handoff):
    edges = np.cumsum([run.cached_tokens, *map(len, run.steps)]).tolist()
    return [edge for edge in edges if check(handoff).nearest_cuts(edge) != (edge, edge)]


@pytest.mark.parametrize("is_leased", [True, False])
def test_no_step_ends_inside_a_run(bench, gemma, is_leased):
    handoff = gemma.handoff if is_leased else gemma.client.fetch(gemma.handoff)
    for num_tokens in (16, 17, 23, 32, 64):
        bench.forget()
        run = run_in_steps(bench, handoff, num_tokens)
        assert (cuts_inside_runs(run, handoff), run.differences(gemma.answers[0])) == ([], [])


def test_a_step_that_ends_inside_a_run_gives_a_wrong_answer(bench, gemma):
    bench.forget()
    with patch.object(bench.scheduler.scheduler_config, "disable_chunked_mm_input", False):
        run = run_in_steps(bench, gemma.handoff, 32)
    assert cuts_inside_runs(run, gemma.handoff) == [64, 96]
    assert "logprobs" in run.differences(gemma.answers[0])


def test_a_prefix_hit_goes_back_until_it_is_outside_every_run(bench, gemma):
    def hit():
        bench.forget()
        name = bench.add(bench.render(gemma.handoff))
        bench.compute(gemma.handoff.items[1].runs[0].stop)
        bench.engine.abort_request([name])
        bench.forget_rows()
        return bench.run(bench.render(gemma.handoff))

    run = hit()
    assert (run.cached_tokens, run.differences(gemma.answers[0])) == (32, [])
    with patch("mmhandoff.adapters.vllm.scheduler._start_of_run_around", return_value=None):
        assert cuts_inside_runs(hit(), gemma.handoff) == [96]


def test_a_preempted_request_resumes_outside_every_run(bench, gemma):
    def preempt():
        [request] = bench.scheduler.running
        bench.scheduler.running.remove(request)
        bench.scheduler._preempt_request(request, 0)

    bench.forget()
    run = bench.run(bench.render(gemma.handoff), gemma.handoff.items[1].runs[0].stop, preempt)
    assert run.steps[1][0] == 32
    assert run.logprobs == pytest.approx(gemma.answers[0].logprobs, abs=TOLERANCE)


def config_of(folder, **given):
    arguments = without_tower(folder, **SMALL | {"dtype": "float32"} | given)
    return EngineArgs(**arguments).create_engine_config()


@pytest.mark.parametrize(
    "given", [{"max_num_scheduled_tokens": 15}, {"long_prefill_token_threshold": 15}]
)
def test_a_run_that_might_never_fit_in_a_step_is_refused(gemma, given):
    config = config_of(gemma.folder, **BOTH_WAYS)
    vars(config.scheduler_config).update(given)
    with refused("limit.item_rows", "needs 16 tokens in one step", "only 15"):
        render(gemma.handoff, describe(config), greedy())


def test_a_run_needs_room_for_the_token_that_a_drafter_reads_ahead(bench, gemma):
    """vLLM then stops one token before a run, so a step of just its length never takes it."""
    bench.forget()
    with patch.object(bench.scheduler, "num_prefill_lookahead", 1):
        assert run_in_steps(bench, gemma.handoff, 17).differences(gemma.answers[0]) == []
        bench.forget()
        name = bench.add(bench.render(gemma.handoff))
        bench.compute(64)
        bench.scheduler.max_num_scheduled_tokens = 16
        for _ in range(20):
            bench.engine.step()
        [stuck] = bench.scheduler.running
        assert stuck.num_computed_tokens == gemma.handoff.items[0].runs[0].offset - 1
        bench.engine.abort_request([name])

    config = config_of(gemma.folder, **BOTH_WAYS)
    config.scheduler_config.max_num_scheduled_tokens = 16
    with reading_ahead(config, 1), refused("limit.item_rows", "needs 16 tokens", "only 15"):
        render(gemma.handoff, describe(config), greedy())


def test_a_drafter_that_reads_further_ahead_is_refused(gemma):
    config = config_of(gemma.folder, **BOTH_WAYS)
    with reading_ahead(config, 2), refused("setting.invalid", "both ways", "several tokens ahead"):
        describe(config)


def reading_ahead(config, num_tokens):
    """A real drafter needs weights of its own, and vLLM's GPU model runner."""
    return patch.object(type(config), "num_prefill_lookahead_tokens", num_tokens)


def test_a_run_that_is_longer_than_the_sliding_window_is_refused(bench, gemma):
    assert bench.target.sliding_window == 24
    with refused("limit.item_rows", "a run of 16 rows", "window of 15"):
        render(gemma.handoff, replace(bench.target, sliding_window=15), greedy())


@pytest.mark.parametrize(
    ("given", "rule", "phrase"),
    [
        ({"scheduler_cls": AsyncScheduler}, "setting.invalid", "another scheduler_cls"),
        (
            {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
            "setting.invalid",
            "a KV connector",
        ),
    ],
)
def test_a_setting_that_could_cut_a_run_is_refused(gemma, given, rule, phrase):
    with refused(rule, "attends both ways", phrase):
        describe(config_of(gemma.folder, **BOTH_WAYS | given))


def test_an_engine_that_is_told_to_attend_only_backwards_is_refused(gemma):
    with refused("model.unsupported", "vLLM does not attend both ways"):
        describe(config_of(gemma.folder, hf_overrides={"is_mm_prefix_lm": False}))


def test_an_engine_with_another_kind_of_positions_is_refused(gemma):
    config = config_of(gemma.folder, **BOTH_WAYS)
    with (
        patch.object(type(config.model_config), "uses_mrope", True),
        refused("model.unsupported", "plain positions"),
    ):
        describe(config)


def test_asynchronous_scheduling_is_kept(gemma):
    config = config_of(gemma.folder)
    for is_on in (True, False):
        config.scheduler_config.async_scheduling = is_on
        made = WholeRunScheduler.__new__(WholeRunScheduler, vllm_config=config)
        assert isinstance(made, WholeRunScheduler)
        assert isinstance(made, AsyncScheduler) == is_on


def test_vllms_attention_on_a_cpu_is_refused_since_its_answer_is_wrong(gemma):
    """It is last, since a new engine ends the connector of this module's."""
    with Bench(gemma) as causal:
        with refused("model.unsupported", "CPU_ATTN", "only backwards"):
            causal.render(gemma.handoff)
        with patch("mmhandoff.adapters.vllm.whole_runs.refuse_unfit"):
            run = causal.run(causal.render(gemma.handoff))
    assert "logprobs" in run.differences(gemma.answers[0])
