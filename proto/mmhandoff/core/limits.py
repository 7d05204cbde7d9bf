"""Caps on what one request may cost. docs/settings.md gives the reason for each default."""

from __future__ import annotations

from dataclasses import dataclass

from mmhandoff.core.errors import LimitExceededError, Violation


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Caps on one request. Past `max_<name>`, it is refused under the rule `limit.<name>`.

    The first five bound media, so only the encoder applies them. `check` applies the rest.

    Attributes:
        max_media_bytes: All the media of one request, as sent or downloaded.
        max_image_pixels: One image, or one frame of a video.
        max_video_pixels: The sampled frames of one video together.
        max_frames: The frames sampled from one video; also all of a request's lists of frames.
        max_audio_seconds: One audio file.
        max_items: The images, videos and audio clips of one request.
        max_prompt_tokens: The prompt, with every placeholder expanded.
        max_runs: The runs of one prompt; also its frame groups.
        max_tensor_bytes: The rows of one item.
        max_extension_bytes: All the extensions of one handoff.
        max_extension_depth: The nesting of one extension's msgpack object.
    """

    max_media_bytes: int = 2 << 30
    max_image_pixels: int = 1 << 28
    max_video_pixels: int = 1 << 31
    max_frames: int = 2048
    max_audio_seconds: int = 3600
    max_items: int = 256
    max_prompt_tokens: int = 1 << 20
    max_runs: int = 1 << 16
    max_tensor_bytes: int = 16 << 30
    max_extension_bytes: int = 1 << 20
    max_extension_depth: int = 32

    def violation(self, name: str, found: int, what: str, field: str = "") -> Violation | None:
        """A `Violation` if `found` is past `max_<name>`, or None. `what` says what was counted."""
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
