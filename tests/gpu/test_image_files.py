"""Files as people save them give the pixels that transformers gives, and bad ones a reason."""

import base64
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file
from transformers.image_utils import load_image

from bulkhead.actors.image_decoder.decoder import ImageDecoder
from bulkhead.gpu.models.vision.qwen import VisionTower
from bulkhead.kernels.bundle import Kernels
from bulkhead.messages.images import MAX_IMAGE_BYTES, Decode
from tests.gpu.replica import configure
from tests.gpu.vision import write_vision
from tests.pictures import data_url, picture, saved

PHOTO = picture(0)
SIDEWAYS = PIL.Image.Exif()
SIDEWAYS[0x0112] = 6
GLASS = PHOTO.copy()
GLASS.putalpha(picture(1).convert("L"))
FRAMES = {"save_all": True, "append_images": [picture(2)]}
FILES = {
    "png": saved(PHOTO),
    "alpha": saved(GLASS),
    "palette": saved(PHOTO.quantize(16), transparency=0),
    "one bit": saved(PHOTO.convert("1")),
    "16 bits": saved(PIL.Image.fromarray(np.asarray(PHOTO.convert("L"), np.uint16) * 257)),
    "progressive": saved(PHOTO, "JPEG", progressive=True),
    "cmyk": saved(PHOTO.convert("CMYK"), "JPEG"),
    "rotated": saved(PHOTO, "JPEG", exif=SIDEWAYS),
    "a phone's two pictures": saved(PHOTO, "MPO", **FRAMES),
    "webp": saved(GLASS, "WEBP"),
    "animated": saved(PHOTO, "GIF", **FRAMES),
    "one pixel": saved(picture(0, 1, 1)),
}


def announcing(width, height):
    """A PNG whose header has this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + FILES["png"][24:29]
    return FILES["png"][:12] + header + zlib.crc32(header).to_bytes(4) + FILES["png"][33:]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return configure(write_vision("qwen3-vl", tmp_path_factory.mktemp("model")), "--dtype float32")


@pytest.fixture(scope="module")
def decoder(config):
    return ImageDecoder(config)


@pytest.fixture(scope="module")
def tower(config):
    return VisionTower(config.model.vision, torch.device("cpu"), torch.float32, Kernels())


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_pixels_of_transformers(decoder, tower, tmp_path, name):
    decoded = decoder.decode(Decode(str(tmp_path / "pixels"), url=(url := data_url(FILES[name]))))
    expected = decoder.processor.image_processor(load_image(url), return_tensors="pt")
    pixels = load_file(decoded.path)
    assert tower.pixel_values(pixels).equal(expected["pixel_values"])
    assert pixels["image_grid_thw"].equal(expected["image_grid_thw"])
    assert name != "rotated" or (decoded.tokens, decoded.columns) == (6 * 4, 4)


def test_the_digest_is_of_the_pixels_however_they_came(decoder):
    wrapped = base64.encodebytes(FILES["png"]).decode().rstrip("=\n")
    same = Decode("", FILES["png"]), Decode("", saved(PHOTO, "WEBP", lossless=True))
    digests = {decoder.decode(each).digest for each in (*same, Decode("", url=wrapped))}
    touched = PHOTO.copy()
    touched.putpixel((0, 0), (1, 2, 3))
    assert len(digests) == 1 and decoder.decode(Decode("", saved(touched))).digest not in digests


BAD = {
    "not a PNG, JPEG, WebP or GIF": saved(PHOTO, "TIFF"),
    "truncated": FILES["progressive"][:900],
    "more than 110000000 pixels": announcing(11_000, 10_001),
    "more than 110000000": announcing(60_000, 60_000),
    "aspect ratio": saved(picture(0, 900, 2)),
}


@pytest.mark.parametrize("problem", BAD)
def test_a_bad_file_gets_a_reason(decoder, problem):
    answer = decoder.decode(Decode("", BAD[problem]))
    assert problem in answer.reason and not answer.transient


def test_too_many_bytes_a_path_and_a_missing_folder(decoder, tmp_path):
    assert "bytes" in decoder.decode(Decode("", bytes(MAX_IMAGE_BYTES + 1))).reason
    (path := tmp_path / "photo.png").write_bytes(FILES["png"])
    for url in str(path), path.as_uri(), "data:image/png,plain":
        assert "No path is read" in decoder.decode(Decode("", url=url)).reason
    assert decoder.decode(Decode(str(tmp_path / "gone" / "pixels"), FILES["png"])).transient
