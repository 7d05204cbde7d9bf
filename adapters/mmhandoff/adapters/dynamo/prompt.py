"""From the "prompt" that Dynamo's front end sends a worker, back to the chat that it was given.

The front end renders and tokenises every chat, and forwards the messages only if they hold media.
But the encoder must be the only author of a prompt. So the workers register a template that writes
the chat as JSON, and a card with a token for each byte.
"""

from __future__ import annotations

import ast
import json
import re
from pathlib import Path
from typing import Any

from mmhandoff.core.errors import InvalidRequestError

# The card's files must stay as release 0.1.0 has them: the front end rejects an encode worker whose
# card differs from the others'. The card's own template is never rendered, since a generate worker
# registers TEMPLATE in its place.
CARD = Path(__file__).with_name("card")
TEMPLATE = Path(__file__).with_name("prompt.jinja")

_CONTINUE_TAG = "CONTINUE_FINAL_MESSAGE_TAG "
_RUST_ESCAPE = re.compile(r"\\(?:u\{(\w+)\}|(0)|.)")


def read_prompt(token_ids: list[int]) -> dict[str, Any]:
    """The chat's fields of a body, with a bare {"type": "image"} in place of each image."""
    try:
        return _chat(bytes(token_ids).decode())
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError):
        raise InvalidRequestError(
            "request.unsupported",
            "the prompt is not a whole chat; nvext.token_data and the migration of a begun answer "
            "are not supported",
        ) from None


def _chat(text: str) -> dict[str, Any]:
    chat: dict[str, Any] = json.loads(text.removesuffix(_CONTINUE_TAG))
    for message in chat["messages"]:
        if isinstance(segments := message.get("reasoning_content"), list):
            message["reasoning_content"] = "\n".join(filter(None, segments))
    for tool in chat.get("tools") or ():
        if tool["function"].get("description") == "":  # Dynamo's, for a tool that has none
            del tool["function"]["description"]
    if "chat_template_kwargs" in chat:  # 0.1.0's template writes neither this nor the tag
        chat["chat_template_kwargs"] = _arguments(chat["chat_template_kwargs"] or [])
        if not chat["add_generation_prompt"] and not text.endswith(_CONTINUE_TAG):
            *_, last = (part for part in chat["messages"][-1]["content"] if "text" in part)
            last["text"] = last["text"].removesuffix(_CONTINUE_TAG)
            chat["continue_final_message"] = True
    return chat


def _arguments(entries: list[str]) -> dict[str, Any]:
    """Parses the template arguments out of the output of the template's `debug()`.

    Each entry is like `name": [True, "text"],`, which is Python but for two of Rust's escapes.
    """

    def as_python(escape: re.Match[str]) -> str:
        return f"\\U{code:0>8}" if (code := escape[1] or escape[2]) else escape[0]

    source = _RUST_ESCAPE.sub(as_python, "".join(f'"{entry}' for entry in entries))
    arguments: dict[str, Any] = ast.literal_eval(f"{{{source}}}")

    # Given enable_thinking, thinking, thinking_mode or reasoning_effort, Dynamo sets the first
    # three. Take out what it added.
    if (thinks := arguments.get("enable_thinking")) is not None:
        arguments.pop("thinking", None)
        if arguments.get("thinking_mode") in ("enabled", "disabled"):
            del arguments["thinking_mode"]
        if "reasoning_effort" in arguments and thinks == (arguments["reasoning_effort"] != "none"):
            del arguments["enable_thinking"]
    return arguments
