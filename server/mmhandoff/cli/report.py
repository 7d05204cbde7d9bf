"""An answer, as a JSON record or as a few lines for a person."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.filesize import decimal

from mmhandoff.client import Answer, Delta
from mmhandoff.core import Handoff, Item, to_bytes
from mmhandoff.diagnostics.wording import counted, size_of

_STAGES = (
    "upload",
    "download",
    "process",
    "layout",
    "reserve",
    "vision",
    "check",
    "buffer",
    "fetch",
    "prefill",
    "decode",
)
_MAX_TIMES = 8


def record(answer: Answer, with_layout: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": answer.text,
        "token_ids": answer.token_ids,
        "logprobs": answer.logprobs,
        "finish_reason": answer.finish_reason,
        "usage": asdict(answer.usage),
        "timings": answer.timings,
    }
    if len(answer.choices) > 1 or any(
        each.top_logprobs or each.reasoning or each.tool_calls for each in answer.choices
    ):
        fields["choices"] = list(map(_choice, answer.choices))
    return fields | _layout(answer.handoff) if with_layout else fields


def _choice(choice: Delta) -> dict[str, Any]:
    return {
        "text": choice.text,
        "reasoning": choice.reasoning,
        "tool_calls": [call._asdict() for call in choice.tool_calls],
        "token_ids": choice.token_ids,
        "logprobs": choice.logprobs,
        "top_logprobs": [[(t.token_id, t.logprob) for t in top] for top in choice.top_logprobs],
        "finish_reason": choice.finish_reason,
    }


def beyond_the_text(answer: Answer) -> Iterator[str]:
    """Whatever else the model said, for a person who has been shown the first answer's text."""
    for choice in answer.choices:
        if choice.index:
            yield f"[answer {choice.index + 1}] {choice.text.lstrip()}"
        if choice.reasoning:
            yield f"[reasoning] {choice.reasoning}"
        yield from (f"[call] {call.name} {call.arguments}" for call in choice.tool_calls)


def _layout(handoff: Handoff) -> dict[str, Any]:
    mrope = handoff.mrope
    return {
        "prompt_token_ids": handoff.token_ids,
        "positions": mrope and mrope.positions.array().tolist(),
        "mrope_delta": mrope and mrope.delta,
        "timestamps": [
            [group.timestamp for group in item.groups] for item in handoff.items if item.groups
        ],
    }


def summary(answer: Answer) -> str:
    handoff, usage = answer.handoff, answer.usage
    positions = f"mRoPE, delta {handoff.mrope.delta:,}" if handoff.mrope else "plain positions"
    pads = sum(item.num_pads for item in handoff.items)
    cached = f", {usage.cached_tokens:,} from the prefix cache" if usage.cached_tokens else ""
    size = f"{decimal(len(to_bytes(handoff)))} of handoff"
    if usage.fetched_bytes:
        size += f", {decimal(usage.fetched_bytes)} of rows by {answer.timings['transport']}"
    milliseconds = {stage: float(answer.timings.get(f"{stage}_ms", 0)) for stage in _STAGES}
    lines = [
        ("prompt", f"{usage.prompt_tokens:,} tokens, {pads:,} of them media{cached}; {positions}"),
        *((item.modality, describe_item(item)) for item in handoff.items),
        ("bytes", size),
        ("ms", ", ".join(f"{stage} {ms:,.0f}" for stage, ms in milliseconds.items() if ms >= 0.5)),
        ("answer", f"{usage.completion_tokens} tokens, ended by {answer.finish_reason}"),
    ]
    return "\n".join(f"  {label:<7} {text}" for label, text in lines)


def describe_runs(item: Item) -> str:
    text = f"{size_of(item)}, {counted(len(item.runs), 'run')}"
    if not (lengths := sorted({run.length for run in item.runs})):
        return text
    return f"{text} of {lengths[0]:,}" + f" to {lengths[-1]:,}" * (len(lengths) > 1)


def describe_item(item: Item) -> str:
    text = describe_runs(item)
    times = [f"{group.timestamp:.2f}" for group in item.groups]
    if len(times) > _MAX_TIMES:
        times[_MAX_TIMES - 2 : -1] = ["..."]
    return f"{text}, timestamps {' '.join(times)} s" if times else text
