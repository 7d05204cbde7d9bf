"""`mmhandoff serve`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from mmhandoff.cli.options import DEFAULT_MODEL, Services, started
from mmhandoff.cli.services import announce
from mmhandoff.cli.setting_help import HELP
from mmhandoff.cli.terminal import needing
from mmhandoff.server.gateway.settings import GatewaySettings

OWN_HELP = {
    "listen": "HOST:PORT to serve HTTP on. Port 0 takes a free port.",
    "max_requests": "The most requests in progress or waiting. More are refused.",
    "drain_seconds": "How long to wait for requests to end after SIGTERM.",
}


@dataclass(frozen=True)
class _ServedServices(Services):
    allow_media_host: Annotated[list[str] | None, started(HELP["allow_media_host"])] = None

    def flags(self) -> dict[str, list[str]]:
        flags = super().flags()
        hosts = [f"--allow-media-host={host}" for host in self.allow_media_host or ()]
        return flags | {"encoder": [*flags["encoder"], *hosts]}


def serve(settings: GatewaySettings, services: _ServedServices) -> None:
    """Serve OpenAI's chat API over HTTP, in front of the two services.

    Without --encoder and --prefill, it starts both services on loopback.

    Examples:
      mmhandoff serve --model Qwen/Qwen3-VL-8B-Instruct
      mmhandoff serve --encoder 127.0.0.1:50051 --prefill 127.0.0.1:50052
    """
    services.vet("encoder", "prefill")
    with needing("server"):
        from mmhandoff.server import host, telemetry
        from mmhandoff.server.gateway import service

    telemetry.start_logging("serve", settings.log_format == "json")
    service.try_settings(settings)
    if not services.are_running:  # the services will know it only by its folder
        name = settings.model_name or services.model or DEFAULT_MODEL
        settings = replace(settings, model_name=name)
    reached = services.reached("encoder", "prefill", log_format=settings.log_format)
    with reached as connection, telemetry.exporting_spans("serve"):
        host.run(partial(service.serve, settings, connection, services.timeout), announce)
