"""The options that several commands share. Each field of a group here is a flag."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from mmhandoff.cli.flags import HELP
from mmhandoff.cli.local_services import local_services
from mmhandoff.client import Tls
from mmhandoff.client.media import resolve
from mmhandoff.rpc.channels import KEEPALIVE_SECONDS
from mmhandoff.rpc.credentials import read_tokens

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

_STARTERS = ("model", "device", "dtype", "engine", "chunk_tokens", "allow_media_host")

S = TypeVar("S", bound="EncoderService")


def option(*names: str, help: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **more)


def _running(help: str, **more: Any) -> Any:
    return option(help=help, rich_help_panel="Services that are running", **more)


def _addresses(name: str, whose: str) -> Any:
    return _running(f"{whose} address or DNS name. Repeatable.", envvar=f"MMHANDOFF_{name.upper()}")


def started(help: str, **more: Any) -> Any:
    return option(help=help, rich_help_panel="Services that are started here", **more)


AsJson = Annotated[bool, option("--json", help="Print JSON.")]


def credentials(
    ca: Path | None, cert: Path | None, key: Path | None, token_file: Path | None
) -> dict[str, Any]:
    """Arguments for a client."""
    tls = Tls(ca=ca, cert=cert, key=key) if ca or cert or key else None
    return {"tls": tls, "token": next(iter(read_tokens(token_file)), None)}


def refuse(*usages: tuple[object, str]) -> None:
    """Each is a condition that is true of wrong usage, and what to say then."""
    for is_wrong, problem in usages:
        if is_wrong:
            raise typer.BadParameter(problem)


@dataclass(frozen=True)
class Question:
    question: Annotated[str | None, typer.Argument(show_default=False)] = None
    image: Annotated[list[str] | None, option(help="An image file. Repeatable.")] = None
    video: Annotated[list[str] | None, option(help="A video file. Repeatable.")] = None
    fps: Annotated[float | None, option(help="Frames to sample per second.")] = None
    num_frames: Annotated[int | None, option(help="Frames to sample per video.", min=1)] = None

    @property
    def has_media_or_options(self) -> bool:
        return bool(self.image or self.video or self.fps is not None or self.num_frames)

    def body(self) -> dict[str, Any]:
        """Files are read now, so that a wrong name is reported before a model is loaded."""
        content = [
            {"type": kind, kind: resolve(name, f"--{kind}")}
            for kind, names in (("image", self.image), ("video", self.video))
            for name in names or ()
        ]
        content.append({"type": "text", "text": self.question or ""})
        options = {"fps": self.fps, "num_frames": self.num_frames}
        return {
            "messages": [{"role": "user", "content": content}],
            "mm_processor_kwargs": {name: n for name, n in options.items() if n is not None},
        }


@dataclass(frozen=True)
class EncoderService:
    context: Annotated[typer.Context, None]
    model: Annotated[
        str | None,
        typer.Option(help=HELP["model"], envvar="MMHANDOFF_MODEL", show_default=DEFAULT_MODEL),
    ] = None
    timeout: Annotated[float | None, option(help="Seconds per request.", min=0)] = None
    encoder: Annotated[list[str] | None, _addresses("encoder", "An encoder's")] = None
    token_file: Annotated[Path | None, _running("Send the first token in this file.")] = None
    tls_ca: Annotated[Path | None, _running("Reach them by TLS, trusting this CA.")] = None
    tls_cert: Annotated[Path | None, _running("A certificate to show them.")] = None
    tls_key: Annotated[Path | None, _running(HELP["tls_key"])] = None
    keepalive_seconds: float = KEEPALIVE_SECONDS
    device: Annotated[str | None, started(HELP["device"])] = None
    dtype: Annotated[str | None, started(HELP["dtype"])] = None

    def addresses(self) -> dict[str, Any]:
        return {"encoder": self.encoder or None}

    def flags(self) -> dict[str, list[str]]:
        """For each service, were it started here."""
        return {"encoder": _flags(device=self.device, dtype=self.dtype)}

    @property
    def are_running(self) -> bool:
        return any(self.addresses().values())

    def narrowed(self: S, *needed: str, despite: Collection[str] = ()) -> S:
        """Without the variables that are not meant for this command, as a pod's may not be.

        They count if they complete the addresses, and no flag is one for starting a service.
        `despite` names such flags that this command also takes with addresses.
        """
        addresses = self.addresses()
        ambient = {name for name in addresses if self._source(name) == "ENVIRONMENT"}
        starters = {*_STARTERS} - {*despite}
        is_starting = any(self._source(name) == "COMMANDLINE" for name in starters)
        if all(map(addresses.get, needed)) and not is_starting:
            ambient -= set(needed)
        dropped: dict[str, Any] = dict.fromkeys(ambient)
        return replace(self, **dropped)

    def _source(self, name: str) -> str | None:
        source = self.context.get_parameter_source(name)
        return source.name if source else None

    def vet(self, *needed: str) -> None:
        """Refuse flags that do not go together, given the services that a command needs."""
        given = {name for name, address in self.addresses().items() if address}
        settings = [flag.split("=")[0] for name in needed for flag in self.flags()[name]]
        wanted = " and ".join(f"--{name}" for name in needed)
        refuse(
            (given and given != set(needed), f"give {wanted}, or no address"),
            (any(self._secrets) and not given, f"tokens and TLS go with {wanted}"),
            (given and settings, f"{min(settings, default='')} cannot change a running service"),
        )

    @contextmanager
    def reached(self, *needed: str) -> Iterator[dict[str, Any]]:
        """The arguments of a client. Services that are not running run meanwhile."""
        shown = credentials(*self._secrets)
        with ExitStack() as stack:
            addresses = self.addresses()
            if not self.are_running:
                flags = {name: self.flags()[name] for name in needed}
                addresses = stack.enter_context(local_services(self.model or DEFAULT_MODEL, flags))
            yield addresses | shown | {"keepalive_seconds": self.keepalive_seconds}

    @property
    def _secrets(self) -> tuple[Path | None, Path | None, Path | None, Path | None]:
        return self.tls_ca, self.tls_cert, self.tls_key, self.token_file


@dataclass(frozen=True)
class Services(EncoderService):
    prefill: Annotated[list[str] | None, _addresses("prefill", "A prefill service's")] = None
    engine: Annotated[str | None, started("The prefill service's back end.")] = None
    chunk_tokens: Annotated[int | None, started(HELP["chunk_tokens"], min=1)] = None

    def addresses(self) -> dict[str, Any]:
        return super().addresses() | {"prefill": self.prefill or None}

    def flags(self) -> dict[str, list[str]]:
        common = super().flags()["encoder"]
        own = _flags(engine=self.engine, chunk_tokens=self.chunk_tokens)
        return {"encoder": common, "prefill": [*common, *own]}


def _flags(**given: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value]
