"""The request features that an older peer, or a simpler back end, would silently ignore.

A request lists the features that it uses as required, and a service refuses any that it lacks.
Caller and service both work the list out here. A feature is named after its field in a chat body,
if it has one, so that a refusal names what the caller wrote.
"""

from __future__ import annotations

from mmhandoff.core.sampling import Sampling
from mmhandoff.v1 import chat_pb2

OF_TEMPLATES = (
    "tools",
    "reasoning_content",
    "chat_template_kwargs",
    "continue_final_message",
    "add_generation_prompt",
)
PART_OPTIONS = "part_options"
FRAME_LIST, UUID = "frame_list", "uuid"  # done by the encoder service, whatever its back end
AUDIO = "audio"
_OF_ENCODERS = (*OF_TEMPLATES, PART_OPTIONS, FRAME_LIST, UUID, AUDIO)
OF_ENGINES = (
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "min_p",
    "logit_bias",
    "stop_token_ids",
    "ignore_eos",
    "min_tokens",
    "top_logprobs",
    "response_format",
)
OF_PREFILL = ("n", "skip_special_tokens", "parse_response")  # done by the service, on any engine

_SAMPLING_FIELDS = {"response_format": "json_schema", "skip_special_tokens": "keep_special_tokens"}
_FIELD_OF = {name: _SAMPLING_FIELDS.get(name, name) for name in (*OF_ENGINES, *OF_PREFILL)}
_DEFAULTS = vars(Sampling())


def of_chat(chat: chat_pb2.Chat) -> list[str]:
    """The features that `chat` needs of an encoder.

    `name` and `tool_call_id` need none: 0.1.0 accepted both, so its encoders must go on doing so.
    """
    parts = [part for message in chat.messages for part in message.parts]
    used = {
        "tools": chat.tools_json or any(message.tool_calls for message in chat.messages),
        "reasoning_content": any(message.reasoning_content for message in chat.messages),
        "chat_template_kwargs": chat.template_arguments_json,
        "continue_final_message": chat.continue_final_message,
        "add_generation_prompt": chat.omit_generation_prompt,
        PART_OPTIONS: any(part.options_json for part in parts),
        FRAME_LIST: any(part.frames.files for part in parts),
        UUID: any(map(is_uuid_alone, parts)),
        AUDIO: any(part.HasField("audio") for part in parts),
    }
    return [name for name in _OF_ENCODERS if used[name]]


def is_uuid_alone(part: chat_pb2.Part) -> bool:
    """Whether the part has a uuid and no source, and so stands for media that was sent earlier."""
    if not part.uuid or (kind := part.WhichOneof("kind")) not in ("image", "video", "audio"):
        return False
    return not getattr(part, kind).WhichOneof("source")


def of_sampling(sampling: Sampling) -> list[str]:
    """The features that `sampling` needs of prefill: one for each field not at its default."""
    given = vars(sampling)
    return [name for name, field in _FIELD_OF.items() if given[field] != _DEFAULTS[field]]
