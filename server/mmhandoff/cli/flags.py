"""Makes a Typer command of a function whose parameters may be dataclasses. Each field is a flag.

A parameter that is not annotated with its option is a setting: it has a line in `HELP`, and an
MMHANDOFF_* variable.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Annotated, Any, get_origin

import typer

from mmhandoff.core.limits import Limits

HELP = {
    "model": "A hub name or a folder.",
    "listen": "HOST:PORT or unix:PATH to serve on. Port 0 takes a free one.",
    "engine": "The back end.",
    "engine_args": "A JSON object of arguments for the engine, or @FILE that holds one.",
    "device": "auto, cpu, cuda, cuda:1 and so on.",
    "dtype": "auto, float32, float16 or bfloat16. Both services must agree.",
    "allow_model_type": "Serve this unlisted model type, which `mmhandoff check` has proved.",
    "max_requests": "Requests in progress at once.",
    "max_held_bytes": "Memory for rows.",
    "reserve_seconds": "How long a request waits for that memory.",
    "shm_dir": "Where shared-memory segments are kept.",
    "nixl": "Move rows with NIXL where the peer has it too. It is not encrypted.",
    "cuda_ipc": "Move rows between GPU memories where the peer has this too. Untried on a GPU.",
    "tls_cert": "A PEM certificate. With it the service speaks only TLS.",
    "tls_key": "The certificate's PEM key.",
    "tls_client_ca": "Require callers to have a certificate that this CA has signed.",
    "token_file": "Require a bearer token in this file, one a line.",
    "encoder_token_file": "Show encoders the first token in this file, not that of --token-file.",
    "keepalive_seconds": "Ping peers this often, and wait twice as long for an answer. 0: never.",
    "drain_seconds": "How long to wait for requests and leases after SIGTERM.",
    "metrics_listen": "HOST:PORT for plain HTTP: /metrics and /ready.",
    "log_format": "The form of the log on standard error.",
    "tls_ca": "The CA that has signed the encoders' certificates.",
    "advertise": "The address by which prefill services reach this encoder.",
    "lease_seconds": "How long rows are held without a renewal.",
    "cache_bytes": "Rows kept for reuse. Files are kept too, up to half as much. 0: neither.",
    "inline_bytes": "A prompt with no more rows than this carries them in its handoff.",
    "shared_memory": "Let readers on this host map the rows.",
    "bulk_listen": "HOST:PORT for the bulk socket, which is not encrypted.",
    "allow_media_host": "HOST or HOST:PORT from which media URLs may be fetched. Repeatable.",
    "media_timeout": "Seconds for one download, each MiB of an upload, or a peer's next rows.",
    "decode_threads": "Threads that decode and resize. 0 is one a core, from 2 to 8.",
    "batch_patches": "The most patches in a batch of the vision tower. 0 leaves it to the engine.",
    "max_pixel_bytes": "Memory for decoding, and for pixels that wait for the tower.",
    "max_upload_bytes": "Memory for the files of all requests, uploaded or downloaded.",
    "chunk_tokens": "Prompt tokens per step.",
    "prefix_cache_bytes": "Memory for reusing prefixes. 0 turns reuse off.",
    "transport": "Use this transport and no other.",
    "shm_checksums": "Verify checksums on shared memory too.",
    "allow_encoder": "HOST, HOST:PORT, network or unix:PATH of encoders to call. Repeatable.",
    "compatible_digest": "A digest to accept in place of this model's own. Repeatable.",
    "max_media_bytes": "All the media of one request.",
    "max_image_pixels": "One image or frame, before or after resizing.",
    "max_video_pixels": "One video's sampled frames, as sent or after resizing.",
    "max_frames": "Frames sampled from one video.",
    "max_audio_seconds": "The length of one audio file.",
    "max_items": "Images, videos and audio files in one prompt.",
    "max_prompt_tokens": "The expanded prompt. The model's context also bounds it.",
    "max_runs": "Runs, or frame groups, in one prompt.",
    "max_tensor_bytes": "The rows of one item.",
    "max_extension_bytes": "All the extensions of one handoff.",
    "max_extension_depth": "Nesting in one extension.",
}
_MAY_BE_ZERO = (
    "reserve_seconds",
    "drain_seconds",
    "keepalive_seconds",
    "cache_bytes",
    "inline_bytes",
    "prefix_cache_bytes",
    "decode_threads",
    "batch_patches",
)
_REPEATABLE = tuple[str, ...]


def command(
    function: Callable[..., None], without: Collection[str] = (), own_help: Mapping[str, str] = {}
) -> Callable[..., None]:
    """The fields in `without` get no flag, and keep their defaults."""

    def run(**given: Any) -> None:
        _call(function, given)

    flags = [flag for flag in _flags(function, {**HELP, **own_help}) if flag.name not in without]
    run.__doc__ = function.__doc__
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def _flags(target: Any, help: Mapping[str, str]) -> Iterator[inspect.Parameter]:
    for each in inspect.signature(target, eval_str=True).parameters.values():
        each = each.replace(kind=each.KEYWORD_ONLY)
        if is_dataclass(each.annotation):
            yield from _flags(each.annotation, help)
        elif get_origin(each.annotation) is Annotated:
            yield each
        else:
            yield _setting(each, help[each.name], "Limits" if target is Limits else None)


def _setting(parameter: inspect.Parameter, help: str, panel: str | None) -> inspect.Parameter:
    name, hint, default = parameter.name, parameter.annotation, parameter.default
    if hint == _REPEATABLE:
        hint, default = list[str] | None, None

    def in_range(context: typer.Context, number: float) -> Any:
        source = context.get_parameter_source(name)
        if source and source.name == "DEFAULT":
            return default  # the very object, which may be a `Default`
        if not (0 < number < math.inf or (number == 0 and name in _MAY_BE_ZERO)):
            raise typer.BadParameter(f"{number} is not a positive number")
        return number

    option = typer.Option(
        help=help,
        envvar=f"MMHANDOFF_{name.upper()}",
        callback=in_range if hint in (int, float) else None,
        rich_help_panel=panel,
    )
    return parameter.replace(annotation=Annotated[hint, option], default=default)


def _call(target: Any, given: dict[str, Any]) -> Any:
    arguments = {}
    for name, each in inspect.signature(target, eval_str=True).parameters.items():
        if is_dataclass(each.annotation):
            arguments[name] = _call(each.annotation, given)
        elif each.annotation == _REPEATABLE:
            arguments[name] = tuple(given[name] or ())
        elif name in given:
            arguments[name] = given[name]
    return target(**arguments)
