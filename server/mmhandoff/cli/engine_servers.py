"""`mmhandoff vllm serve` and `mmhandoff sglang serve`."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mmhandoff.adapters.shared.launch import ServerSettings
from mmhandoff.cli.flags import command
from mmhandoff.cli.options import refuse, with_variable
from mmhandoff.cli.parser import Command, group
from mmhandoff.cli.terminal import needing
from mmhandoff.transport.intake import IntakeSettings

vllm = group(
    "Run vLLM's own server, with its media encoded by mmhandoff encoders.",
    "mmhandoff vllm serve Qwen/Qwen3-VL-8B-Instruct --encoder 127.0.0.1:50051",
)
sglang = group(
    "Run SGLang's own server, with its media encoded by mmhandoff encoders.",
    "mmhandoff sglang serve Qwen/Qwen3-VL-8B-Instruct --encoder 127.0.0.1:50051",
)
_OWN_HELP = {
    "tls_cert": "A PEM certificate to show the encoders.",
    "token_file": "Send the encoders this file's first token.",
}


@dataclass(frozen=True)
class Flags:
    """None of these is a flag of either engine's."""

    encoder: Annotated[
        list[str] | None, with_variable("encoder", "An encoder's address or DNS name. Required.")
    ] = None
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    token_file: Path | None = None
    keepalive_seconds: float = IntakeSettings.keepalive_seconds
    allow_encoder: tuple[str, ...] = ()
    compatible_digest: tuple[str, ...] = ()
    transport: Literal["auto", "shared_memory", "nixl", "bulk_socket", "grpc"] = "auto"
    max_held_bytes: int = IntakeSettings.max_held_bytes
    reserve_seconds: float = IntakeSettings.reserve_seconds
    shm_dir: Path = Path(IntakeSettings.shm_dir)
    shm_checksums: bool = False
    nixl: bool = False

    def settings(self) -> dict[str, Any]:
        given = {
            name: str(value) if isinstance(value, Path) else value
            for name, value in vars(self).items()
        }
        return given | {"encoder": tuple(self.encoder or ())}


def _words_for(engine: str) -> Any:
    return typer.Argument(metavar="MODEL [FLAGS]...", help=f"The arguments of `{engine} serve`.")


def _serve_vllm(
    context: Annotated[typer.Context, None],
    words: Annotated[list[str] | None, _words_for("vllm")] = None,
    *,
    flags: Flags,
) -> None:
    r"""Start `vllm serve`, and have encoders decode and encode its media.

    Every flag that is not listed here goes to vLLM, --config too. --help=all lists vLLM's flags.

    Examples:
      mmhandoff vllm serve Qwen/Qwen3-VL-8B-Instruct --max-model-len 32768 \
        --encoder 127.0.0.1:50051
    """
    words = _vetted(context, words or [], flags)
    with needing("vllm"):
        import_module("vllm")
        from mmhandoff.adapters.vllm.serve import serve

    serve(words, ServerSettings(**flags.settings()))


def _serve_sglang(
    context: Annotated[typer.Context, None],
    words: Annotated[list[str] | None, _words_for("sglang")] = None,
    *,
    flags: Flags,
) -> None:
    r"""Start `sglang serve`, and have encoders decode and encode the media of its chats.

    Every flag that is not listed here goes to SGLang, --config too. --help=all lists its flags.

    Examples:
      mmhandoff sglang serve Qwen/Qwen3-VL-8B-Instruct --context-length 32768 \
        --encoder 127.0.0.1:50051
    """
    words = _vetted(context, words or [], flags)
    with needing("sglang"):
        import_module("sglang")
        from mmhandoff.adapters.sglang.serve import serve

    serve(["--help"] if "--help=all" in words else words, ServerSettings(**flags.settings()))


def _vetted(context: typer.Context, words: list[str], flags: Flags) -> list[str]:
    if {"--help", "-h"} & set(words):
        typer.echo(context.get_help())
        raise typer.Exit
    is_help = any(word.startswith("--help=") for word in words)
    refuse((not (flags.encoder or is_help), "give --encoder ADDRESS"))
    return words


# Typer's own --help would refuse --help=SECTION.
for _app, _serve in ((vllm, _serve_vllm), (sglang, _serve_sglang)):
    _app.command(
        "serve",
        cls=Command,
        add_help_option=False,
        context_settings={"ignore_unknown_options": True},
    )(command(_serve, own_help=_OWN_HELP))
