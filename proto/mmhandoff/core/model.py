"""A model's identity."""

from __future__ import annotations

from dataclasses import dataclass, field

from mmhandoff.core.value import Value

POSITION_SCHEMES = ("plain", "mrope")
FRAME_LABELS = ("before", "after", "none")
# The fields that can have a normal form, and the fields that hold those.
NORMAL_FORMS = {"vision_digest": "vision_normal_form", "processor_digest": "processor_normal_form"}
_NOT_FACTS = ("name", "format", "_unknown", "format._unknown", *NORMAL_FORMS.values())
# Cache keys are made of a model's facts, so those that are newer than 0.1.0 count only when set.
_NEWER = ("format.modalities", "format.audio_pad_id", "format.frame_label", "format.uncuttable")


@dataclass(frozen=True)
class PromptFormat(Value):
    vocab_size: int
    image_pad_id: int
    video_pad_id: int
    spatial_merge_size: int
    timestamps_in_prompt: bool = False
    group_start_ids: tuple[int, ...] = ()
    group_end_ids: tuple[int, ...] = ()
    modalities: tuple[str, ...] = ()
    audio_pad_id: int = 0
    frame_label: str = ""
    uncuttable: tuple[str, ...] = ()

    @property
    def pad_ids(self) -> dict[str, int]:
        """The pad token of each modality that the model takes and this release knows."""
        pads = {"image": self.image_pad_id, "video": self.video_pad_id}
        if not self.modalities:
            return pads
        pads["audio"] = self.audio_pad_id
        return {modality: pad for modality, pad in pads.items() if modality in self.modalities}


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
        for path in _NOT_FACTS:
            facts.pop(path, None)
        for path in _NEWER:
            if not facts[path]:
                del facts[path]
        return facts
