"""Compiled kernels that rank an image's triplets and match them to the ground truth.

A compiled function may call only functions of its own file, because numba's cache does not
detect edits to other files.
"""

import warnings
from collections.abc import Callable
from typing import Any

from numba import njit


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Decorate `function` to compile on first use, cached beside the source or per user."""
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:
        warnings.warn(
            "Neither the installation nor the home directory is writable, so the evaluator is "
            "compiled on every run. Set NUMBA_CACHE_DIR to a writable directory.",
            stacklevel=1,
        )
        return njit(**options)(function)
