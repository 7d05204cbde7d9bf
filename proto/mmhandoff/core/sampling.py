"""How an answer is drawn. The SDK and the prefill service hold it to the same ranges."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.v1 import prefill_pb2

GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow, and would choose the same
_MAX_IDS = 1024
_MAX_SCHEMA = 1 << 20  # characters


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The fields of `mmhandoff.v1.Sampling`, which describes them, with their ranges checked."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    top_logprobs: int = 0
    n: int = 1
    json_schema: str = ""
    keep_special_tokens: bool = False
    parse_response: bool = False
    tools_json: str = ""

    def __post_init__(self) -> None:
        # Stop strings are bounded because each is searched for after every token.
        is_valid_stop = len(self.stop) <= 64 and all(0 < len(each) <= 256 for each in self.stop)
        biases = self.logit_bias.values()
        is_valid_bias = len(biases) <= _MAX_IDS and all(abs(each) <= 100 for each in biases)
        for name, is_valid, expected in (
            ("max_tokens", self.max_tokens >= 1, "at least 1"),
            ("temperature", 0 <= self.temperature < math.inf, "finite and not negative"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("stop", is_valid_stop, "at most 64 strings of 1 to 256 characters"),
            ("frequency_penalty", abs(self.frequency_penalty) <= 2, "from -2 to 2"),
            ("presence_penalty", abs(self.presence_penalty) <= 2, "from -2 to 2"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "finite and above 0"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("logit_bias", is_valid_bias, f"at most {_MAX_IDS} numbers from -100 to 100"),
            ("stop_token_ids", len(self.stop_token_ids) <= _MAX_IDS, f"at most {_MAX_IDS} ids"),
            ("min_tokens", self.min_tokens <= self.max_tokens, "at most max_tokens"),
            ("top_logprobs", self.top_logprobs <= 20, "at most 20"),
            ("n", 1 <= self.n <= 128, "from 1 to 128"),
            ("json_schema", len(self.json_schema) <= _MAX_SCHEMA, "at most 1 MiB"),
        ):
            if not is_valid:
                message = f"{name} is {getattr(self, name)!r:.80} but must be {expected}"
                raise InvalidRequestError("sampling.invalid", message, name)

    @classmethod
    def from_proto(cls, message: prefill_pb2.Sampling) -> Sampling:
        given = {each.name: value for each, value in message.ListFields()}
        # Greedy decoding would silently ignore these. A `top_k` or `min_p` of 0 means "off".
        if given.keys() & {"top_p", "seed"} or message.top_k or message.min_p:
            given.setdefault("temperature", 1.0)
        given["stop"] = tuple(message.stop[:])
        given["stop_token_ids"] = tuple(message.stop_token_ids[:])
        given["logit_bias"] = dict(message.logit_bias)
        return cls(**given)


def finite_penalty(repetition_penalty: float) -> float:
    """Within what keeps a scaled logit finite in float32."""
    return min(max(repetition_penalty, 1e-20), 1e20)


def likeliest(logprobs: Mapping[int, float], count: int) -> tuple[tuple[int, float], ...]:
    """From an engine's entries, which hold the chosen token too, and any that were ruled out."""
    possible = (pair for pair in logprobs.items() if pair[1] > -math.inf)
    return tuple(sorted(possible, key=lambda pair: -pair[1])[:count])
