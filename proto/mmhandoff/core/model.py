"""A model's identity."""

from __future__ import annotations

from dataclasses import dataclass, field

from mmhandoff.core.value import Value

POSITION_SCHEMES = ("plain", "mrope")
# The fields that can have a normal form, and the fields that hold those.
NORMAL_FORMS = {"vision_digest": "vision_normal_form", "processor_digest": "processor_normal_form"}


@dataclass(frozen=True)
class PromptFormat(Value):
    vocab_size: int
    image_pad_id: int
    video_pad_id: int
    spatial_merge_size: int
    timestamps_in_prompt: bool = False
    group_start_ids: tuple[int, ...] = ()
    group_end_ids: tuple[int, ...] = ()

    @property
    def pad_ids(self) -> dict[str, int]:
        """The pad token of each modality that this release knows."""
        return {"image": self.image_pad_id, "video": self.video_pad_id}


@dataclass(frozen=True, kw_only=True)
class ModelIdentity(Value):
    name: str = field(default="", compare=False)
    family: str
    vision_digest: str
    tokenizer_digest: str
    processor_digest: str
    position_scheme: str
    hidden_size: int
    deepstack_levels: int
    dtype: str
    format: PromptFormat
    vision_normal_form: str = field(default="", compare=False)
    processor_normal_form: str = field(default="", compare=False)

    @property
    def row_width(self) -> int:
        return self.hidden_size * (1 + self.deepstack_levels)

    def facts(self) -> dict[str, object]:
        """Everything on which two peers must agree, by field path."""
        facts = vars(self) | {f"format.{name}": fact for name, fact in vars(self.format).items()}
        others = ("name", "format", "_unknown", "format._unknown", *NORMAL_FORMS.values())
        return {path: fact for path, fact in facts.items() if path not in others}
