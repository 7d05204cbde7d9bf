"""Audio files as people save them, to mono samples."""

import io

import av
import numpy as np
import pytest

from mmhandoff.core import InvalidRequestError, LimitExceededError, Limits
from mmhandoff.media import audio_seconds, decode_audio
from tests.media import clips, stills
from tests.media.sounds import ape, flac_stating, id3, sound, sweeps, wav
from tests.support.refusals import refused

RATE = 16000
NOISE = np.random.default_rng(0).integers(-(2**31), 2**31, 2 * RATE + 1)
PCM = (NOISE >> 16).astype("<i2")
ID3V1 = b"TAG".ljust(128, b" ")
LOSSLESS, LOSSY = 1e-4, 0.02  # a shift of one sample is an error of 0.03 or more


def read(data, rate=RATE, **limits):
    return decode_audio(data, rate, Limits(**limits))


def error_of(samples, seconds, channels=1):
    """The RMS distance from the tones that were encoded."""
    expected = sweeps(seconds, RATE, channels).mean(axis=1)
    assert (samples.dtype, samples.shape) == (np.float32, expected.shape)
    return np.sqrt(np.mean((samples - expected)[200:-200] ** 2))


def tone(pitch, rate):
    return np.sin(2 * np.pi * pitch * np.arange(rate) / rate).astype("<f4")


def float_wav(samples, rate=RATE, channels=1):
    return wav(np.asarray(samples, "<f4"), rate, channels, 32, is_float=True)


@pytest.mark.parametrize("bits", [8, 16, 24, 32])
def test_integers_are_scaled_exactly_as_soundfile_scales_them(bits):
    values = NOISE >> 32 - bits
    stored = (values + 128 * (bits == 8)).astype("<i4").view("u1").reshape(-1, 4)[:, : bits // 8]
    expected = (values / 2 ** (bits - 1)).astype(np.float32)
    assert np.array_equal(read(wav(stored.tobytes(), bits=bits)), expected)


@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
def test_floats_are_neither_scaled_nor_clipped(dtype):
    values = (NOISE / 2**29).astype(dtype)
    samples = read(bytearray(wav(values, bits=8 * values.itemsize, is_float=True)))
    assert np.array_equal(samples, values.astype(np.float32))
    assert samples.flags.writeable


@pytest.mark.parametrize("kind", ["flac", "alac"])
def test_a_lossless_file_gives_the_samples_of_its_wav(kind):
    assert np.array_equal(read(sound(kind)), read(sound("wav")))


@pytest.mark.parametrize(
    ("kind", "rate", "channels", "most"),
    [
        ("wav", 8000, 1, LOSSLESS),
        ("wav", 44100, 6, LOSSLESS),
        ("flac", 22050, 2, LOSSLESS),
        ("flac", 96000, 8, LOSSLESS),
        ("mp3", 16000, 1, LOSSY),
        ("mp3", 44100, 2, LOSSY),
        ("opus", 16000, 1, LOSSY),
        ("opus", 48000, 2, LOSSY),
        ("m4a", 16000, 1, LOSSY),
        ("m4a", 44100, 2, LOSSY),
        ("webm", 48000, 2, LOSSY),
    ],
)
def test_each_format_gives_its_sound_with_no_delay_or_padding(kind, rate, channels, most):
    data = sound(kind, 2.56, rate, channels)
    assert error_of(read(data), 2.56, channels) < most
    assert audio_seconds(data, Limits()) == pytest.approx(2.56, abs=0.01)


def test_vorbis_gives_the_mean_of_a_plain_decode():
    """FFmpeg's Vorbis encoder is too rough for a comparison with the tones."""
    with av.open(io.BytesIO(data := sound("vorbis", 2.56, RATE, 2))) as file:
        plain = np.hstack([frame.to_ndarray() for frame in file.decode(audio=0)])
    assert plain.shape == (2, 2.56 * RATE)
    assert np.array_equal(read(data), plain.mean(axis=0))


def test_every_channel_has_the_same_weight():
    samples = read(float_wav(np.eye(12), channels=12))
    assert np.array_equal(samples, np.full(12, np.float32(1) / 12))


@pytest.mark.parametrize("rate", [1000, 8000, 11025, 44100, 44101, 768000])
@pytest.mark.parametrize("count", [1, 50, 3001])
def test_the_length_is_rounded_up_as_transformers_rounds_it(rate, count):
    assert len(read(wav(PCM[:count], rate))) == -(-count * RATE // rate)


def test_what_the_new_rate_cannot_hold_is_removed_and_the_rest_is_kept():
    kept, removed = (read(float_wav(tone(pitch, 48000), 48000)) for pitch in (7200, 8200))
    assert np.abs(kept - tone(7200, RATE))[200:-200].max() < 1e-3
    assert np.abs(removed)[200:-200].max() < 1e-4


def test_a_higher_rate_gains_no_tone_that_the_file_lacks():
    spectrum = np.abs(np.fft.rfft(read(float_wav(tone(3900, 8000), 8000)) * np.hanning(RATE)))
    assert spectrum[4000:].max() < 1e-4 * RATE / 4


@pytest.mark.parametrize("kind", ["mp3", "flac", "m4a"])
def test_cover_art_changes_nothing(kind):
    cover = stills.save(stills.quarters(), "JPEG")
    assert cover in (data := sound(kind, cover=cover))
    assert np.array_equal(read(data), read(sound(kind)))


@pytest.mark.parametrize("kind", ["mp3", "flac", "aac"])
def test_tags_at_either_end_change_nothing(kind):
    art = np.random.default_rng(0).bytes(2 << 20)
    plain = sound(kind)
    assert np.array_equal(read(id3(art) + plain + ape(art) + ID3V1), read(plain))


@pytest.mark.parametrize("stated", [0, 2048, PCM.nbytes + 44, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_that_was_streamed_is_read_to_its_end(stated):
    data = wav(PCM, stated=stated)
    assert np.array_equal(read(data, max_audio_seconds=3), PCM / 32768)
    assert audio_seconds(data, Limits(max_audio_seconds=3)) == len(PCM) / RATE


def test_a_streamed_wav_may_end_within_a_sample():
    assert np.array_equal(read(wav(PCM, stated=0)[:-1]), PCM[:-1] / 32768)


@pytest.mark.parametrize("after", [b"LIST\0\4\0\0" + bytes(1024), id3(bytes(1024)), ID3V1, b"\0"])
def test_what_follows_a_wavs_samples_is_not_sound(after):
    assert np.array_equal(read(wav(PCM, after=after)), PCM / 32768)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("webm", {}), ("mp3", {}), ("aac", {}), ("m4a", {"movflags": "frag_keyframe+empty_moov"})],
)
def test_a_recording_that_states_no_length_is_read_whole(kind, options):
    data = sound(kind, 2, 48000, piped=True, **options)
    assert 2 <= len(read(data)) / RATE < 2.05  # nothing gives the encoder's delay
    assert (audio_seconds(data, Limits()) is None) == (kind != "m4a")


def test_a_flac_may_state_no_length():
    data = flac_stating(sound("flac"), 0)
    assert audio_seconds(data, Limits()) is None
    assert np.array_equal(read(data), read(sound("wav")))


def test_an_mp3_may_start_within_a_frame():
    assert len(read(sound("mp3", piped=True)[1000:])) / RATE == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("kind", ["mp3", "opus"])
def test_joined_files_play_one_after_the_other(kind):
    samples = read(sound(kind, 2, 48000) + sound(kind, 1, 24000))
    assert len(samples) / RATE == pytest.approx(3, abs=0.1)
    assert error_of(samples[: 2 * RATE], 2) < LOSSY


@pytest.mark.parametrize("kind", ["wav", "mp3", "flac", "vorbis", "opus", "m4a", "aac", "webm"])
@pytest.mark.parametrize("share", [0.3, 0.8])
def test_a_file_that_is_cut_off_is_refused(kind, share):
    data = sound(kind, 4, 48000, 2)
    with refused("media.undecodable", "cut off", kind=InvalidRequestError):
        read(data[: int(len(data) * share)])


def test_an_m4a_that_is_cut_off_after_its_index_is_refused():
    data = sound("m4a", 4, piped=True, movflags="frag_keyframe+empty_moov")
    with refused("media.undecodable", "cut off"):
        read(data[: len(data) // 2])


@pytest.mark.parametrize("kind", ["mp3", "flac", "vorbis", "opus", "m4a"])
def test_a_hole_in_the_middle_is_refused(kind):
    data = bytearray(sound(kind, 4, 48000, 2))
    data[len(data) // 2 : len(data) // 2 + 1024] = bytes(1024)
    with refused("media.damaged", "damaged", kind=InvalidRequestError):
        read(data)


@pytest.mark.parametrize(
    ("make", "rule", "phrase"),
    [
        (lambda: b"", "media.undecodable", "empty"),
        (lambda: wav(b""), "media.undecodable", "no samples"),
        (lambda: wav(PCM)[:30], "media.undecodable", "before its samples"),
        (lambda: id3(bytes(100)), "media.undecodable", "not WAV"),
        (lambda: b"<html>Not found</html>", "media.undecodable", "not WAV"),
        (lambda: np.random.default_rng(0).bytes(1 << 16), "media.undecodable", "not WAV"),
        (lambda: stills.save(stills.quarters(), "PNG"), "media.undecodable", "image (PNG)"),
        (lambda: clips.encode(count=3), "media.no_audio_stream", "no audio track"),
        (lambda: float_wav([0, np.nan, 0]), "media.unsupported", "NaN"),
        (lambda: float_wav([np.inf, -np.inf] * 9, 8000, 2), "media.unsupported", "infinite"),
        (lambda: wav(PCM, 999), "media.unsupported", "999 Hz"),
        (lambda: wav(PCM[:650], channels=65), "media.unsupported", "65 channels"),
    ],
)
def test_a_file_with_no_usable_sound_is_refused_with_the_cause(make, rule, phrase):
    with refused(rule, phrase, kind=InvalidRequestError):
        read(make())


def test_an_index_that_gives_a_packet_gigabytes_is_damage_and_not_overload():
    data = bytearray(sound("m4a"))
    data[data.rindex(b"stsz") + 16 + 4 * 10] = 0x30
    with refused("media.damaged", "index", kind=InvalidRequestError):
        read(data)


def test_silence_is_sound():
    assert np.array_equal(read(wav(bytes(3200), stated=0)), np.zeros(1600))


def test_a_list_of_files_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp3").write_bytes(sound("mp3"))
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.mp3\n#EXT-X-ENDLIST\n"
    for data in (playlist, b"ffconcat version 1.0\nfile a.mp3\n"):
        with refused("media.undecodable", "not WAV"):
            read(data)


@pytest.mark.parametrize("kind", ["wav", "mp3", "flac", "opus", "m4a", "webm"])
def test_a_file_may_be_exactly_as_long_as_the_limit(kind):
    assert len(read(sound(kind, 2), max_audio_seconds=2)) == 2 * RATE
    with refused("limit.audio_seconds", "3, but max_audio_seconds is 2", kind=LimitExceededError):
        read(sound(kind, 2.01), max_audio_seconds=2)


def test_a_header_that_is_past_the_limit_is_refused_with_no_decoding():
    data = flac_stating(sound("flac"), 7200 * RATE)
    for call in (read, lambda data: audio_seconds(data, Limits())):
        with refused("limit.audio_seconds", "7200"):
            call(data)


def test_decoding_stops_at_the_limit_where_the_header_lies():
    with refused("limit.audio_seconds", "at least: 3,"):
        read(flac_stating(sound("flac", 30), RATE), max_audio_seconds=2)
