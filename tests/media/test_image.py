import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from mmhandoff.core.errors import InvalidRequestError, LimitExceededError
from mmhandoff.core.limits import Limits
from mmhandoff.media import decode_image, image_size
from tests.media.clips import ordinary, picture
from tests.media.stills import BLACK, BLUE, GREEN, RED, png, quarters, read, save

KINDS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF"]
WHITE = (255, 255, 255)


def corners(pixels):
    """The pure colour nearest to each corner, since lossy formats shift it a little."""
    near = pixels[[4, -4]][:, [4, -4]].astype(int)
    pure = np.where(near > 127, 255, 0)
    assert np.abs(near - pure).max() < 24
    return tuple(tuple(map(tuple, row)) for row in pure.tolist())


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *((kind, "RGB", {}) for kind in KINDS),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "L", {}),
        ("JPEG", "CMYK", {}),
        ("PNG", "P", {}),
        ("PNG", "L", {}),
        ("PNG", "1", {}),
        ("PNG", "RGBA", {}),
        ("WEBP", "RGB", {"lossless": True}),
        ("BMP", "P", {}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
    ],
)
def test_an_ordinary_image_is_what_pillow_gives(kind, mode, options):
    data = save(Image.fromarray(picture(77)).convert(mode), kind, **options)
    pixels = read(bytearray(data))
    assert pixels.dtype == np.uint8 and pixels.flags.writeable and pixels.flags.c_contiguous
    assert np.array_equal(pixels, Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [
        (1, ((RED, GREEN), (BLUE, BLACK))),
        (2, ((GREEN, RED), (BLACK, BLUE))),
        (3, ((BLACK, BLUE), (GREEN, RED))),
        (4, ((BLUE, BLACK), (RED, GREEN))),
        (5, ((RED, BLUE), (GREEN, BLACK))),
        (6, ((BLUE, RED), (BLACK, GREEN))),
        (7, ((BLACK, GREEN), (BLUE, RED))),
        (8, ((GREEN, BLACK), (RED, BLUE))),
    ],
)
def test_each_exif_orientation_is_applied_once(kind, orientation, upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = read(save(quarters(), kind, exif=exif.tobytes()))
    assert pixels.shape == ((64, 32, 3) if orientation > 4 else (32, 64, 3))
    assert corners(pixels) == upright


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_unreadable_exif_leaves_the_picture_as_stored(kind):
    pixels = read(save(quarters(), kind, exif=b"Exif\0\0not a TIFF header"))
    assert corners(pixels) == ((RED, GREEN), (BLUE, BLACK))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "TIFF", "HEIF", "AVIF"])
def test_transparency_goes_onto_white(kind):
    image = quarters((((*RED, 255), (*GREEN, 0)), ((*BLACK, 0), (*BLACK, 255))))
    assert corners(read(save(image, kind))) == ((RED, WHITE), (WHITE, BLACK))


@pytest.mark.parametrize(
    ("mode", "colour", "blend"),
    [("RGBA", (255, 0, 100, 51), [255, 204, 224]), ("LA", (0, 102), [153, 153, 153])],
)
def test_partial_transparency_is_blended(mode, colour, blend):
    assert read(save(Image.new(mode, (1, 1), colour), "PNG")).tolist() == [[blend]]


def test_a_palettes_own_alpha_is_blended():
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8)).convert("P")
    image.putpalette([0] * 9)
    data = save(image, "PNG", transparency=bytes([0, 102, 255]))
    assert read(data)[0, :, 0].tolist() == [255, 153, 0]


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "key", "expected"),
    [
        (1, 0, bytes([0b01000000]), [0], [255, 255]),
        (2, 0, bytes([0b01100000]), [1], [255, 170]),
        (4, 0, bytes([0x53]), [5], [255, 51]),
        (8, 0, bytes([7, 8]), [7], [255, 8]),
        (16, 0, struct.pack(">2H", 0x1234, 0x1235), [0x1234], [255, 0x12]),
        (8, 2, bytes([1, 2, 3, 1, 2, 4]), [1, 2, 3], [255, 1]),
        (16, 2, struct.pack(">6H", *[0x1234] * 3, *[0x3412] * 3), [0x1234] * 3, [255, 0x34]),
    ],
)
def test_a_pngs_colour_key_is_transparent_at_every_depth(bits, colour_type, row, key, expected):
    data = png((2, 1), bits, colour_type, zlib.compress(b"\0" + row), key)
    assert read(data)[0, :, 0].tolist() == expected


@pytest.mark.parametrize(("kind", "order"), [("PNG", "<"), ("TIFF", "<"), ("TIFF", ">")])
def test_sixteen_bit_grey_is_scaled_not_clipped(kind, order):
    image = Image.fromarray(np.array([[0, 0x0101, 0x8080, 0xFFFF]], f"{order}u2"))
    assert read(save(image, kind)).tolist() == [[[value] * 3 for value in (0, 1, 128, 255)]]


def retagged(tiff, tag, old, new):
    entry = struct.pack("<HHI", tag, 3, 1)
    assert tiff.count(entry + struct.pack("<H", old)) == 1
    return tiff.replace(entry + struct.pack("<H", old), entry + struct.pack("<H", new))


def test_a_deep_tiff_may_have_white_as_zero():
    data = save(Image.fromarray(np.array([[0, 0xFFFF]], np.uint16)), "TIFF")
    data = retagged(data, ExifTags.Base.PhotometricInterpretation, 1, 0)
    assert read(data)[0, :, 0].tolist() == [255, 0]


def test_a_twelve_bit_tiff_uses_its_own_range():
    packed = np.frombuffer(bytes([0xFF, 0xF8, 0x00, 0x00]), "<u2")[None]  # 0xFFF and 0x800
    data = retagged(save(Image.fromarray(packed), "TIFF"), ExifTags.Base.BitsPerSample, 16, 12)
    assert read(data)[0, :, 0].tolist() == [255, 128]


def test_sixteen_bit_colour_with_alpha_is_scaled():
    row = struct.pack(">8H", 0xFFFF, 0x8080, 0, 0xFFFF, 0, 0, 0, 0)
    assert read(png((2, 1), 16, 6, zlib.compress(b"\0" + row))).tolist() == [
        [[255, 128, 0], [255, 255, 255]]
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_samples_with_no_set_range_are_refused(dtype):
    with pytest.raises(InvalidRequestError, match=r"media\.unsupported"):
        read(save(Image.fromarray(np.ones((2, 2), dtype)), "TIFF"))


def test_cmyk_inks_become_their_colours():
    inks = [[0, 255, 255, 0], [255, 0, 255, 0], [255, 255, 0, 0], [0, 0, 0, 255]]
    image = Image.frombytes("CMYK", (2, 2), bytes(np.ravel(inks).tolist()))
    data = save(image.resize((64, 32), Image.Resampling.NEAREST), "JPEG", quality=95)
    assert corners(read(data)) == ((RED, GREEN), (BLUE, BLACK))


def grey_cyan_profile():
    """A press on which cyan prints a grey of L* 50, and magenta and yellow print nothing."""
    ramp = bytes(range(256))
    lightness = [0 if cmyk & 1 else 128 if cmyk & 8 else 255 for cmyk in range(16)]
    grid = b"".join(bytes([value, 128, 128]) for value in lightness)
    identity = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + grid + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_a_cmyk_profile_says_what_the_inks_look_like():
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    # L* 50 is 18.4% of white, which sRGB writes as 119.
    assert read(save(cyan, "JPEG", icc_profile=grey_cyan_profile()))[0, 0] == pytest.approx(
        [119] * 3, abs=1
    )


def test_a_profile_that_does_not_fit_the_inks_is_ignored():
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (b"broken", srgb):
        assert read(save(cyan, "JPEG", icc_profile=profile))[0, 0].tolist() == [0, 255, 255]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO", "AVIF"])
def test_of_several_pictures_the_first_is_read(kind):
    data = save(quarters(), kind, save_all=True, append_images=[Image.new("RGB", (64, 32))])
    assert corners(read(data)) == ((RED, GREEN), (BLUE, BLACK))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)], ids=str)
def test_one_pixel_and_very_thin_images_are_read(kind, size):
    pixels = read(save(Image.new("RGB", size, (128, 128, 128)), kind))
    assert pixels.shape == (size[1], size[0], 3)
    assert np.abs(pixels.astype(int) - 128).max() <= 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_off_image_is_refused_not_filled_in(kind):
    data = save(Image.fromarray(picture(77, 256, 256)), kind)
    with pytest.raises(InvalidRequestError, match=r"media.undecodable.*image cannot be decoded"):
        read(data[: len(data) * 3 // 4])


JPEG_LAYOUTS = [
    {},
    {"optimize": True, "quality": 95},
    {"progressive": True},
    {"restart_marker_rows": 1},
    {"restart_marker_blocks": 1, "progressive": True},
]


@pytest.mark.parametrize("options", JPEG_LAYOUTS, ids=str)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_that_lacks_only_its_end_marker_is_read(mode, options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for number in range(8):
        data = save(Image.fromarray(picture(number)).convert(mode), "JPEG", exif=exif, **options)
        for lost in 1, 2:
            assert np.array_equal(read(bytearray(data[:-lost])), read(data))


@pytest.mark.parametrize("options", JPEG_LAYOUTS, ids=str)
def test_a_jpeg_that_lacks_any_more_is_refused(options):
    noise = np.random.default_rng(0).integers(256, size=(32, 24, 3), dtype=np.uint8)
    data = save(Image.fromarray(noise), "JPEG", **options)
    for length in range(data.index(b"\xff\xda"), len(data) - 2):
        with pytest.raises(InvalidRequestError, match=r"media\.undecodable"):
            read(data[:length])


def cropped_avif(image, clap, **options):
    """Pillow writes no crop, so it takes the place of a colour profile of the same length."""
    data = bytearray(save(image, "AVIF", icc_profile=b"x" * 28, **options))
    at, number = data.index(b"ipco") + 4, 1
    while data[at + 4 : at + 12] != b"colrprof":
        at, number = at + int.from_bytes(data[at : at + 4], "big"), number + 1
    data[at + 4 : at + 40] = b"clap" + struct.pack(">4IiIiI", *clap)
    data[data.index(number, data.index(b"ipma") + 15)] |= 0x80  # A crop must be marked essential.
    return data


@pytest.mark.parametrize(
    ("clap", "rows", "columns"),
    [
        ((40, 1, 20, 1, 0, 1, 0, 1), (22, 42), (28, 68)),
        ((80, 2, 20, 1, -28, 1, 44, 2), (44, 64), (0, 40)),
        ((95, 1, 63, 1, -1, 2, -1, 2), (0, 63), (0, 95)),
        ((95, 1, 63, 1, 0, 1, 0, 1), (0, 63), (0, 95)),
        # These are impossible.
        ((40, 1, 20, 1, 29, 1, 0, 1), (0, 64), (0, 96)),
        ((40, 0, 20, 1, 0, 1, 0, 1), (0, 64), (0, 96)),
        ((0, 1, 20, 1, 0, 1, 0, 1), (0, 64), (0, 96)),
    ],
)
def test_an_avif_is_cropped_and_then_turned(clap, rows, columns):
    image, exif = Image.fromarray(picture(77)), Image.Exif()
    expected = read(save(image, "AVIF"))[slice(*rows), slice(*columns)]
    assert np.array_equal(read(cropped_avif(image, clap)), expected)
    exif[ExifTags.Base.Orientation] = 6
    assert np.array_equal(read(cropped_avif(image, clap, exif=exif)), np.rot90(expected, -1))


@pytest.mark.parametrize("kind", ["EPS", "PPM", "ICO", "TGA"])
def test_pillows_other_formats_are_refused(kind):
    with pytest.raises(InvalidRequestError, match=r"media.undecodable.*not an image in any of"):
        read(save(quarters(), kind))


def test_what_is_not_an_image_is_refused():
    for data, cause in [(b"", "empty"), (b"<svg/>", "not an image"), (ordinary(), "not an image")]:
        with pytest.raises(InvalidRequestError, match=rf"media.undecodable: the file is {cause}"):
            read(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_mutated_images_give_pixels_or_a_typed_error(kind):
    chance = random.Random(0)
    whole = save(quarters(), kind)
    limits = Limits(max_image_pixels=1 << 20)
    outcomes = set()
    for _ in range(150):
        data = bytearray(whole)
        for _ in range(chance.choice([1, 3])):
            data[chance.randrange(min(len(data), 700))] = chance.randrange(256)
        try:
            pixels = decode_image(data, limits)
        except (InvalidRequestError, LimitExceededError):
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert pixels.size and pixels.shape[2:] == (3,) and pixels.dtype == np.uint8
            # libheif drops an impossible crop only as it decodes.
            assert kind == "HEIF" or image_size(data, limits) == pixels.shape[:2]
    assert outcomes == {"read", "refused"}
