"""`mmhandoff check`: the split path against the whole model in one process."""

import json
import math
import os
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated, Any

import typer
from typer import Option

from mmhandoff.adapters.models.families import family_of, served_types
from mmhandoff.cli.check_report import show_all
from mmhandoff.cli.options import (
    DEFAULT_MODEL,
    AsJson,
    Question,
    Services,
    refuse,
)
from mmhandoff.cli.terminal import (
    FAULT,
    TROUBLE,
    failing_with,
    needing,
    progress_console,
)
from mmhandoff.client import Client
from mmhandoff.core import InvalidRequestError
from mmhandoff.diagnostics.cases import FAILED, PASSED
from mmhandoff.diagnostics.parity import Report, check_parity, modalities_of
from mmhandoff.diagnostics.wording import counted
from mmhandoff.rpc.address import is_local, named_host
from mmhandoff.v1.prefill_pb2 import PrefillServiceInfoResponse

_QUESTION = "Describe what you {}, in order."
_SAMPLE_FRAMES = 4
_CHUNK_TOKENS = 64  # small, so that even a short prompt is cut several times


def check(
    *,
    asked: Question,
    tolerance: Annotated[
        float | None,
        Option(
            help="The largest log-prob difference allowed. The default depends on the dtype.", min=0
        ),
    ] = None,
    as_json: AsJson = False,
    services: Services,
) -> None:
    r"""Compare the two services with the whole model in one process.

    The cases end prefill chunks and prefix-cache hits inside the media. It exits with 1 if a case
    fails, and with 2 if it cannot tell. An unlisted model type needs no --allow-model-type here.

    With addresses, each --prefill is checked in turn. Then --device is where the whole model runs,
    and --chunk-tokens states the chunk size that the prefill service was started with.

    Examples:
      mmhandoff check --model Qwen/Qwen3-VL-8B-Instruct
      mmhandoff check --model Qwen/Qwen3-VL-8B-Instruct --video clip.mp4 \
        --encoder 127.0.0.1:50051 --prefill 127.0.0.1:50052
    """
    refuse(
        (services.are_running and not services.model, "give --model, for the reference"),
        (not math.isfinite(tolerance or 0), "--tolerance must be finite"),
    )
    replace(services, device=None, chunk_tokens=None).vet("encoder", "prefill")
    if not (services.are_running or services.chunk_tokens or os.getenv("MMHANDOFF_CHUNK_TOKENS")):
        services = replace(services, chunk_tokens=_CHUNK_TOKENS)
    with failing_with(TROUBLE, as_json):
        with needing("transformers"):  # now, and not once the services have started
            if not find_spec("transformers"):
                raise ModuleNotFoundError(name="transformers")
            given = _body(asked) if asked.has_media else None
            if not services.are_running:
                services = replace(services, allow_model_type=_to_prove(services.model))
        reports = {}
        with services.reached("encoder", "prefill") as connection:
            for address in dict.fromkeys(services.prefill or [connection["prefill"]]):
                connection["prefill"] = _one_service(address)
                with Client(**connection) as client:
                    reports[address] = _run(client, services, given or asked, tolerance)

    show_all(reports, as_json)
    if (verdicts := {report.verdict for report in reports.values()}) != {PASSED}:
        raise typer.Exit(FAULT if FAILED in verdicts else TROUBLE)


def _one_service(address: str) -> str:
    """A prefix hit needs the service that was primed. Left to gRPC, a name is one connection."""
    return f"dns:///{address}" if named_host(address) and not is_local(address) else address


def _to_prove(model: str | None) -> list[str]:
    """The model's type, if it is not listed. One that is known not to work is refused here."""
    if not model:
        return []
    from mmhandoff.adapters.models.hub import model_folder

    try:
        config = json.loads((model_folder(model, weights=False) / "config.json").read_bytes())
        name = str(config["model_type"])
    except (OSError, ValueError, KeyError, TypeError):
        return []  # the services say what is wrong with it
    family_of(name, [name])
    return [name] * (name not in served_types())


def _body(asked: Question) -> dict[str, Any]:
    sense = "see" if asked.image or asked.video else "hear"
    body = replace(asked, question=asked.question or _QUESTION.format(sense)).body()
    if any(isinstance(part[part["type"]], str) for part in body["messages"][0]["content"][:-1]):
        message = "the reference fetches no URL; download the file, and give its name"
        raise InvalidRequestError("reference.unsupported", message)
    return body


def _samples(asked: Question, prefill: PrefillServiceInfoResponse) -> list[dict[str, Any]]:
    """A question for each kind of media. On a listed type, the clip stands for images too."""
    from mmhandoff.diagnostics.samples import sample_parts

    kinds = modalities_of(prefill)
    refuse((asked.has_media_or_options and "video" not in kinds, "this model takes no video"))
    if {"image", "video"} <= set(kinds) and prefill.info.model.family in served_types():
        kinds.remove("image")
    bodies = []
    for kind in kinds:
        own = Question(asked.question or _QUESTION.format("hear" if kind == "audio" else "see"))
        if kind == "video":
            frames = asked.num_frames if asked.has_media_or_options else _SAMPLE_FRAMES
            own = replace(own, fps=asked.fps, num_frames=frames)
        bodies.append(own.body())
        bodies[-1]["messages"][0]["content"][:0] = sample_parts(kind)
    return bodies


def _run(
    client: Client, services: Services, asked: dict[str, Any] | Question, tolerance: float | None
) -> Report:
    client.encoder_info(timeout=services.timeout)  # an absent service is trouble, not a fault
    prefill = client.prefill_info(timeout=services.timeout)
    chunk_tokens = prefill.info.limits.get("chunk_tokens") or services.chunk_tokens
    refuse(
        (
            services.chunk_tokens not in (None, chunk_tokens),
            f"the prefill service says that it runs with --chunk-tokens {chunk_tokens}",
        )
    )
    console = progress_console()
    console.print(f"Loading the reference, in {prefill.info.model.dtype}")
    with needing("transformers"), console.status("loading") as status:
        return check_parity(
            client,
            prefill,
            _samples(asked, prefill) if isinstance(asked, Question) else [asked],
            model=services.model or DEFAULT_MODEL,
            device=services.device or "auto",
            tolerance=tolerance,
            chunk_tokens=chunk_tokens,
            timeout=services.timeout,
            on_progress=lambda done: status.update(f"compared {counted(done, 'case')}"),
        )
