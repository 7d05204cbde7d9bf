"""Every model type that is served on vLLM, against unmodified transformers."""

import re
from unittest.mock import patch

import pytest

from mmhandoff.adapters.models.families import FAMILIES
from mmhandoff.adapters.vllm.architectures import PROVEN
from tests.models.test_parity import items, others
from tests.models.test_shared_path import pruned_by_hand
from tests.support.chats import ask, video
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.refusals import refused
from tests.support.services import ROOT
from tests.vllm.bench import BOTH_WAYS, Bench
from tests.vllm.models.test_refusals import registered

EVERY_BLOCK = {"prefix_cache_retention_interval": None}  # of sliding windows and recurrent states
SETTINGS = {"gemma3": BOTH_WAYS, "gemma4": BOTH_WAYS, "kimi_k25": {"block_size": 16}}


def chat(first, second):
    """The text between them is long enough that a KV block ends among the items."""
    return ask("Compare:", first, "x" * 32, second, "them" * 32)


@pytest.mark.parametrize("model_type", PROVEN)
def test_a_served_type_matches_transformers(models, files, tmp_path, model_type):
    modalities = FAMILIES[model_type].modalities
    pairs = [chat(*items(files, modality)) for modality in modalities]
    requests = [*pairs, *others(files, modalities)]
    model = models.open(tmp_path, model_type, requests)
    with Bench(
        model, skip_mm_profiling=False, **EVERY_BLOCK, **SETTINGS.get(model_type, {})
    ) as bench:
        assert bench.tower_parameters == []
        for request, expected in zip(requests, model.answers, strict=True):
            with model.client.encode(request) as leased:
                assert list(leased.token_ids) == expected.prompt
                for handoff in (leased, model.client.fetch(leased)):
                    bench.forget()
                    run = bench.run(bench.render(handoff))
                    assert run.differences(expected) == []
                    # A tiny model's embeddings are padded, which would hide an id past their end.
                    assert max(run.output.prompt_token_ids) < handoff.model.format.vocab_size
                # On a CPU, vLLM neither cuts nor caches a prompt under latent attention.
                if request in pairs and model_type != "kimi_k25":
                    check_cuts(bench, leased, expected)
                    check_prefix_hit(bench, leased, expected)

        with model.client.encode(chat(*items(files, modalities[0], seed=2))) as other:
            wrong = bench.run(bench.render(other)).differences(model.answers[0])
        assert "logprobs" in wrong, "the comparison must be able to fail"


def cut_at_or_before(index, bench, handoff):
    """vLLM cannot be made to cut everywhere."""
    if bench.scheduler.need_mamba_block_aligned_split:
        return index // bench.scheduler.block_size * bench.scheduler.block_size or index
    if bench.scheduler.scheduler_config.disable_chunked_mm_input:
        runs = (run for item in handoff.items for run in item.runs)
        return next((run.offset for run in runs if run.offset < index < run.stop), index)
    return index


def check_cuts(bench, handoff, expected):
    first, last = handoff.items[0].runs[0], handoff.items[-1].runs[-1]
    wanted = first.offset + 1, first.stop, last.offset + last.length // 2
    cuts = [cut_at_or_before(index, bench, handoff) for index in wanted]
    assert bench.sweep(lambda: bench.render(handoff), expected, cuts) == {}


def check_prefix_hit(bench, handoff, expected):
    """It ends with the first block that has rows, or the first after that where it may."""
    size, start = bench.scheduler.block_size, handoff.items[0].runs[0].offset
    ends = range((start // size + 1) * size, len(expected.prompt), size)
    hit = next(end for end in ends if cut_at_or_before(end, bench, handoff) == end)
    bench.forget()
    name = bench.add(bench.render(handoff))
    bench.compute(hit)
    bench.engine.abort_request([name])
    bench.forget_rows()
    run = bench.run(bench.render(handoff))
    assert (run.cached_tokens, run.differences(expected)) == (hit, [])


def test_a_video_may_be_pruned_under_plain_positions(models, files, tmp_path):
    model, request = models.open(tmp_path, "internvl"), ask(video(files.clip(count=40)), "Well?")
    with Bench(model) as bench:
        for rate in (0.4, 0.9):  # the second leaves frames with no row
            with model.client.encode(request | {"video_pruning_rate": rate}) as handoff:
                [item] = handoff.items
                ids, logprobs = pruned_by_hand(Oracle(tmp_path), request, len(item.groups), rate)
                assert list(handoff.token_ids) == ids
                bench.forget()
                run = bench.run(bench.render(handoff), cut=item.runs[0].offset + 1)
            assert run.logprobs[0] == pytest.approx(float(logprobs.max()), abs=TOLERANCE)


def test_a_family_from_another_package_runs_on_an_engine(models, files, tmp_path):
    """LLaVA is taken off both lists here, so that only its entry point can have it served."""
    model = models.open(tmp_path, "llava", [request := chat(*items(files, "image"))])
    with patch.dict(FAMILIES), patch("mmhandoff.adapters.vllm.architectures.PROVEN", ()):
        del FAMILIES["llava"]
        with refused("model.unsupported", "llava"):
            Bench(model)
        with (
            registered("llava", "WELCOME"),
            Bench(model) as bench,
            model.client.encode(request) as handoff,
        ):
            assert bench.run(bench.render(handoff)).differences(model.answers[0]) == []


def test_the_docs_list_the_types_that_are_tested():
    section = (ROOT / "docs/vllm.md").read_text().split("### Types that are served")[1]
    rows = re.findall(r"^\| (`.*?) \|", section.split("\n#")[0].split("|---|")[1], re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted(PROVEN)
