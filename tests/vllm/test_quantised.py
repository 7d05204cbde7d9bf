"""An encoder on the bfloat16 release, and vLLM on a quantised one, with no digest declared."""

from types import SimpleNamespace

import numpy as np
import pytest
from vllm import SamplingParams

from mmhandoff.adapters.vllm import render
from mmhandoff.diagnostics.parity import TOLERANCES
from tests.support import quantised
from tests.support.chats import ask, image, video
from tests.support.greedy import greedy_answer
from tests.support.oracle import Oracle
from tests.support.tiny_models import read_json, write_json
from tests.vllm import quantised_ops
from tests.vllm.bench import Bench, Model

# FP8's blocks are 128 wide.
WIDE = {"hidden_size": 128, "moe_intermediate_size": 256, "num_hidden_layers": 3}
WIDE |= {"num_attention_heads": 8, "num_key_value_heads": 8, "num_experts_per_tok": 4}


@pytest.mark.parametrize(
    ("family", "method", "dtype", "sizes"),
    [
        ("qwen3_vl_moe", "fp8", "bfloat16", {"text": WIDE}),
        ("qwen2_5_vl", "awq", "float16", {"vision": {"patch_size": 14}}),
    ],
)
def test_a_quantised_engine_answers_from_the_originals_rows(
    tmp_path, files, family, method, dtype, sizes
):
    def request(seed):  # one frame group, as this transformers misplaces what follows more
        media = image(files.picture(seed)), video(files.clip(seed))
        return ask(*media, max_tokens=1, mm_processor_kwargs={"num_frames": 2})

    with Model(tmp_path / "original", family, dtype, **sizes) as original:
        folder, plain = tmp_path / method, tmp_path / "plain"
        release = quantised.release(original.folder, folder, method, plain_copy=plain)
        end = end_as_qwen3_5_does(release)
        with (
            quantised_ops.installed(),
            Bench(SimpleNamespace(folder=release, dtype="auto")) as bench,
            original.client.encode(request(0)) as handoff,
        ):
            assert method in bench.engine.vllm_config.model_config.quantization
            assert bench.tower_parameters == []
            sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=20)
            cut = handoff.items[0].runs[0].stop - 1
            run = bench.run(render(handoff, bench.target, sampling), cut)
            sampling = SamplingParams(temperature=0, max_tokens=4, logit_bias={end: 100})
            [answer] = bench.run(render(handoff, bench.target, sampling)).output.outputs
            assert (list(answer.token_ids), answer.finish_reason) == ([end], "stop")

    [top], oracle = run.output.outputs[0].logprobs, Oracle(plain)
    assert np.concatenate(run.steps, axis=1).tolist() == oracle.answer(request(0)).positions
    right, other = (greedy_answer(oracle, request(seed), [end]).raw[0] for seed in (0, 1))
    gaps = [max(abs(at.logprob - each[id]) for id, at in top.items()) for each in (right, other)]
    assert gaps[0] < TOLERANCES[dtype] < gaps[1]


def end_as_qwen3_5_does(folder):
    """With no generation_config.json, and a config that names another end than the tokenizer."""
    turn_end, text_end = read_json(folder / "generation_config.json")["eos_token_id"]
    (folder / "generation_config.json").unlink()
    config = read_json(folder / "config.json")
    config.get("text_config", config)["eos_token_id"] = text_end
    write_json(folder / "config.json", config)
    return turn_end
