"""Which class serves a checkpoint, and why some are not served."""

import json
import subprocess
import sys
from importlib.metadata import EntryPoint, EntryPoints
from unittest.mock import patch

import pytest
import transformers as hf

from mmhandoff.adapters.family import Family
from mmhandoff.adapters.vllm import engine_args
from mmhandoff.adapters.vllm.architectures import UNFIT, refuse_misread_config
from tests.support.refusals import refused

WELCOME, UNSAID = Family(vllm=True), Family()
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [24, 20, 20]}
BY_LAYER = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {"sliding_attention": AXES, "full_attention": None},
}


@pytest.fixture
def architecture(tmp_path):
    def of(model_type, *names):
        config = {"model_type": model_type, "architectures": names}
        (tmp_path / "config.json").write_text(json.dumps(config))
        [name] = engine_args(tmp_path)["hf_overrides"]["architectures"]
        return name

    return of


def test_the_class_is_the_first_in_the_config_that_vllm_has(architecture):
    found = architecture("llava", "Tuned", "LlavaForConditionalGeneration")
    assert found == "HandoffLlavaForConditionalGeneration"
    assert architecture("qwen2_vl", "Tuned") == "HandoffQwen2VLForConditionalGeneration"


@pytest.mark.parametrize(
    ("model_type", "name", "reason"),
    [
        ("vipllava", "VipLlavaForConditionalGeneration", "no multimodal model of its own"),
        ("aria", "AriaForConditionalGeneration", "no multimodal model of its own"),
        ("llava", "LlamaForCausalLM", "no multimodal model of its own"),
        ("step3p7", "Step3p7ForConditionalGeneration", "head count differs by layer"),
        ("inkling_mm_model", "InklingForConditionalGeneration", "GPU kernels"),
        ("mllama", "MllamaForConditionalGeneration", "cross-attention"),
        ("unlisted", "LlavaForConditionalGeneration", "not been shown to give right answers"),
        ("cohere2_vision", "Cohere2VisionForConditionalGeneration", UNFIT["cohere2_vision"]),
    ],
)
def test_another_type_is_refused_with_the_reason(architecture, model_type, name, reason):
    with refused("model.unsupported", model_type, reason, "qwen3_vl"):
        architecture(model_type, name)


def registered(model_type, family):
    entries = EntryPoints([EntryPoint(model_type, f"{__name__}:{family}", "mmhandoff.families")])
    return patch("mmhandoff.adapters.models.families.entry_points", entries.select)


def test_an_outside_family_is_served_only_if_it_says_so(architecture):
    name = "LlavaForConditionalGeneration"
    with registered("outside", "WELCOME"):
        assert architecture("outside", name) == f"Handoff{name}"
    with registered("outside", "UNSAID"), refused("model.unsupported", "not been shown"):
        architecture("outside", name)


@pytest.mark.parametrize(
    ("model_type", "given", "field"),
    [
        ("cohere_compass", {"text_config": BY_LAYER}, "mrope_interleaved"),
        ("glm4v", {}, "attention_bias"),
        ("kimi_k25", {}, "scoring_func"),
        ("gemma4", {"text_config": {"pad_token_id": 3}}, "pad_token_id"),
        (
            "qwen3_5",
            {
                "text_config": {"rope_parameters": {"mrope_interleaved": True}},
                "vision_config": {"deepstack_visual_indexes": [1]},
            },
            "deepstack_visual_indexes",
        ),
    ],
)
def test_a_config_that_vllm_would_misread_is_refused(model_type, given, field):
    with refused("model.unsupported", field):
        refuse_misread_config(hf.AutoConfig.for_model(model_type, **given))


def test_registering_imports_no_model_and_a_class_imports_only_its_own():
    script = """
import sys
from mmhandoff.adapters.vllm import plugin
loaded = lambda name: f"vllm.model_executor.models.{name}" in sys.modules
plugin.register()
assert not any(map(loaded, ["llava", "qwen3_vl", "gemma3_mm"]))
from mmhandoff.adapters.vllm.models import HandoffLlavaForConditionalGeneration
assert loaded("llava") and not any(map(loaded, ["qwen3_vl", "gemma3_mm"]))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
