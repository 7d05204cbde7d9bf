"""What the connector's `ec_connector_extra_config` holds. The renderer reads it too."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.transport.intake import IntakeSettings


@dataclass(frozen=True, kw_only=True)
class Settings(IntakeSettings):
    encoder: tuple[str, ...] = ()  # given only under vLLM's own server
    compatible_digest: tuple[str, ...] = ()

    @classmethod
    def of(cls, transfer_config: Any) -> Settings:
        try:
            settings = cls(**transfer_config.ec_connector_extra_config)
        except TypeError as error:
            message = f"ec_connector_extra_config: {error}"
            raise InvalidRequestError("setting.invalid", message) from None
        for name in ("encoder", "allow_encoder", "compatible_digest"):
            if isinstance(getattr(settings, name), str):
                message = f"ec_connector_extra_config: {name} must be a list"
                raise InvalidRequestError("setting.invalid", message)
        return settings

    @property
    def intake(self) -> IntakeSettings:
        return replace(self, allow_encoder=self.allow_encoder or self.encoder)
