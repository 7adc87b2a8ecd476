"""Validation of output paths, so that a command fails before its work and not after it."""

from pathlib import Path
from tempfile import TemporaryFile

from sgg.data_prep.errors import InputError


def check_output_file(path: Path) -> None:
    """Raise `InputError` unless a file can be written at `path`. Creates nothing."""
    _check_writable(path, path.absolute().parent)
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory. Choose a file name.")


def check_output_directory(path: Path) -> None:
    """Raise `InputError` unless files can be written inside `path`. Creates nothing."""
    _check_writable(path, path.absolute())


def _check_writable(path: Path, directory: Path) -> None:
    try:
        path.exists()  # raises for a name that is too long
        directory = next(p for p in (directory, *directory.parents) if p.is_symlink() or p.exists())
        TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror} ({directory}). Choose another output path."
        ) from None
