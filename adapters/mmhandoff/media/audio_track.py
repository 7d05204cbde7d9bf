"""Opens the sound track of a file in memory, with FFmpeg shut off from everything else."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import av
from av.audio.frame import AudioFrame
from av.audio.stream import AudioStream
from av.container import InputContainer

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.media.audio_headers import (
    check_ogg_pages,
    cut_off,
    damaged,
    mp3_states_length,
    wav_length,
    without_tags,
)
from mmhandoff.media.buffer import BufferFile
from mmhandoff.media.image import image_format
from mmhandoff.media.track import decoding_errors, keep_one_stream

if TYPE_CHECKING:
    AudioPacket = av.Packet[AudioStream]

_CLOSED_OFF = {
    # None of these follows a reference to another file. Were one to try, no protocol is allowed.
    "format_whitelist": "wav,mp3,flac,ogg,mov,matroska,aac",
    "protocol_whitelist": "none",
    # Opening would otherwise decode cover art and video, of any size.
    "codec_whitelist": "none",
}
_CODECS = re.compile(r"pcm_.*|adpcm_(ms|ima_wav)|gsm_ms|mp[23]|flac|vorbis|opus|aac|alac")
_MAX_FRAME_SAMPLES = 1 << 22  # of all channels together
# A packet is decoded whole, so one that was stuffed with frames of silence could fill the memory.
_MAX_LOSSY_PACKET_BYTES = 1 << 16
_MAX_FLAC_SYNCS = 64  # they also occur by chance, once in 32 KiB
_FLAC_SYNC = re.compile(rb"\xff[\xf8\xf9]")
# A stated length may count the encoder's delay and padding, which are not sound.
SLACK_SECONDS = 0.25


class AudioTrack:
    def __init__(self, container: InputContainer, file: memoryview, seconds: float | None) -> None:
        """`seconds` is the length, if it is known better than FFmpeg knows it."""
        self._container, self._stream = container, _sound_stream(container)
        self._format = container.format.name.partition(",")[0]
        self._codec = self._stream.codec_context.codec.canonical_name
        if not _CODECS.fullmatch(self._codec):
            raise InvalidRequestError(
                "media.unsupported",
                f"the audio is {self._codec}, not PCM, MP3, FLAC, Vorbis, Opus, AAC or ALAC",
            )
        self._file = file
        self._stated = self._stated_seconds(file) if seconds is None else None
        self.seconds = self._stated if seconds is None else seconds
        # FFmpeg drops an AAC encoder's delay, but not the padding of its last frame.
        self.is_padded = self._format == "mov" and self._codec == "aac"

    def _stated_seconds(self, file: memoryview) -> float | None:
        stream, container = self._stream, self._container
        if self._format == "aac" or (self._format == "mp3" and not mp3_states_length(file)):
            return None
        if self._format == "matroska":  # it states only the length of its longest track
            is_alone = len(container.streams) == 1
            return container.duration / av.time_base if is_alone and container.duration else None
        if not stream.duration or not stream.time_base or stream.duration < 0:
            return None
        return float(stream.duration * stream.time_base)

    def frames(self) -> Iterator[AudioFrame]:
        """Every frame, or an error, since sound with a part missing could pass for other words."""
        if self._format == "ogg":
            check_ogg_pages(self._file)
        decoder = self._stream.codec_context
        decoder.thread_count = 1
        decoder.options = {"max_samples": str(_MAX_FRAME_SAMPLES)}
        if self._codec == "flac":
            decoder.options["err_detect"] = "crccheck+explode"
        decoded = reached = 0.0
        has_failed = False
        for packet in self._packets():
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError as error:
                if error.errno == errno.ENOMEM:
                    raise MemoryError from error
                has_failed = has_failed or not self._is_between_mp3s(packet, decoded)
                continue
            for frame in frames:
                # FFmpeg drops a damaged frame of a FLAC file, so only the next one's time tells.
                is_late = self._format == "flac" and 0 < reached < (frame.time or 0) - 1e-4
                if has_failed or is_late:
                    raise damaged(f"after {decoded:.2f} s")
                if self._codec == "mp3":  # after a change of rate, a frame still has the old one
                    frame.sample_rate = decoder.sample_rate
                yield frame
                decoded += (seconds := frame.samples / frame.sample_rate)
                reached = max(reached, decoded, (frame.time or 0) + seconds)  # it may have gaps
        slack = 1e-4 if self._format == "flac" else SLACK_SECONDS
        if self._stated and reached < self._stated - slack:
            raise cut_off(f"its header gives {self._stated:.2f} s, but {decoded:.2f} s decode")
        # Many MP3s end in other data, and a WAV that was streamed may end within a sample.
        if has_failed and self._format not in ("mp3", "wav"):
            raise cut_off(f"nothing decodes after {decoded:.2f} s")

    def _packets(self) -> Iterator[AudioPacket | None]:
        """Every packet, and then None, which drains the decoder."""
        try:
            for packet in self._container.demux(self._stream):
                if self._is_stuffed(packet):
                    raise damaged(f"in a packet of {packet.size} bytes, which is not one frame")
                if packet.size:
                    yield packet
        except av.error.MemoryError as error:  # FFmpeg's answer to a size that cannot be right
            raise damaged("in its index, which gives a packet an impossible size") from error
        yield None

    def _is_stuffed(self, packet: AudioPacket) -> bool:
        if self._codec == "flac":
            return len(_FLAC_SYNC.findall(bytes(packet))) > _MAX_FLAC_SYNCS
        is_lossy = self._codec in ("mp2", "mp3", "vorbis", "opus", "aac")
        # FFmpeg itself splits an MP3 file into frames, and leaves tags attached to them.
        return is_lossy and self._format != "mp3" and packet.size > _MAX_LOSSY_PACKET_BYTES

    def _is_between_mp3s(self, packet: AudioPacket | None, decoded: float) -> bool:
        """Whether a bad packet is harmless: a stream's part frame at the start, or a file's tag."""
        is_tag = packet is not None and bytes(packet).startswith((b"ID3", b"TAG"))
        return self._format == "mp3" and (is_tag or not decoded)


@contextmanager
def open_audio(data: bytes | bytearray) -> Iterator[AudioTrack]:
    """FFmpeg's errors, from here or from the body of the `with`, leave as typed ones."""
    if not data:
        raise InvalidRequestError("media.undecodable", "the file is empty")
    if kind := image_format(bytes(data[:256])):
        raise InvalidRequestError("media.undecodable", f"the file is an image ({kind}), not audio")
    wav = wav_length(file := without_tags(data))
    options = _CLOSED_OFF | ({"ignore_length": "1"} if wav and wav.is_misstated else {})
    with decoding_errors("audio"), _open_container(file, options) as container:
        yield AudioTrack(container, file, wav.seconds if wav else None)


def _open_container(file: memoryview, options: dict[str, str]) -> InputContainer:
    try:
        return av.open(BufferFile(file), "r", container_options=options, metadata_errors="replace")
    except av.FFmpegError as error:
        raise InvalidRequestError(
            "media.undecodable",
            "the file is not WAV, MP3, FLAC, Ogg, M4A, AAC or WebM audio, or it is cut off and "
            "lacks its header or index",
        ) from error


def _sound_stream(container: InputContainer) -> AudioStream:
    if not (tracks := container.streams.audio):
        raise InvalidRequestError("media.no_audio_stream", "the file has no audio track")
    return keep_one_stream(container, tracks, "audio")
