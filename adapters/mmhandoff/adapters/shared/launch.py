"""Starting an engine: its environment, and how a refusal to start is worded."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from mmhandoff.adapters.models.families import family_of
from mmhandoff.core.errors import InvalidRequestError, MMHandoffError
from mmhandoff.transport.intake import IntakeSettings

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
OWN_TEMPLATE = (
    "the encoder renders the model's own template; to change it, edit chat_template.json, or "
    "else chat_template.jinja, in a copy of the model's folder, and give both that folder"
)


@dataclass(frozen=True, kw_only=True)
class ServerSettings(IntakeSettings):
    """The flags that `mmhandoff vllm serve` and `mmhandoff sglang serve` add to the engine's."""

    encoder: tuple[str, ...] = ()
    compatible_digest: tuple[str, ...] = ()

    @property
    def intake(self) -> IntakeSettings:
        return replace(self, allow_encoder=self.allow_encoder or self.encoder)


def set_defaults(groups: Iterable[Mapping[str, str]]) -> None:
    """If the operator has set the first variable of a group, none of that group is set here."""
    for group in groups:
        if next(iter(group)) not in os.environ:
            for name, value in group.items():
                os.environ.setdefault(name, value)


@contextmanager
def start_errors(engine: str) -> Iterator[None]:
    """Gives a failure to start a rule id, since the engines raise all kinds of exceptions."""
    try:
        yield
    except (MMHandoffError, ImportError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400] or repr(error)
        raise InvalidRequestError("model.unloadable", f"{engine} did not start: {cause}") from None


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """An engine logs to standard output, where a service prints only its address.

    The descriptor itself is moved, so that the workers that start meanwhile inherit it.
    """
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def refuse_revision(given: Mapping[str, Any]) -> None:
    if given.get("revision"):
        message = "revision would be ignored; download that revision, and give its folder"
        raise InvalidRequestError("setting.invalid", message)


def host_intake(given: Mapping[str, Any] | None, engine: str) -> IntakeSettings:
    """Reads a caller's `intake` argument, for an engine that takes rows in host memory."""
    try:
        settings = IntakeSettings(**given or {})
    except TypeError as error:
        raise InvalidRequestError("setting.invalid", f"intake: {error}") from None
    if settings.gpu is not None:
        message = f"the {engine} adapter takes rows in host memory, so it cannot use CUDA IPC"
        raise InvalidRequestError("setting.invalid", message)
    return settings


def require_interleaved(config: Any, engine: str) -> None:
    """Refuses a config whose mRoPE transformers would interleave, and the engine would not."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    interleaved = [rope] if family_of(config.model_type).interleaves_mrope else []
    if config.model_type == "cohere_compass":  # it has parameters, or None, per kind of layer
        interleaved = [each for each in rope.values() if isinstance(each, Mapping)]
    if not all(each.get("mrope_interleaved") for each in interleaved):
        raise InvalidRequestError(
            "model.unsupported",
            'the rope parameters in config.json lack "mrope_interleaved": true; transformers '
            f"assumes it for this family, but {engine} would rotate by other axes",
        )


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def unfit(flag: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(
        "setting.invalid", f"{flag} cannot be used with an encoder: {reason}"
    )
