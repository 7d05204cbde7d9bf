"""What an operator can set. Each field is a flag, and docs/serve.md explains them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    listen: str = "127.0.0.1:8000"
    model_name: str | None = None
    api_key: tuple[str, ...] = ()
    max_body_bytes: int = 512 << 20
    max_total_body_bytes: int = 2 << 30
    max_requests: int = 4096
    max_concurrency: int = 64  # the services' own default limit
    drain_seconds: float = 25.0
    log_format: Literal["text", "json"] = "text"
