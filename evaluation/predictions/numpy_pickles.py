"""Replacements for the globals that pickled NumPy values import, for numeric data only.

NumPy's own constructors accept object dtypes, whose items are pointers, so a file never calls them.
"""

import re
from typing import Any, Self

import numpy as np

MODULES = [
    f"numpy.{core}.{module}"
    for core in ("core", "_core")
    for module in ("multiarray", "_multiarray_umath")
]


class UnsupportedDtypeError(Exception):
    """Its argument is the type code of a dtype that is not boolean, integer or float."""


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biuf]\d+", code):
            raise UnsupportedDtypeError(code)
        self.code = code
        self.byte_order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def to_numpy(self) -> np.dtype:
        return np.dtype(self.code).newbyteorder(self.byte_order)


class _Array(np.ndarray):
    def __new__(cls, *_: object) -> Self:
        return super().__new__(cls, 0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype, is_fortran, data = state
        super().__setstate__((1, shape, _Dtype.to_numpy(dtype), is_fortran, data))


def _decode_scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, _Dtype.to_numpy(dtype)).item()


def _create_empty_bytes() -> bytes:
    """Pickle protocol 2 stores the data of an empty array as the call `bytes()`."""
    return b""


SAFE_GLOBALS: list[tuple[Any, str]] = [
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    (_create_empty_bytes, "builtins.bytes"),
    *((_Array, f"{module}._reconstruct") for module in MODULES),
    *((_decode_scalar, f"{module}.scalar") for module in MODULES),
]
