"""`mmhandoff run`: questions through both services, or a saved handoff through prefill."""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from mmhandoff.cli import report
from mmhandoff.cli.options import DEFAULT_MODEL, Question, Services, refuse
from mmhandoff.cli.request_file import read_requests
from mmhandoff.cli.terminal import failing_with, show_error
from mmhandoff.client import Answer, AsyncClient, AsyncStream
from mmhandoff.core import check
from mmhandoff.core.errors import MMHandoffError
from mmhandoff.diagnostics.files import read_handoff


def run(
    *,
    asked: Question,
    requests: Annotated[
        Path | None, Option(help="A file of chat bodies, in place of a question; - for stdin.")
    ] = None,
    handoff: Annotated[
        Path | None, Option(help="A saved handoff to replay, in place of a question; - for stdin.")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens in the answer.", min=1)] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line per request.")] = False,
    layout: Annotated[
        bool, Option("--layout", help="Add token ids, positions and timestamps to --json.")
    ] = False,
    concurrency: Annotated[int, Option(help="How many requests to send at once.", min=1)] = 1,
    services: Services,
) -> None:
    r"""Answer a question, a file of requests or a saved handoff.

    Without --encoder and --prefill, it starts the services on loopback and stops them afterwards.

    Examples:
      mmhandoff run --video clip.mp4 "What happens?"
      mmhandoff run --requests chats.jsonl --json \
        --encoder 127.0.0.1:50051 --prefill 127.0.0.1:50052
    """
    needed = ["prefill"] if handoff else ["encoder", "prefill"]
    refuse(
        (
            [asked.question, requests, handoff].count(None) != 2,
            "give one of a question, --requests and --handoff",
        ),
        (layout and not as_json, "--layout goes with --json"),
        (
            requests and (asked.has_media_or_options or max_tokens),
            "with --requests, media and options go in the file",
        ),
        (handoff and asked.has_media_or_options, "a handoff already holds its media"),
    )
    services.vet(*needed)

    saved = None
    bodies: list[Any] = [{"max_tokens": max_tokens}]
    if requests:
        bodies = read_requests(requests)
    with failing_with(1, as_json):
        if handoff:
            saved = check(read_handoff(handoff)).handoff  # before a model is loaded for it
        elif not requests:
            bodies[0] |= asked.body()
    if saved and not services.are_running:
        # A name in a file is not reason enough to download that model.
        maker = saved.model.name or saved.model.family
        is_unknown = not services.model and maker != DEFAULT_MODEL
        refuse((is_unknown, f"give --model or --prefill; this handoff was made by {maker!r:.200}"))
        services = replace(services, dtype=services.dtype or saved.model.dtype)

    def ask(client: AsyncClient, body: Any) -> AsyncStream:
        if saved:
            return client.generate(saved, body, timeout=services.timeout)
        return client.chat(body, timeout=services.timeout)

    with services.reached(*needed) as connection:
        client = AsyncClient(**connection)
        failures = asyncio.run(_answer_all(client, ask, bodies, as_json, layout, concurrency))
    if failures:
        raise typer.Exit(1)


async def _answer_all(
    client: AsyncClient,
    ask: Callable[[AsyncClient, Any], AsyncStream],
    bodies: list[Any],
    as_json: bool,
    layout: bool,
    concurrency: int,
) -> int:
    """Print each outcome in input order, and count the failures. One does not stop the rest."""
    slots = asyncio.Semaphore(concurrency)
    streams_text = not as_json and concurrency == 1

    async def answer(body: Any, earlier: asyncio.Task[bool] | None) -> bool:
        outcome: Answer | MMHandoffError = body
        async with slots:
            if not isinstance(body, MMHandoffError):
                outcome = await _outcome(ask(client, body), streams_text)
        if earlier and not earlier.done():  # output is in input order
            await earlier
        if isinstance(outcome, MMHandoffError):
            show_error(outcome, as_json)
        elif as_json:
            print(json.dumps(report.record(outcome, layout)), flush=True)
        else:
            text = "" if streams_text else outcome.text.lstrip()
            print(text, *report.beyond_the_text(outcome), sep="\n", flush=True)
            print(f"\n{report.summary(outcome)}\n", file=sys.stderr)
        return isinstance(outcome, MMHandoffError)

    async with client:
        tasks: list[asyncio.Task[bool]] = []
        for body in bodies:
            tasks.append(asyncio.create_task(answer(body, tasks[-1] if tasks else None)))
        return sum(await asyncio.gather(*tasks))


async def _outcome(stream: AsyncStream, streams_text: bool) -> Answer | MMHandoffError:
    has_begun = False
    try:
        async with stream:
            async for delta in stream:
                is_shown = streams_text and not delta.index
                if is_shown and (text := delta.text if has_begun else delta.text.lstrip()):
                    print(text, end="", flush=True)
                    has_begun = True
            return await stream.result()
    except MMHandoffError as error:
        if has_begun:
            print(flush=True)
        return error
