"""The options that several commands share. Each field of a group here is a flag."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from mmhandoff.cli.flags import CHOICES
from mmhandoff.cli.local_services import local_services
from mmhandoff.cli.setting_help import HELP
from mmhandoff.cli.variables import variable
from mmhandoff.client import Tls
from mmhandoff.client.media import resolve
from mmhandoff.rpc.channels import KEEPALIVE_SECONDS
from mmhandoff.rpc.credentials import read_tokens

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
STARTED_HERE = "Services that are started here"
_ADDRESS = "address or DNS name."


def with_variable(name: str, help: str, **more: Any) -> Any:
    return Option(help=help, envvar=variable(name), **more)


def _running(help: str) -> Any:
    return Option(help=help, rich_help_panel="Services that are running")


def started(help: str, **more: Any) -> Any:
    return Option(help=help, rich_help_panel=STARTED_HERE, **more)


AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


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
    question: Annotated[
        str | None, typer.Argument(metavar="[QUESTION]", help="The text that follows the media.")
    ] = None
    image: Annotated[list[str] | None, Option(help="An image file to ask about.")] = None
    video: Annotated[list[str] | None, Option(help="A video file to ask about.")] = None
    audio: Annotated[list[str] | None, Option(help="An audio file to ask about.")] = None
    fps: Annotated[float | None, Option(help="Frames to sample per second of video.")] = None
    num_frames: Annotated[int | None, Option(help="Frames to sample per video.", min=1)] = None

    @property
    def has_media(self) -> bool:
        return bool(self.image or self.video or self.audio)

    @property
    def has_media_or_options(self) -> bool:
        return bool(self.has_media or self.fps is not None or self.num_frames)

    def body(self) -> dict[str, Any]:
        """Files are read now, so that a wrong name is reported before a model is loaded."""
        content = [
            {"type": kind, kind: resolve(name, f"--{kind}")}
            for kind, names in (("image", self.image), ("video", self.video), ("audio", self.audio))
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
    model: Annotated[
        str | None,
        with_variable("model", HELP["model"], show_default=DEFAULT_MODEL),
    ] = None
    timeout: Annotated[float | None, Option(help="The time allowed for one request.", min=0)] = None
    encoder: Annotated[list[str] | None, _running(f"An encoder's {_ADDRESS}")] = None
    token_file: Annotated[Path | None, _running("Send this file's first token.")] = None
    tls_ca: Annotated[Path | None, _running("Connect by TLS, and trust this CA.")] = None
    tls_cert: Annotated[Path | None, _running("A PEM certificate to show the services.")] = None
    tls_key: Annotated[Path | None, _running(HELP["tls_key"])] = None
    keepalive_seconds: float = KEEPALIVE_SECONDS
    device: Annotated[str | None, started(HELP["device"])] = None
    dtype: Annotated[str | None, started(HELP["dtype"], autocompletion=CHOICES["dtype"])] = None
    allow_model_type: Annotated[list[str] | None, started(HELP["allow_model_type"])] = None

    def addresses(self) -> dict[str, Any]:
        return {"encoder": self.encoder or None}

    def flags(self) -> dict[str, list[str]]:
        """For each service, were it started here."""
        allowed = [f"--allow-model-type={name}" for name in self.allow_model_type or ()]
        return {"encoder": [*_flags(device=self.device, dtype=self.dtype), *allowed]}

    @property
    def are_running(self) -> bool:
        return any(self.addresses().values())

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
    def reached(self, *needed: str, log_format: str | None = None) -> Iterator[dict[str, Any]]:
        """The arguments of a client. Services that are not running run meanwhile.

        Without a `log_format`, those services log only warnings and errors.
        """
        shown = credentials(*self._secrets)
        with ExitStack() as stack:
            addresses = self.addresses()
            if not self.are_running:
                logging = _flags(log_format=log_format)
                flags = {name: [*self.flags()[name], *logging] for name in needed}
                addresses = stack.enter_context(local_services(self.model or DEFAULT_MODEL, flags))
            yield addresses | shown | {"keepalive_seconds": self.keepalive_seconds}

    @property
    def _secrets(self) -> tuple[Path | None, Path | None, Path | None, Path | None]:
        return self.tls_ca, self.tls_cert, self.tls_key, self.token_file


@dataclass(frozen=True)
class Services(EncoderService):
    prefill: Annotated[list[str] | None, _running(f"A prefill service's {_ADDRESS}")] = None
    engine: Annotated[
        str | None, started("The prefill service's engine.", autocompletion=CHOICES["engine"])
    ] = None
    chunk_tokens: Annotated[int | None, started(HELP["chunk_tokens"], min=1)] = None

    def addresses(self) -> dict[str, Any]:
        return super().addresses() | {"prefill": self.prefill or None}

    def flags(self) -> dict[str, list[str]]:
        common = super().flags()["encoder"]
        own = _flags(engine=self.engine, chunk_tokens=self.chunk_tokens)
        return {"encoder": common, "prefill": [*common, *own]}


def _flags(**given: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value]
