"""How the engine's model classes differ. A type that is not here is taken not to be split."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Kind:
    is_split: bool = True
    has_mrope: bool = True
    reads_layout: bool = False  # or else it rebuilds the prompt, in every release
    passes_video_metadata: bool = False
    needs_tower: bool = False
    has_deepstack: bool = False
    row_tokens: tuple = ("<|image_pad|>", "<|video_pad|>")  # each of which is given a row


_QWEN3 = {"reads_layout": True, "passes_video_metadata": True}
KINDS = {
    **dict.fromkeys(["cosmos3_edge", "qwen3_5", "qwen3_5_moe"], Kind(**_QWEN3)),
    **dict.fromkeys(
        ["cosmos3_omni", "qwen3_vl", "qwen3_vl_moe"], Kind(**_QWEN3, has_deepstack=True)
    ),
    "qwen2_5_vl": Kind(row_tokens=("<|image_pad|>", "<|vision_pad|>", "<|video_pad|>")),
    "llava_next": Kind(has_mrope=False, needs_tower=True, row_tokens=("<image>",)),
}


def kind_of(model):
    return KINDS.get(model.config.model_type, Kind(is_split=False))


def row_width(model):
    tower = model.config.vision_config
    levels = len(tower.deepstack_visual_indexes) if kind_of(model).has_deepstack else 0
    return (1 + levels) * model.config.text_config.hidden_size
