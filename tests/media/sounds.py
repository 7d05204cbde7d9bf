"""Audio files, made as the tests run."""

import io
import struct
from fractions import Fraction

import av
import numpy as np

# By name: the container, the encoder, and the samples that it takes.
FORMATS = {
    "wav": ("wav", "pcm_s16le", "s16"),
    "mp3": ("mp3", "libmp3lame", "fltp"),
    "flac": ("flac", "flac", "s16"),
    "vorbis": ("ogg", "vorbis", "fltp"),
    "opus": ("ogg", "libopus", "flt"),
    "m4a": ("mp4", "aac", "fltp"),
    "alac": ("ipod", "alac", "s16p"),
    "aac": ("adts", "aac", "fltp"),
    "webm": ("webm", "libopus", "flt"),
}
_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}


def sweeps(seconds, rate, channels=1):
    """[samples, channels]. Each channel has its own rising tone, so a shift or a weight shows."""
    times = np.arange(round(seconds * rate))[:, None] / rate
    pitch = 200 + 130 * np.arange(channels) % 1100
    return (0.4 * np.sin(2 * np.pi * (pitch + 60 * times) * times)).astype(np.float32)


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def sound(kind, seconds=2.0, rate=16000, channels=1, *, piped=False, cover=None, **options):
    """`piped` leaves the headers as a program does that cannot go back to fill them in."""
    container, codec, sample_format = FORMATS[kind]
    file, layout = _Pipe() if piped else io.BytesIO(), _LAYOUTS[channels]
    with av.open(file, "w", container, container_options=options) as output:
        stream = output.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        stream.format = sample_format
        if kind in ("mp3", "m4a", "aac", "opus", "webm"):
            stream.bit_rate = 64_000 * channels
        if cover:
            picture = output.add_stream("mjpeg", width=16, height=16, pix_fmt="yuvj420p")
            picture.disposition = av.stream.Disposition.attached_pic.value
            packet = av.Packet(cover)
            packet.stream, packet.pts, packet.dts = picture, 0, 0
            output.mux(packet)
        samples = sweeps(seconds, rate, channels).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(samples, "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def wav(samples, rate=16000, channels=1, bits=16, *, is_float=False, stated=None, after=b""):
    """Written by hand around the bytes of `samples`, so that its header may say anything."""
    samples, block = bytes(samples), channels * bits // 8
    form = struct.pack(
        "<HHIIHH", 3 if is_float else 1, channels, rate, rate * block % 2**32, block, bits
    )
    size = len(samples) if stated is None else stated
    head = struct.pack("<4sI8sI", b"RIFF", min(36 + size + len(after), 2**32 - 1), b"WAVEfmt ", 16)
    return head + form + struct.pack("<4sI", b"data", size) + samples + after


def id3(payload):
    """An ID3v2 tag with one frame, as if of cover art."""
    frame = b"APIC" + struct.pack(">IH", len(payload), 0) + payload
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 0x7F for shift in (21, 14, 7, 0)) + frame


def ape(payload):
    """An APEv2 tag that has a footer and no header."""
    return payload + struct.pack("<8sIIII8x", b"APETAGEX", 2000, len(payload) + 32, 1, 0)


def flac_stating(data, num_samples):
    """The same file with another length in its header. 0 is what a pipe leaves."""
    return data[:22] + struct.pack(">I", num_samples) + data[26:]


def silent_flac(num_frames, *, in_one_packet=False):
    """Eight channels, so that each frame of some 40 bytes is 2 MiB as decoded."""
    file = _Pipe()
    with av.open(file, "w", "matroska") as output:
        stream = output.add_stream("flac", 48000, {"frame_size": "65535"}, layout="7.1")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8 * 65535), np.int16), "s16", "7.1")
        frame.sample_rate, frame.pts = 48000, 0
        one = bytes((stream.encode(frame) + stream.encode())[0])
        for number, data in enumerate([one * num_frames] if in_one_packet else [one] * num_frames):
            packet = av.Packet(data)
            packet.stream, packet.time_base = stream, Fraction(1, 48000)
            packet.pts = packet.dts = number * 65535
            output.mux(packet)
    return file.getvalue()
