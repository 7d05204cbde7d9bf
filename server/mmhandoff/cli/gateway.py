"""`mmhandoff serve`."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from mmhandoff.cli.flags import HELP
from mmhandoff.cli.options import DEFAULT_MODEL, Services, started
from mmhandoff.cli.serve import announce
from mmhandoff.cli.terminal import needing
from mmhandoff.server.gateway.settings import GatewaySettings

OWN_HELP = {
    "listen": "HOST:PORT to serve HTTP on. Port 0 takes a free one.",
    "model_name": "The name that callers ask for, if not the model's own.",
    "api_key": "Require this key of callers. Repeatable.",
    "max_body_bytes": "One request's body.",
    "max_total_body_bytes": "The bodies of all requests in progress.",
    "max_requests": "Requests in progress or waiting. More are refused.",
    "max_concurrency": "Requests sent to the services at once. The others wait their turn.",
    "drain_seconds": "How long to wait for requests after SIGTERM.",
}


@dataclass(frozen=True)
class ServedServices(Services):
    allow_media_host: Annotated[list[str] | None, started(HELP["allow_media_host"])] = None

    def flags(self) -> dict[str, list[str]]:
        flags = super().flags()
        hosts = [f"--allow-media-host={host}" for host in self.allow_media_host or ()]
        return flags | {"encoder": [*flags["encoder"], *hosts]}


def serve(settings: GatewaySettings, services: ServedServices) -> None:
    """Serve OpenAI's chat API over HTTP. Without addresses, start both services too."""
    services.vet("encoder", "prefill")
    with needing("server"):
        from mmhandoff.server import host, telemetry
        from mmhandoff.server.gateway import service

    telemetry.start_logging("serve", settings.log_format == "json")
    service.try_settings(settings)
    if not services.are_running:  # the services will know it only by its folder
        name = settings.model_name or services.model or DEFAULT_MODEL
        settings = replace(settings, model_name=name)
    with services.reached("encoder", "prefill") as connection, telemetry.exporting_spans("serve"):
        serving = partial(service.serve, settings, connection, services.timeout)
        asyncio.run(host.until_stopped(serving, announce))
