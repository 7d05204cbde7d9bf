"""`mmhandoff vllm serve` and `mmhandoff sglang serve`."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mmhandoff.adapters.shared.launch import ServerSettings
from mmhandoff.cli.flags import command
from mmhandoff.cli.options import refuse
from mmhandoff.cli.terminal import needing
from mmhandoff.transport.intake import IntakeSettings

vllm = typer.Typer(help="vLLM's own server, with media encoded elsewhere.", no_args_is_help=True)
sglang = typer.Typer(
    help="SGLang's own server, with media encoded elsewhere.", no_args_is_help=True
)


def _option(name: str, meaning: str) -> Any:
    return typer.Option(help=meaning, envvar=f"MMHANDOFF_{name.upper()}", show_default=False)


@dataclass(frozen=True)
class Flags:
    """None of these is a flag of either engine's."""

    encoder: Annotated[
        list[str] | None,
        _option("encoder", "An encoder's address or DNS name. Required, and repeatable."),
    ] = None
    tls_ca: Path | None = None
    tls_cert: Annotated[
        Path | None, _option("tls_cert", "A PEM certificate to show the encoders.")
    ] = None
    tls_key: Path | None = None
    token_file: Annotated[
        Path | None, _option("token_file", "Show the encoders the first token in this file.")
    ] = None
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
    return typer.Argument(metavar=f"MODEL and flags of {engine} serve", show_default=False)


def serve_vllm(
    context: Annotated[typer.Context, None],
    words: Annotated[list[str] | None, _words_for("vllm")] = None,
    *,
    flags: Flags,
) -> None:
    """Start `vllm serve`, and have encoders decode and encode its media.

    Every flag that is not listed here goes to vLLM. --help=all lists those.
    """
    words = _vetted(context, words or [], flags)
    with needing("vllm"):
        import_module("vllm")
        from mmhandoff.adapters.vllm.serve import serve

    serve(words, ServerSettings(**flags.settings()))


def serve_sglang(
    context: Annotated[typer.Context, None],
    words: Annotated[list[str] | None, _words_for("sglang")] = None,
    *,
    flags: Flags,
) -> None:
    """Start `sglang serve`, and have encoders decode and encode the media of its chats.

    Every flag that is not listed here goes to SGLang. --help=all lists those.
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
for _app, _serve in ((vllm, serve_vllm), (sglang, serve_sglang)):
    _app.command("serve", add_help_option=False, context_settings={"ignore_unknown_options": True})(
        command(_serve)
    )
