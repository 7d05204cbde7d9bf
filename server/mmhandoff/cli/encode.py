"""`mmhandoff encode`: one request, saved as a handoff with its rows."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from rich.filesize import decimal
from typer import Option

from mmhandoff.cli.options import (
    DEFAULT_MODEL,
    AsJson,
    EncoderService,
    Question,
    refuse,
)
from mmhandoff.cli.report import describe_item
from mmhandoff.cli.request_file import read_requests
from mmhandoff.cli.terminal import Page, failing_with, print_json
from mmhandoff.client import Client, save
from mmhandoff.core import InvalidRequestError, MMHandoffError
from mmhandoff.diagnostics.wording import counted


def encode(
    *,
    asked: Question,
    requests: Annotated[
        Path | None, Option(help="A file of one chat body, in place of a question; - for stdin.")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    as_json: AsJson = False,
    service: EncoderService,
) -> None:
    """Save a request's handoff and its embeddings in a file.

    Without --encoder, it starts an encoder on loopback and stops it afterwards.

    Examples:
      mmhandoff encode --video clip.mp4 "What happens?" -o clip.safetensors
    """
    refuse(
        ((asked.question is None) == (requests is None), "give either a question or --requests"),
        (
            requests and asked.has_media_or_options,
            "with --requests, media and options go in the file",
        ),
        (output == Path("-"), "--output needs a file's name"),
    )
    service.vet("encoder")
    with failing_with(1, as_json):
        _require_writable(output)
        body = _only_request(requests) if requests else asked.body()
        with (
            service.reached("encoder") as connection,
            Client(**connection) as client,
            client.encode(body, timeout=service.timeout) as leased,
        ):
            handoff = client.fetch(leased, timeout=service.timeout)
        if not service.are_running:  # that encoder knew the model only as a folder of the cache
            name = service.model or DEFAULT_MODEL
            handoff = replace(handoff, model=replace(handoff.model, name=name))
        save(handoff, output)

    size, num_tokens = output.stat().st_size, len(handoff.token_ids)
    if as_json:
        counts = {"bytes": size, "prompt_tokens": num_tokens, "items": len(handoff.items)}
        print_json({"file": str(output), **counts})
        return
    page = Page()
    page.line(f"Saved {output}: {counted(num_tokens, 'token')}, {decimal(size)}")
    page.facts((item.modality, describe_item(item)) for item in handoff.items)


def _require_writable(path: Path) -> None:
    """Before a model is loaded. Saving replaces the file, which would destroy a pipe or device."""
    if os.path.lexists(path) and not path.is_file():
        reason = "it is not a plain file"
    elif not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        reason = f"{path.parent} is not a folder that can be written to"
    else:
        return
    raise InvalidRequestError("file.unwritable", f"cannot write {path}: {reason}")


def _only_request(path: Path) -> Any:
    first, *others = read_requests(path)
    if others:
        message = f"{path} holds {1 + len(others)} requests, but a saved file holds one"
        raise InvalidRequestError("request_file.malformed", message)
    if isinstance(first, MMHandoffError):
        raise first
    return first
