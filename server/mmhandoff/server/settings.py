"""What an operator can set. Each field is a flag, and docs/settings.md explains them."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from mmhandoff.core.defaults import Default
from mmhandoff.core.limits import Limits
from mmhandoff.rpc.channels import KEEPALIVE_SECONDS
from mmhandoff.transport.gpu import ordinal_of
from mmhandoff.transport.intake import IntakeSettings


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    model: str
    listen: str
    engine: str = "transformers"
    engine_args: str = "{}"
    device: str = "auto"
    dtype: str = "auto"
    allow_model_type: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    max_requests: int = 64
    max_held_bytes: int = 4 << 30
    reserve_seconds: float = 10.0
    shm_dir: Path = Path("/dev/shm")
    nixl: bool = False
    cuda_ipc: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    tls_ca: Path | None = None
    token_file: Path | None = None
    allow_encoder: tuple[str, ...] = ()
    keepalive_seconds: float = KEEPALIVE_SECONDS
    drain_seconds: float = 25.0
    metrics_listen: str | None = None
    log_format: Literal["text", "json"] = "text"


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(ServiceSettings):
    listen: str = "127.0.0.1:50051"
    advertise: str | None = None
    lease_seconds: float = 60.0
    cache_bytes: int = 2 << 30
    inline_bytes: int = 64 << 10
    shared_memory: bool = True
    bulk_listen: str | None = None
    allow_media_host: tuple[str, ...] = ()
    media_timeout: float = 60.0
    decode_threads: int = 0
    batch_patches: int = 0
    max_pixel_bytes: int = 2 << 30
    max_upload_bytes: int = 8 << 30

    @property
    def intake(self) -> IntakeSettings:
        """As far as it is needed to call other encoders."""
        files = {name: getattr(self, name) for name in ("tls_ca", "tls_cert", "tls_key")}
        paths: dict[str, Any] = {name: path and str(path) for name, path in files.items()}
        return IntakeSettings(
            allow_encoder=self.allow_encoder, keepalive_seconds=self.keepalive_seconds, **paths
        )


@dataclass(frozen=True, kw_only=True)
class PrefillSettings(ServiceSettings):
    listen: str = "127.0.0.1:50052"
    chunk_tokens: int = Default(512)
    prefix_cache_bytes: int = 1 << 30
    transport: Literal["auto", "cuda_ipc", "shared_memory", "nixl", "bulk_socket", "grpc"] = "auto"
    shm_checksums: bool = False
    encoder_token_file: Path | None = None
    compatible_digest: tuple[str, ...] = ()

    @property
    def gpu(self) -> int | None:
        return ordinal_of(self.device) if self.cuda_ipc or self.transport == "cuda_ipc" else None

    @property
    def intake(self) -> IntakeSettings:
        own = {each.name: getattr(self, each.name) for each in fields(IntakeSettings)}
        own["token_file"] = self.encoder_token_file or self.token_file
        paths: dict[str, Any] = {
            name: str(own[name]) for name in own if isinstance(own[name], Path)
        }
        return IntakeSettings(**own | paths)
