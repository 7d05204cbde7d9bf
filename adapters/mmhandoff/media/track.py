"""Opens the picture track of a video in memory, with FFmpeg shut off from everything else."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count, islice
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from mmhandoff.core.errors import InvalidRequestError, LimitExceededError, OverloadedError
from mmhandoff.core.limits import Limits
from mmhandoff.media.buffer import BufferFile
from mmhandoff.media.footprint import num_threads
from mmhandoff.media.image import image_format
from mmhandoff.media.joined import Files

if TYPE_CHECKING:
    VideoPacket = av.Packet[VideoStream]

S = TypeVar("S", bound=Stream)

# None of these follows a reference to another file. Were one to try, no protocol is allowed.
_CONTAINERS = (
    {"format_whitelist": "mov,matroska,avi,mpegts,gif,asf,ogg"},
    # These list no tracks in a header, so FFmpeg would try their frames with no cap on pixels.
    {"format_whitelist": "flv,live_flv,mpeg", "codec_whitelist": "none"},
)
_NOT_FOOTAGE = Disposition.attached_pic | Disposition.timed_thumbnails
# FFmpeg counts its padding of a frame as pixels, so its cap stands a little above the exact one.
_PADDING_PIXELS = 1 << 21
# Reading this many packets takes about as long as decoding one small frame.
PACKETS_PER_PAUSE = 256


class Track:
    """One pass over the packets of a video, each of which may be decoded or passed over."""

    def __init__(self, files: Files, limits: Limits) -> None:
        self._files, self._limits = files, limits
        self._is_hurried = False
        self._open(0)

    def _open(self, file_number: int) -> None:
        """Go on to one of the joined files. Each has its own stream and decoder."""
        start, stop = self._files.bounds[file_number : file_number + 2]
        self._file = BufferFile(memoryview(self._files.data)[start:stop])
        what = f"the file that is joined on at byte {start}" if start else "the file"
        with ExitStack() as on_error:
            container = on_error.enter_context(_open_container(self._file, self._limits, what))
            stream = _picture_stream(container, what)
            self._check_size(stream.codec_context.width, stream.codec_context.height)
            on_error.pop_all()
        self._container, self.stream, self.decoder = container, stream, stream.codec_context
        self.file_number = file_number
        self.format = container.format.name.partition(",")[0].removeprefix("live_")
        self.decoder.options = _pixel_cap(self._limits)
        self.decoder.thread_count = 1
        if self._is_hurried:
            self.hurry()

    def hurry(self) -> None:
        """Decode on several threads if there are cores to spare, and make every fault an error."""
        self._is_hurried = True
        self.decoder.options["err_detect"] = "explode"
        self.decoder.thread_type = av.codec.context.ThreadType.AUTO
        self.decoder.thread_count = num_threads(self.decoder)

    def close(self) -> None:
        """PyAV frees a decoder only with its last reference, and this object may live on."""
        self._container.close()
        del self.stream, self.decoder

    def packets(self) -> Iterator[tuple[int, VideoPacket]]:
        """Number the packets in file order. The numbers are the same on every pass.

        Drain the decoder after a file's last packet, since the next packet brings another.
        """
        numbers = count()
        for file_number in range(len(self._files.bounds) - 1):
            if file_number:
                self._container.close()
                self._open(file_number)
            # An empty packet would tell the decoder that the stream has ended.
            packets = filter(attrgetter("size"), self._container.demux(self.stream))
            try:
                for packet, number in zip(packets, numbers, strict=False):
                    yield number, packet
            except av.FFmpegError:
                if self._file.read(1):  # Otherwise the file is only cut short.
                    raise
            except IndexError:
                pass  # After the last packet, PyAV trips over streams that appeared midway.

    def pass_over(self, packets: Iterator[tuple[int, VideoPacket]], count: int) -> Iterator[None]:
        """Drop the next `count` packets, with pauses."""
        file_number = self.file_number
        for number, _ in islice(packets, count):
            if number % PACKETS_PER_PAUSE == 0 or file_number != self.file_number:
                file_number = self.file_number
                yield None

    def decode(self, number: int, packet: VideoPacket) -> list[VideoFrame]:
        """Return the frames that are now ready. A frame's `pts` is the number of its packet."""
        packet.pts = packet.dts = number
        return self._decode(packet)

    def drain(self) -> list[VideoFrame]:
        """Return the frames still held back, and get ready to start again at a key frame."""
        try:
            return self._decode(None)
        finally:
            self.decoder.flush_buffers()

    def _decode(self, packet: VideoPacket | None) -> list[VideoFrame]:
        had_size = self.decoder.width > 0
        try:
            frames = self.decoder.decode(packet)
        except av.FFmpegError as error:
            # A frame past the cap must not pass for a damaged one. Decoders report it in three
            # ways: they keep its size, clear the size, or answer "out of range".
            self._check_size(self.decoder.width, self.decoder.height)
            cleared = had_size and error.errno == errno.EINVAL and not self.decoder.width
            if cleared or error.errno == errno.ERANGE:
                raise LimitExceededError(
                    "limit.image_pixels",
                    "a frame of the video has more pixels than max_image_pixels, "
                    f"which is {self._limits.max_image_pixels}",
                ) from error
            if error.errno == errno.ENOMEM:
                raise MemoryError from error  # Nor must a lack of memory.
            raise
        for frame in frames:
            self._check_size(frame.width, frame.height)
        return frames

    def _check_size(self, width: int, height: int) -> None:
        self._limits.enforce("image_pixels", width * height, f"pixels in a {width}x{height} frame")


@contextmanager
def open_track(files: Files, limits: Limits) -> Iterator[Track]:
    """FFmpeg's errors, from here or from the body of the `with`, leave as typed ones."""
    # FFmpeg opens HEIC and AVIF as MP4, and would give one tile for the whole picture.
    if (kind := image_format(bytes(files.data[:256]))) not in (None, "GIF"):
        raise InvalidRequestError(
            "media.undecodable", f"the file is an image ({kind}), not a video"
        )
    if not files.data:
        raise InvalidRequestError("media.undecodable", "the file is empty")
    with decoding_errors("video"), closing(Track(files, limits)) as track:
        yield track


@contextmanager
def decoding_errors(what: str) -> Iterator[None]:
    try:
        with memory_errors(what):
            yield
    except av.FFmpegError as error:
        raise InvalidRequestError(
            "media.undecodable", f"the {what} cannot be decoded: {error.strerror}"
        ) from error


@contextmanager
def memory_errors(what: str = "video") -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OverloadedError("media.out_of_memory", f"no memory is free for the {what}") from error


def _open_container(file: BufferFile, limits: Limits, what: str) -> InputContainer:
    for allowed in _CONTAINERS:
        file.seek(0)
        with suppress(av.FFmpegError):
            # Opening decodes a few frames to learn about the streams, so it needs the cap too.
            return av.open(
                file,
                "r",
                options=_pixel_cap(limits),
                container_options=allowed | {"protocol_whitelist": "none"},
                metadata_errors="replace",
            )
    raise InvalidRequestError(
        "media.undecodable",
        f"{what} is not an MP4, MOV, MKV, WebM, AVI, WMV, FLV, Ogg, MPEG-TS, MPEG-PS or GIF "
        "video, or its index is missing",
    )


def _pixel_cap(limits: Limits) -> dict[str, str]:
    return {"max_pixels": str(min(limits.max_image_pixels + _PADDING_PIXELS, 2**31 - 1))}


def _picture_stream(container: InputContainer, what: str) -> VideoStream:
    footage = [s for s in container.streams.video if not s.disposition & _NOT_FOOTAGE]
    if not footage:
        raise InvalidRequestError("media.no_video_stream", f"{what} has no video track")
    return keep_one_stream(container, footage, "video")


def keep_one_stream(container: InputContainer, streams: Sequence[S], what: str) -> S:
    """The default one of `streams`, or else the first. FFmpeg then skips every other stream."""
    chosen = next((s for s in streams if s.disposition & Disposition.default), streams[0])
    if chosen.codec_context is None:
        raise InvalidRequestError(
            "media.unsupported", f"there is no decoder for the {what}'s codec"
        )
    for stream in container.streams:
        if stream.index != chosen.index:
            stream.discard = Discard.all
    return chosen
