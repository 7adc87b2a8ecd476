import numpy as np
import pytest
from PIL import Image

import sgg
from sgg.data_prep.images import read_image, read_image_size
from sgg.data_prep.synthetic import ABOVE, INSIDE, LEFT_OF, derive_relations, render_scenes


def test_exif_rotation_applies_unless_stated_size_is_unrotated(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert read_image_size(tmp_path / "a.jpg") == (20, 40)
    for size in ((20, 40), (40, 20)):
        assert read_image(tmp_path / "a.jpg", size).size == size


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_every_mode_decodes_to_same_grey(tmp_path, mode):
    grey = Image.new("L", (4, 4), 102)
    image = Image.new(mode, (4, 4), 102 * 257) if mode == "I;16" else grey.convert(mode)
    names = {"I;16": ["a.png"], "CMYK": ["a.JPG"]}.get(mode, ["a.png", "a.webp"])
    for name in ("a.tiff", *names):
        image.save(tmp_path / name, lossless=True)
        assert read_image(tmp_path / name).getpixel((1, 1)) == (102, 102, 102)


def test_unreadable_image_error_names_file(tmp_path):
    (tmp_path / "a.jpg").write_text("not an image")
    with pytest.raises(sgg.InputError, match=r"a\.jpg cannot be read"):
        read_image(tmp_path / "a.jpg")


def test_synthetic_relations_follow_from_boxes():
    crate, within, over, beside = range(4)
    boxes = [[50, 50, 100, 100], [70, 70, 80, 80], [60, 20, 90, 45], [105, 60, 130, 90]]
    assert set(derive_relations(np.array([*boxes, [180, 180, 200, 200]]))) == {
        (within, crate, INSIDE),
        (over, crate, ABOVE),
        (crate, beside, LEFT_OF),
    }


def test_synthetic_scenes_are_deterministic_with_two_relations(tmp_path):
    first, second = (render_scenes(tmp_path / name, {"train": 30}) for name in "ab")
    assert first.fingerprint == second.fingerprint
    assert {len(graph.relations) for graph in first.split("train")} == {2}
