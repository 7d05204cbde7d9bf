"""`stills.read` compares `image_size` with every picture that it decodes."""

import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from mmhandoff.core.errors import MMHandoffError
from mmhandoff.core.limits import Limits
from mmhandoff.media import decode_image, image_size
from tests.media.clips import picture
from tests.media.stills import quarters, read, save

KINDS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF"]
SIDEWAYS_XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def sideways_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif.tobytes()


def with_last_chunk(png, name, body):
    chunk = struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
    return png[:-12] + chunk + png[-12:]


@pytest.mark.parametrize("kind", KINDS)
def test_no_pixel_is_decoded(kind, monkeypatch):
    data = save(quarters(), kind)
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("decoded"))
    assert image_size(data, Limits()) == (32, 64)
    with pytest.raises(pytest.fail.Exception):
        decode_image(data, Limits())


@pytest.mark.parametrize(
    ("name", "body"),
    [(b"eXIf", sideways_exif()[6:]), (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + SIDEWAYS_XMP)],
    ids=["exif", "xmp"],
)
def test_a_pngs_orientation_may_follow_its_pixels(name, body):
    noise = np.random.default_rng(0).integers(256, size=(200, 300, 3), dtype=np.uint8)
    data = with_last_chunk(save(Image.fromarray(noise), "PNG"), name, body)
    assert data.count(b"IDAT") > 1
    assert read(data).shape == (300, 200, 3)


def test_an_orientation_after_an_animations_later_frames_is_not_read():
    data = save(quarters(), "PNG", save_all=True, append_images=[Image.new("RGB", (64, 32))])
    assert read(with_last_chunk(data, b"eXIf", sideways_exif()[6:])).shape == (32, 64, 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_an_orientation_may_be_in_xmp(kind):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", SIDEWAYS_XMP.decode())
    options = {"PNG": {"pnginfo": text}, "TIFF": {"tiffinfo": {700: SIDEWAYS_XMP}}}
    data = save(quarters(), kind, **options.get(kind, {"xmp": SIDEWAYS_XMP}))
    assert read(data).shape == (64, 32, 3)


@pytest.mark.parametrize(("canvas", "shape"), [((100, 50), (50, 100)), ((10, 50), (50, 64))])
def test_a_gif_is_as_large_as_its_canvas_and_its_first_frame_together(canvas, shape):
    data = bytearray(save(quarters(), "GIF"))
    struct.pack_into("<HH", data, 6, *canvas)
    assert read(data).shape[:2] == shape


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<svg/>",
        save(quarters(), "JPEG")[:40],
        save(Image.new("RGB", (64, 64)), "PNG"),
        save(Image.new("F", (2, 2)), "TIFF"),
    ],
    ids=["empty", "text", "cut header", "too large", "floats"],
)
def test_what_the_header_shows_is_refused_as_decoding_refuses_it(data):
    errors = []
    for reader in (image_size, decode_image):
        with pytest.raises(MMHandoffError) as caught:
            reader(data, Limits(max_image_pixels=2048))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_threads_may_read_images_at_once():
    files = [
        save(Image.fromarray(picture(number, 64 + number, 48)), kind, exif=sideways_exif())
        for number, kind in enumerate(KINDS)
    ]
    alone = [read(data) for data in files]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(read, files * 8))
    assert all(np.array_equal(a, b) for a, b in zip(alone * 8, together, strict=True))
