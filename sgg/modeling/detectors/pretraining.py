"""The settings that name a detector's pretrained weights."""

import re

from sgg.config.settings import Settings

WEIGHT_SETTINGS = ("source", "weights")
SOURCE_SETTINGS = (*WEIGHT_SETTINGS, "config")
COCO_PATTERN = re.compile(r"coco|^[\w-]+/[\w-]*detr", re.IGNORECASE)  # by name, or a hub's DETR


def is_pretrained_on_coco(settings: Settings) -> bool:
    """Return whether a detector's `settings` name weights that were probably trained on COCO."""
    return any(COCO_PATTERN.search(str(settings.get(key))) for key in WEIGHT_SETTINGS)
