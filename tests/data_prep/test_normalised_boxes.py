"""Recognising normalised box coordinates."""

import pytest

import sgg
from sgg.data_prep.normalised_boxes import are_boxes_normalised
from tests.data_prep.importers.test_jsonl import LINE, write_jsonl_directory
from tests.data_prep.test_inspection import make_record

NORMALISED, OVERSHOOTING, PIXELS = [0.1, 0.1, 0.5, 0.5], [-0.01, 0.2, 1.002, 0.9], [5, 5, 90, 60]


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([], False),
        ([[0, 0, 0, 0]], False),
        ([[0, 0, 1, 1]], True),
        (OVERSHOOTING, True),
        ([NORMALISED, OVERSHOOTING, PIXELS], True),
        ([NORMALISED, [0.1, 0.1, float("nan"), 0.5]], True),
        ([NORMALISED, PIXELS], False),
        ([[0, 0, 1, 1], [0, 0, 1, 1], PIXELS], False),
    ],
)
def test_outliers_do_not_decide(boxes, expected):
    assert are_boxes_normalised(boxes) is expected


def test_import_refuses_normalised_boxes_that_exceed_1(tmp_path):
    unit_image = make_record("b", NORMALISED, NORMALISED, width=1, height=1)
    write_jsonl_directory(tmp_path, make_record("a", NORMALISED, OVERSHOOTING), unit_image)
    with pytest.raises(sgg.InputError, match="look normalised"):
        sgg.open_dataset(tmp_path)


def test_check_reports_a_normalised_image_among_pixel_images(cli, tmp_path):
    write_jsonl_directory(
        tmp_path, LINE, LINE | {"id": "8"}, make_record("9", NORMALISED, OVERSHOOTING)
    )
    output = cli("data", "check", tmp_path, fails=True).out
    assert "image 9: its box coordinates run from 0 to about 1" in output and "Errors: 1." in output
