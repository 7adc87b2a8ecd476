"""A run may store a model's code. It is executed only if this user has trained with that file."""

import hashlib
import os
from pathlib import Path

from sgg.data.feature_cache import get_cache_root, report_unwritable_cache
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import translate_read_errors


def _get_marker_path(code: bytes) -> Path:
    return get_cache_root() / "sgg-trusted-code" / hashlib.sha256(code).hexdigest()


def record_trusted_code(code: bytes) -> None:
    marker = _get_marker_path(code)
    with report_unwritable_cache(": it records trusted model code, even with --no-cache"):
        marker.parent.mkdir(exist_ok=True)
        marker.touch()


def read_trusted_code(path: Path, *, consent: bool) -> bytes:
    with translate_read_errors(path):
        code = path.read_bytes()
    if not (consent or os.path.isfile(_get_marker_path(code))):
        raise InputError(
            f"Loading this run would execute {path}, which you have not trained with here. Read "
            "it, and if you trust it pass --trust-code (in Python, trust_code=True)."
        )
    return code
