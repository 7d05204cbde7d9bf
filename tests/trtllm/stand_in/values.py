"""The engine's parameter classes, with the checks that they and its C++ bindings make."""

import secrets
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from tests.trtllm.stand_in import handles


class RequestError(RuntimeError):
    pass


def require(condition, message, kind=ValueError):
    if not condition:
        raise kind(message)


def require_int32s(name, values):
    is_ints = isinstance(values, list) and all(type(each) is int for each in values)
    require(is_ints, f"{name} must be a list of integers", TypeError)
    require(all(-(2**31) <= each < 2**31 for each in values), f"{name} must fit int32")


def require_hashes(hashes, count):
    require(isinstance(hashes, list) and 0 < len(hashes) == count, "one hash per item")
    for words in hashes:
        require_int32s("a hash", words)
        require(len(words) == 8, "a hash is eight integers")


@dataclass(kw_only=True)
class Spans:
    multimodal_positions: list
    multimodal_lengths: list

    def __post_init__(self):
        require_int32s("multimodal_positions", self.multimodal_positions)
        require_int32s("multimodal_lengths", self.multimodal_lengths)
        for start, length in zip(self.multimodal_positions, self.multimodal_lengths, strict=True):
            require(start >= 0 and length > 0, "an item is empty, or begins before the prompt")


@dataclass(kw_only=True)
class Runs(Spans):
    multimodal_item_run_cu_offsets: list | None = None
    multimodal_run_positions: list | None = None
    multimodal_run_lengths: list | None = None

    def __post_init__(self):
        super().__post_init__()
        given = (self.multimodal_item_run_cu_offsets, *self._columns)
        if given == (None, None, None):
            return
        for values in given:
            require_int32s("a run field", values)
        require((given[0][0], given[0][-1]) == (0, len(given[1])), "offsets must span the runs")
        for runs, total in zip(self.runs_by_item(), self.multimodal_lengths, strict=True):
            require(sum(length for _, length in runs) == total, "runs must add up to the length")
            require(all(start >= 0 and length > 0 for start, length in runs), "an empty run")
            require(all(sum(one) <= two[0] for one, two in pairwise(runs)), "runs overlap")

    @property
    def _columns(self):
        return self.multimodal_run_positions, self.multimodal_run_lengths

    def runs_by_item(self):
        if self.multimodal_run_positions is None:
            spans = zip(self.multimodal_positions, self.multimodal_lengths, strict=True)
            return [[span] for span in spans]
        runs = list(zip(*self._columns, strict=True))
        return [runs[first:stop] for first, stop in pairwise(self.multimodal_item_run_cu_offsets)]


@dataclass(kw_only=True)
class OldMultimodalInput(Spans):
    multimodal_hashes: list


@dataclass(kw_only=True)
class MultimodalInput(Runs):
    multimodal_hashes: list

    def __post_init__(self):
        super().__post_init__()
        require_hashes(self.multimodal_hashes, len(self.multimodal_lengths))


@dataclass(kw_only=True)
class MultimodalInputLayout(Runs):
    prompt_token_ids: list
    multimodal_embedding_lengths: list
    special_token_offsets: list | None = None
    item_types: list | None = None

    def __post_init__(self):
        super().__post_init__()
        require_int32s("prompt_token_ids", self.prompt_token_ids)
        require_int32s("multimodal_embedding_lengths", self.multimodal_embedding_lengths)


@dataclass(kw_only=True)
class MultimodalParams:
    multimodal_input: object = None
    multimodal_data: dict = field(default_factory=dict)

    def to_handle(self, element):
        require(element == "multimodal_data", f"unsupported element {element}")
        self.multimodal_data = handles.exported(self.multimodal_data)

    def to_tensor(self, element):
        require(element == "multimodal_data", f"unsupported element {element}")
        self.multimodal_data = handles.opened(self.multimodal_data)


@dataclass(kw_only=True)
class PreprocessedInputs:
    prompt_token_ids: list
    multimodal_params: MultimodalParams | None = None


@dataclass(slots=True, kw_only=True)
class PeerParams:
    request_type: str | None = None
    first_gen_tokens: list | None = None
    first_gen_log_probs: list | None = None
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None
    draft_tokens: list | None = None
    disagg_request_id: int | None = None
    ctx_dp_rank: int | None = None
    ctx_info_endpoint: str | None = None


@dataclass(slots=True, kw_only=True)
class NestedDisaggregatedParams(PeerParams):
    multimodal: dict | None = None


@dataclass(slots=True, kw_only=True)
class DisaggregatedParams(PeerParams):
    multimodal_embedding_handles: list | None = None
    multimodal_hashes: list | None = None
    mrope_position_ids_handle: dict | None = None
    mrope_position_deltas_handle: dict | None = None

    def __post_init__(self):
        kinds = (None, "context_only", "generation_only", "context_and_generation")
        require(self.request_type in kinds, f"unknown request type {self.request_type}")
        if (rows := self.multimodal_embedding_handles) is not None:
            if self.multimodal_hashes is None:  # one random hash for all
                self.multimodal_hashes = [[secrets.randbits(31) for _ in range(8)]] * len(rows)
            require_hashes(self.multimodal_hashes, len(rows))


@dataclass(slots=True, kw_only=True)
class FixedDisaggregatedParams(DisaggregatedParams):
    multimodal_input_layout: MultimodalInputLayout | None = None

    def __post_init__(self):
        DisaggregatedParams.__post_init__(self)
        if isinstance(self.multimodal_input_layout, dict):
            self.multimodal_input_layout = MultimodalInputLayout(**self.multimodal_input_layout)


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    include_stop_str_in_output: bool = False
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    logprobs: int | None = None
    detokenize: bool = True
    stop_token_ids: list | None = None
    ignore_eos: bool = False
    min_tokens: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    embedding_bias: torch.Tensor | None = None
    guided_decoding: GuidedDecodingParams | None = None

    def __post_init__(self):
        require(self.min_p is None or 0 <= self.min_p <= 1, "min_p is not within 0 to 1")
        require(self.top_p is None or 0 <= self.top_p <= 1, "top_p is not within 0 to 1")
        require((self.top_k or 0) >= 0 and (self.temperature or 0) >= 0, "a negative option")

    def bind(self):
        """The worker converts these to C++ types before it opens any handle."""
        require_int32s("top_k and max_tokens", [self.top_k or 0, self.max_tokens])
        require(0 <= (self.seed or 0) < 2**64, "a seed is unsigned")
        require(self.top_p is None or torch.tensor(self.top_p) > 0, "top_p must be above 0")
        require(torch.tensor(self.temperature or 0.0).isfinite(), "temperature overflows")
        require_int32s("stop_token_ids", [] if self.stop_token_ids is None else self.stop_token_ids)
        require_int32s("lengths", [self.min_tokens or 0, self.prompt_ignore_length or 0])
        penalty = self.repetition_penalty
        require(penalty is None or torch.tensor(penalty) > 0, "repetition_penalty must be above 0")


@dataclass
class VideoData:
    frames: list
    metadata: dict

    def __post_init__(self):
        require(isinstance(self.frames, list) and self.frames, "frames is not a list, or is empty")
        require(isinstance(self.metadata, dict), "metadata must be a dictionary", TypeError)


def maybe_compute_mm_embed_cumsum(prompt_token_ids, extra_processed_inputs, input_processor):
    is_pad = torch.isin(torch.tensor(prompt_token_ids), input_processor.get_mm_token_ids())
    data = extra_processed_inputs["multimodal_data"]
    data.setdefault("multimodal_embed_mask_cumsum", is_pad.cumsum(0))


@dataclass
class Flavour:
    version: str
    DisaggregatedParams: type
    MultimodalInput: type = MultimodalInput
    SharedTensorContainer: type = handles.SharedTensorContainer
    too_long: str = "`default_max_tokens` must be greater than 0"

    @property
    def is_fixed(self):
        return self.DisaggregatedParams is FixedDisaggregatedParams


# The last two follow source that belongs to no known release.
FLAVOURS = {
    "old": Flavour("1.2.1", DisaggregatedParams, OldMultimodalInput),
    "affected": Flavour("1.3.0rc25", DisaggregatedParams),
    "fixed": Flavour("1.4.0rc4", FixedDisaggregatedParams),
    "later": Flavour(
        "1.5.0.dev0",
        FixedDisaggregatedParams,
        SharedTensorContainer=handles.PortableContainer,
        too_long="This model's maximum context length is 10 tokens.",
    ),
    "nested": Flavour("2.0.0.dev0", NestedDisaggregatedParams),
}
