"""Turns the bytes of a file into upright RGB pixels, or samples. docs/media.md is the manual."""

from mmhandoff.media.audio import audio_seconds, decode_audio
from mmhandoff.media.image import decode_image, image_size
from mmhandoff.media.plan import MispredictedError, Sampler, VideoInfo, VideoPlan, plan_video
from mmhandoff.media.remote import Validators, download
from mmhandoff.media.timing import Picks
from mmhandoff.media.video import Clip, decode_video

__all__ = [
    "Clip",
    "MispredictedError",
    "Picks",
    "Sampler",
    "Validators",
    "VideoInfo",
    "VideoPlan",
    "audio_seconds",
    "decode_audio",
    "decode_image",
    "decode_video",
    "download",
    "image_size",
    "plan_video",
]
