"""`mmhandoff vllm serve`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mmhandoff.cli.flags import command
from mmhandoff.cli.options import refuse
from mmhandoff.cli.terminal import needing
from mmhandoff.transport.intake import IntakeSettings

app = typer.Typer(help="vLLM's own server, with media encoded elsewhere.", no_args_is_help=True)


def _option(name: str, meaning: str) -> Any:
    return typer.Option(help=meaning, envvar=f"MMHANDOFF_{name.upper()}", show_default=False)


@dataclass(frozen=True)
class Flags:
    """None of these is a flag of vLLM's."""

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


def serve(
    context: Annotated[typer.Context, None],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL and flags of vllm serve", show_default=False),
    ] = None,
    *,
    flags: Flags,
) -> None:
    """Start `vllm serve`, and have encoders decode and encode its media.

    Every flag that is not listed here goes to vLLM. --help=all lists those.
    """
    words = words or []
    if {"--help", "-h"} & set(words):
        typer.echo(context.get_help())
        return
    is_help = any(word.startswith("--help=") for word in words)
    refuse((not (flags.encoder or is_help), "give --encoder ADDRESS"))
    with needing("vllm"):
        import vllm  # noqa: F401

        from mmhandoff.adapters.vllm import serve as server
        from mmhandoff.adapters.vllm.settings import Settings

    given: dict[str, Any] = {
        name: str(value) if isinstance(value, Path) else value
        for name, value in vars(flags).items()
    }
    given["encoder"] = tuple(flags.encoder or ())
    server.serve(words, Settings(**given))


# Typer's own --help would refuse vLLM's --help=SECTION.
app.command("serve", add_help_option=False, context_settings={"ignore_unknown_options": True})(
    command(serve)
)
