"""What the connector's `ec_connector_extra_config` holds. The renderer reads it too."""

from __future__ import annotations

from typing import Any

from mmhandoff.adapters.shared.encoders import ServerSettings
from mmhandoff.core.errors import InvalidRequestError


class Settings(ServerSettings):
    """`encoder` is given only under vLLM's own server."""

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
