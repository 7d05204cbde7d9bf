"""Which model a handoff is for, and how that model writes media into a prompt."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field

from mmhandoff.core.value import Value

POSITION_SCHEMES = ("plain", "mrope")
FRAME_LABELS = ("before", "after", "none")
# Each digest that can have a normal form, and the field that holds the form.
NORMAL_FORMS = {"vision_digest": "vision_normal_form", "processor_digest": "processor_normal_form"}
_NOT_FACTS = ("name", "format", "_unknown", "format._unknown", *NORMAL_FORMS.values())
# Cache keys are digests of `facts()`. To keep 0.1.0's keys, a newer field counts only when set.
_NEWER = ("format.modalities", "format.audio_pad_id", "format.frame_label", "format.uncuttable")


@dataclass(frozen=True)
class PromptFormat(Value):
    """How a model writes media into a prompt.

    Attributes:
        vocab_size: Every token id is below this, unless it is a pad's.
        image_pad_id, video_pad_id, audio_pad_id: The placeholder token of each modality.
        spatial_merge_size: The patches that are merged into one row, along each side of the grid.
        timestamps_in_prompt: Whether each frame group is written as its timestamp,
            `group_start_ids`, its pads and `group_end_ids`.
        group_start_ids, group_end_ids: The marker tokens before and after a frame group's pads.
        modalities: What the model takes, of "image", "video" and "audio". Empty: the first two.
        frame_label: In place of `timestamps_in_prompt`, where a frame group's label stands:
            "before" or "after" its markers, or "none". With neither field, a video is one run.
        uncuttable: The modalities in whose runs the model attends both ways. No window may begin
            or end inside one of their runs.
    """

    vocab_size: int
    image_pad_id: int
    video_pad_id: int
    spatial_merge_size: int
    timestamps_in_prompt: bool = False
    group_start_ids: tuple[int, ...] = ()
    group_end_ids: tuple[int, ...] = ()
    _: KW_ONLY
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
    """Which model made a handoff, and all that the rules need to know of it.

    Attributes:
        name: For people only. It is never compared.
        family: The checkpoint's `model_type`, such as "qwen3_vl".
        vision_digest: Of the vision tower's weights and configuration.
        tokenizer_digest: Of the mapping from tokens to ids.
        processor_digest: Of the chat template and the processor's settings.
        position_scheme: "mrope", or "plain" if a token's position is its index.
        hidden_size: The elements in one level of a row.
        deepstack_levels: The levels that a row has after its main one.
        dtype: Of rows: "float32", "float16" or "bfloat16".
        format: How the model writes media into a prompt.
        vision_normal_form, processor_normal_form: Second digests that do not depend on how the
            checkpoint was saved. They let `check` accept a copy that was saved again.
    """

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
        """The elements in one row: the main level, followed by each deepstack level."""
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
