"""Caps on what one request may cost. docs/settings.md gives the reason for each default."""

from __future__ import annotations

from dataclasses import dataclass

from mmhandoff.core.errors import LimitExceededError, Violation


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Past `max_<name>`, a request is refused under the rule `limit.<name>`."""

    max_media_bytes: int = 2 << 30  # all the media of one request, as sent or downloaded
    max_image_pixels: int = 1 << 28  # one image or one video frame
    max_video_pixels: int = 1 << 31  # the sampled frames of one video together
    max_frames: int = 2048  # sampled from one video; and all of one request's lists of frames
    max_audio_seconds: int = 3600  # one audio file
    max_items: int = 256
    max_prompt_tokens: int = 1 << 20
    max_runs: int = 1 << 16  # of one prompt; frame groups are held to the same number
    max_tensor_bytes: int = 16 << 30  # the rows of one item
    max_extension_bytes: int = 1 << 20  # all the extensions of one handoff
    max_extension_depth: int = 32

    def violation(self, name: str, found: int, what: str, field: str = "") -> Violation | None:
        """Describe `found` if it is past `max_<name>`. `what` says what was counted."""
        limit = getattr(self, f"max_{name}")
        if found <= limit:
            return None
        return Violation(f"limit.{name}", f"{what}: {found}, but max_{name} is {limit}", field)

    def enforce(self, name: str, found: int, what: str, field: str = "") -> None:
        """Raise `LimitExceededError` if `found` is past `max_<name>`."""
        if broken := self.violation(name, found, what, field):
            raise LimitExceededError(broken.rule, broken.message, broken.field)


# For a handoff that a service has already held to its operator's limits, which may be higher.
NO_LIMITS = Limits(**dict.fromkeys(vars(Limits()), 1 << 62) | {"max_extension_depth": 256})
