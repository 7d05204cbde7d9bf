"""Runs a model's chat template, and refuses a chat of which it would lose a part.

Templates skip what they do not expect, without a word. So each chat is first rendered with a
numbered mark in place of every text, tool and tool call, and every mark must come out.
"""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from transformers.utils.chat_template_utils import _get_template_variables

from mmhandoff.adapters.interface import TemplateInputs
from mmhandoff.core.errors import InvalidRequestError

_Message = Mapping[str, Any]

_log = logging.getLogger("mmhandoff.server")

_MARK = "90417263{}36271409"  # digits, which no filter of a template changes
_MARKS = re.compile(_MARK.format(r"(\d+?)"))
# A template leaves these out by design: most have no place for a name, or for old reasoning.
_OPTIONAL = ("name", "reasoning_content")


def placeholder_part(modality: str) -> dict[str, str]:
    """Some templates know audio by its key, and not by its type."""
    return {"type": modality} | ({"audio": ""} if modality == "audio" else {})


def arguments_of(processor: Any) -> frozenset[str]:
    """The `chat_template_kwargs` that the processor's template reads and a caller may give."""
    own = inspect.signature(processor.apply_chat_template).parameters.keys() - {"documents"}
    return frozenset(_get_template_variables(_source_of(processor)) - own - {"messages"})


def _source_of(processor: Any) -> str:
    source = processor.chat_template
    return str(source["default"] if isinstance(source, Mapping) else source)


class ChatTemplate:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._source, self._variables = _source_of(processor), arguments_of(processor)
        self._unreported = dict.fromkeys(_OPTIONAL, True)

    def render(self, messages: Sequence[_Message], inputs: TemplateInputs) -> str:
        inputs = replace(inputs, arguments=self._known(inputs.arguments))
        marks = _Marks()
        marked = [marks.message(each, f"messages[{n}]") for n, each in enumerate(messages)]
        tools = [marks.function(each, f"tools[{n}]") for n, each in enumerate(inputs.tools)]
        trial = replace(inputs, tools=tools)
        # Many templates take only one system turn, and LLaVA's take no content as a string.
        reshapes: list[Callable[[Sequence[_Message]], Sequence[_Message]]] = [list]
        if len(_join_instructions(messages)) < len(messages):
            reshapes.append(_join_instructions)
        refusals = []
        for reshape in (*reshapes, _as_parts):
            try:
                self._require_marks(marks, self._apply(reshape(marked), trial))
            except InvalidRequestError as error:
                refusals.append(error)
            else:
                return self._apply(reshape(messages), inputs)
        raise refusals[-2]  # the last try before `_as_parts`, which changed the content's form

    def _known(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        known = dict(arguments)
        if known.get("enable_thinking") is False and "think" not in self._source:
            del known["enable_thinking"]  # a model that never reasons already complies
        if unread := sorted(known.keys() - self._variables):
            takes = f"it reads {sorted(self._variables)}" if self._variables else "it reads none"
            message = f"the model's chat template has no argument {unread[0]!r}; {takes}"
            field = f"chat_template_kwargs.{unread[0]}"
            raise InvalidRequestError("request.unsupported", message, field)
        return known

    def _require_marks(self, marks: _Marks, rendered: str) -> None:
        for field in marks.missing_from(rendered):
            if (kind := field.rpartition(".")[2]) not in _OPTIONAL:
                message = f"the model's chat template would leave {field} out of the prompt"
                raise InvalidRequestError("request.template_refused", message, field)
            if self._unreported.pop(kind, False):  # in one step, since threads share this
                _log.warning("the chat template left out a message's %s; this is said once", kind)

    def _apply(self, messages: Sequence[_Message], inputs: TemplateInputs) -> str:
        try:
            rendered: str = self._processor.apply_chat_template(
                list(messages),
                tools=list(inputs.tools) or None,
                add_generation_prompt=inputs.add_generation_prompt,
                continue_final_message=inputs.continue_final_message,
                tokenize=False,
                **inputs.arguments,
            )
        except Exception as error:  # a template is a program, run on the caller's values
            message = f"the model's chat template refuses these messages: {error}"
            raise InvalidRequestError("request.template_refused", message, "messages") from None
        return rendered


class _Marks:
    """Replaces a chat's texts with numbered marks, and remembers which field each stands for."""

    def __init__(self) -> None:
        self._fields: list[str] = []

    def message(self, message: _Message, at: str) -> _Message:
        marked, content = dict(message), message["content"]
        if isinstance(content, str):
            marked["content"] = self._text(content, at)
        else:
            marked["content"] = [
                part | {"text": self._text(part["text"], at)} if "text" in part else part
                for part in content
            ]
        for name in message.keys() & _OPTIONAL:
            marked[name] = self._text(message[name], f"{at}.{name}")
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self.function(call, f"{at}.tool_calls") for call in calls]
        return marked

    def function(self, entry: _Message, at: str) -> _Message:
        """A tool, or a call of one."""
        return {**entry, "function": entry["function"] | {"name": self._text("name", at)}}

    def missing_from(self, rendered: str) -> list[str]:
        found = set(map(int, _MARKS.findall(rendered)))
        return [field for number, field in enumerate(self._fields) if number not in found]

    def _text(self, text: str, field: str) -> str:
        if not text.strip():
            return text
        self._fields.append(field)
        return _MARK.format(len(self._fields) - 1)


def _as_parts(messages: Sequence[_Message]) -> Sequence[_Message]:
    return [
        {**each, "content": [{"type": "text", "text": each["content"]}]}
        if isinstance(each["content"], str)
        else each
        for each in _join_instructions(messages)
    ]


def _join_instructions(messages: Sequence[_Message]) -> Sequence[_Message]:
    """The leading system turns as one, with an empty line between them."""
    leading = [each["content"] for each in takewhile(lambda m: m["role"] == "system", messages)]
    if len(leading) < 2:
        return messages
    joined: Any = []
    if all(isinstance(content, str) for content in leading):
        joined = "\n\n".join(leading)
    else:
        for content in leading:
            joined += [{"type": "text", "text": "\n\n"}] * bool(joined)
            joined += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [{**messages[0], "content": joined}, *messages[len(leading) :]]
