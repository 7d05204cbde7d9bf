"""Takes reasoning and tool calls out of an answer's text, by transformers' response templates.

The library's stream loses the text of a call that it cannot read, and closes one that was cut off.
So the stream only finds where each call lies, and a whole call is then parsed alone.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import regex  # type: ignore[import-untyped]  # the dialect of the templates
from tokenizers import Tokenizer
from transformers.utils.chat_parsing import ResponseParser, parse_response

from mmhandoff.adapters.models.tool_types import read_tools

Template = Mapping[str, Any]
_Event = Mapping[str, Any]

_CALLS = "tool_calls"
_REASONING = ("reasoning_content", "thinking", "reasoning")
_CLOSINGS = ("close", "close_pattern")
# transformers strips an argument's white space, which would change a file that a tool is to write.
_STRIPPED, _BETWEEN_LINES = r">\s*(?P<value>.*?)\s*</", r">\n?(?P<value>.*?)\n?</"


def find_template(own: Template | None, model_type: str | None) -> Template | None:
    """The checkpoint's own, or else the one that transformers keeps for the model type."""
    # Not at the top: in releases with no parser, this import fails, and not with an ImportError.
    from transformers.cli.serving.utils import get_response_template

    tokenizer = SimpleNamespace(response_template=own)
    config = SimpleNamespace(model_type=model_type)
    config.config = config  # the release that SGLang pins takes a model in its place
    found: Template | None = get_response_template(tokenizer, config)
    return found


@dataclass
class Parsed:
    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # name, and arguments as JSON


class ResponseFormat:
    """How one model marks the parts of an answer."""

    def __init__(self, template: Template, tokenizer: Tokenizer, special: Mapping[int, str]):
        ResponseParser(template, prefix="")  # raises for a template that is wrong
        self.template = template
        self._tokenizer = tokenizer
        self._anchor = regex.compile(_pattern(template, "start_anchor"), regex.DOTALL)
        marked = [each for each in template["fields"].values() if _pattern(each, "open")]
        markup = json.dumps(marked, ensure_ascii=False).replace("\\", "")
        # The special tokens that a parser must be shown.
        self.delimiter_ids = {token_id for token_id, text in special.items() if text in markup}

    def parsers(self, prompt: Sequence[int], tools_json: str) -> Callable[[], Parser]:
        """Makes a parser for each answer to this prompt."""
        prefix, tools = self._last_turn(prompt), read_tools(tools_json)
        return lambda: Parser(self, prefix, tools)

    def outline(self, with_calls: bool) -> Template:
        """The template with every part left as text, and each call's opening kept."""
        fields: dict[str, Any] = {}
        for name, given in self.template["fields"].items():
            opening, closing = _pattern(given, "open"), _pattern(given, "close")
            if not opening:  # the leftover, whose close is the end token and would eat white space
                fields[name] = {}
            elif name != _CALLS:
                fields[name] = {key: given[key] for key in _CLOSINGS if key in given}
                # Only an answer's start opens reasoning. Later, the model is writing about the tag.
                at_start = r"(?<=\A\s*)" if name in _REASONING else ""
                fields[name]["open_pattern"] = f"{at_start}(?:{opening})"
                fields[name]["transform"] = "{content}"
            elif with_calls:
                fields[name] = {
                    "open_pattern": f"(?P<_open>{opening})",
                    **({"close_pattern": closing} if closing else {}),
                    "content_args": {"strip": False},
                    "transform": ["{_open}", "{content}"],
                }
        return {"start_anchor_pattern": self._anchor.pattern, "fields": fields or {"content": {}}}

    def _last_turn(self, prompt: Sequence[int]) -> str:
        """What the prompt holds of the answer, such as an open `<think>` or a continued text."""
        size = 16
        while True:
            tail = self._tokenizer.decode(list(prompt[-size:]), skip_special_tokens=False)
            if anchors := list(self._anchor.finditer(tail)):
                return str(tail[anchors[-1].start() :])
            if size >= len(prompt):
                return ""
            size *= 8


class Parser:
    """Parses one answer. White space beside markup is dropped, and no other text is lost."""

    def __init__(self, form: ResponseFormat, prefix: str, tools: Mapping[str, Any]) -> None:
        self.delimiter_ids = form.delimiter_ids
        self._template, self._tools = form.template, tools
        self._is_after_markup = False
        self._space = ""  # white space that is held back, in case the reasoning ends with it
        self._num_from_prompt = 0  # characters of the prompt that the stream has yet to give back
        self._since_last_call = prefix
        outline = form.outline(with_calls=bool(tools))
        self._stream = ResponseParser(outline, prefix=prefix)
        self._read(self._stream.initial_events)
        self._space = ""
        # Finishing a second parser shows how much of the prompt the stream is still holding back.
        _, held = ResponseParser(outline, prefix=prefix).finalize()
        unsent = self._since_last_call
        self._num_from_prompt = sum(len("".join(texts)) for _, texts in self._parts(held))
        self._since_last_call = unsent

    def push(self, text: str, is_last: bool) -> Parsed:
        self._since_last_call += text
        events = self._stream.feed(text) if text else []
        return self._read([*events, *self._stream.finalize()[1]] if is_last else events)

    def _read(self, events: Sequence[_Event]) -> Parsed:
        parsed = Parsed()
        for name, texts in self._parts(events):
            if not texts:
                self._is_after_markup, self._space, self._num_from_prompt = True, "", 0
                continue
            whole = "".join(texts)
            new = whole[self._num_from_prompt :]
            self._num_from_prompt = max(0, self._num_from_prompt - len(whole))
            if name == _CALLS and (calls := self._calls(*texts)):
                parsed.calls += calls if new else []
                self._is_after_markup = True
                continue
            if self._is_after_markup:
                new = new[-len(whole.lstrip()) :] if whole.strip() else ""
                self._is_after_markup = not whole.strip()
            if name in _REASONING:
                new = self._space + new
                parsed.reasoning += new.rstrip()
                self._space = new[len(new.rstrip()) :]
            else:
                parsed.text += new
        return parsed

    def _parts(self, events: Sequence[_Event]) -> Iterator[tuple[str, Sequence[str]]]:
        """Each event's field and texts.

        Plain text is one string. A tool call is its opening, body and closing. The start and the
        end of reasoning have no strings.
        """
        for event in events:
            name, kind = event["field"], event["type"]
            if name == _CALLS and kind == "region_close":
                yield name, [*event["value"], self._closing_after("".join(event["value"]))]
            elif name != _CALLS and kind == "region_chunk":
                yield name, [event["text"]]
            elif name in _REASONING:
                yield name, []

    def _closing_after(self, call: str) -> str:
        """The delimiter that closed a call, or "" if the call was cut off.

        The stream does not report the delimiter in the transformers release that SGLang pins.
        """
        closing = _pattern(self._template["fields"][_CALLS], "close")
        # The call is not made part of the pattern: compiling 100 kB takes most of a second.
        for found in regex.finditer(closing, text := self._since_last_call, regex.DOTALL):
            if text.endswith(call, 0, found.start()):
                self._since_last_call = text[found.end() :]
                return str(found[0])
        return ""

    def _calls(self, opening: str, body: str, closing: str) -> list[tuple[str, str]]:
        """Names and arguments. Empty unless the whole text is calls of the request's tools."""
        spec = self._template["fields"][_CALLS]
        if _pattern(spec, "close") and not closing:
            return []
        tag = spec.get("content_args", {}).get("tag_pattern")
        if tag and regex.sub(tag, "", body, flags=regex.DOTALL).strip():  # the library skips it
            return []
        if tag:
            exact = {"tag_pattern": tag.replace(_STRIPPED, _BETWEEN_LINES)}
            spec = spec | {"content_args": spec["content_args"] | exact}
        alone = {**self._template, "fields": {_CALLS: spec | {"repeats": False}}}
        try:
            text, tools = opening + body + closing, list(self._tools.values())
            found = parse_response(text, alone, prefix="", tools=tools)[_CALLS]
            return [self._call(each) for each in (found if isinstance(found, list) else [found])]
        except (ValueError, LookupError, TypeError, RecursionError):
            return []

    def _call(self, call: Mapping[str, Any]) -> tuple[str, str]:
        name, arguments = call["function"]["name"], call["function"].get("arguments", {})
        has_other_keys = call["function"].keys() - {"name", "arguments"}  # which would be lost
        if name not in self._tools or not isinstance(arguments, dict) or has_other_keys:
            raise ValueError("not a call of a tool")
        as_json = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        as_json.encode()  # raises for half of a surrogate pair, which no message can carry
        return name, as_json


def _pattern(spec: Mapping[str, Any], name: str) -> str:
    """A regex for a delimiter, given as a pattern, a string or a list. Empty if there is none."""
    literals = [given] if isinstance(given := spec.get(name, []), str) else given
    either = "|".join(map(regex.escape, sorted(literals, key=len, reverse=True)))
    return str(spec.get(f"{name}_pattern", either))
