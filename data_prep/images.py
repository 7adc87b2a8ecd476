"""Image decoding. Ink files are rasterised."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import open_bytes
from sgg.data_prep.graph import AS_DISPLAYED, View
from sgg.data_prep.ink import is_ink_name, read_single_drawing

EXTENSIONS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jfif")
LARGE_PIXEL_COUNT = 50_000_000  # `require_images` reads the header of larger images
CHANNEL_SHAPES = ((), (1,), (3,), (4,))
ImageLike = str | PathLike[str] | Image.Image | np.ndarray


def is_image_name(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    if is_ink_name(path.name):
        yield read_single_drawing(path).render()
        return
    try:
        with open_bytes(path) as file, Image.open(file) as image:
            yield image
    except FileNotFoundError:
        raise InputError(
            f"The image {path} does not exist. Restore it, or import the dataset again with "
            "--images."
        ) from None
    except UnidentifiedImageError:
        raise InputError(
            f"The image {path} cannot be read: it is damaged, or in a format such as HEIC or RAW. "
            "Save it as JPEG or PNG."
        ) from None
    except Image.DecompressionBombError:
        raise InputError(f"The image {path} has over 178 megapixels. Scale it down.") from None
    except (OSError, EOFError, SyntaxError, ValueError) as error:
        raise InputError(f"The image {path} cannot be read: {error}. Replace it.") from None


def _get_displayed_size(image: Image.Image) -> tuple[int, int]:
    is_rotated = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if is_rotated else image.size


def _requires_raw_pixels(image: Image.Image, size: tuple[int, int] | None) -> bool:
    """Return whether `size` matches only the unrotated image, by aspect: it may be rescaled."""
    if size is None or _get_displayed_size(image) == image.size:
        return False
    return (size[0] - size[1]) * (image.width - image.height) > 0


def read_image_size(path: Path, *, raw_pixels: bool = False) -> tuple[int, int]:
    """Return the width and height from the file header."""
    with _open_image(path) as image:
        return image.size if raw_pixels else _get_displayed_size(image)


def verify_image(path: Path, stated_size: tuple[int, int], raw_pixels: bool) -> tuple[int, int]:
    """Decode the entire file, and return the size at which `read_image` would return it."""
    with _open_image(path) as image:
        raw = raw_pixels or _requires_raw_pixels(image, stated_size)
        size = image.size if raw else _get_displayed_size(image)
        image.draft("L", (1, 1))  # a JPEG decodes far faster at an eighth of its size
        image.load()
        return size


def read_image(
    path: Path, stated_size: tuple[int, int] | None = None, view: View = AS_DISPLAYED
) -> Image.Image:
    """Decode `path` as RGB, and apply the crop and flip of `view`.

    The EXIF orientation is applied, unless `view.raw_pixels` is set or the annotated width and
    height, `stated_size`, match only the unrotated image.
    """
    with _open_image(path) as image:
        stated_size = view.stated_size or stated_size
        if not (view.raw_pixels or _requires_raw_pixels(image, stated_size)):
            ImageOps.exif_transpose(image, in_place=True)
        if view.window:
            image = image.crop(tuple(np.multiply(view.window, image.size * 2).tolist()))
        if view.flipped:
            image = ImageOps.mirror(image)
        image.load()
        return _as_rgb(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # 16-bit or float greyscale, which `convert` would clip
        levels = np.asarray(image)
        level_count = 65536 if image.mode.startswith("I;") or levels.max() > 255 else 256
        scale = 255 if image.mode == "F" and levels.max() <= 1 else 256 / level_count
        image = Image.fromarray((levels * scale).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_rgb_image(source: ImageLike) -> Image.Image:
    """Convert a path, PIL image, array or tensor to RGB, applying any EXIF orientation."""
    if isinstance(source, str | PathLike):
        if not Path(source).is_file():
            raise InputError(f"There is no file {source}. Pass an image, or a list of images.")
        return read_image(Path(source))
    if isinstance(source, Image.Image):
        return _as_rgb(ImageOps.exif_transpose(source))
    if hasattr(source, "is_floating_point"):
        tensor: Any = source
        source = (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu()
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:  # channels first
        array = array.transpose(1, 2, 0)
    if array.dtype.kind == "f" and array.size and array.min() >= 0 and array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if (
        array.dtype != np.uint8
        or not array.size
        or array.ndim < 2
        or array.shape[2:] not in CHANNEL_SHAPES
    ):
        raise InputError(
            f"Invalid image: dtype {array.dtype}, shape {list(array.shape)}. Expected a "
            "path, a PIL image, or RGB [height, width, 3] as uint8 or as floats from 0 to 1."
        )
    return _as_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


class ResizeLimits(NamedTuple):
    """The size of a network's input: the largest within both limits.

    Attributes:
        multiple: Of each side, for the rounding "nearest".
        rounding: "half-up" is detectron2's rule. "floor" is DETR's and maskrcnn-benchmark's, which
            round the short side, and truncate the long side that follows from it.
    """

    short_side: int = 600
    long_side: int = 1000
    multiple: int = 1
    rounding: Literal["nearest", "half-up", "floor"] = "nearest"

    def compute_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the width and height that an image of `size` is resized to."""
        short, long = sorted(size)
        scale = min(self.short_side / short, self.long_side / long)
        if self.rounding == "floor":
            new_short = max(1, round(min(self.short_side, self.long_side * short / long)))
            width, height = (new_short * length // short for length in size)
        elif self.rounding == "half-up":
            width, height = (max(1, int(length * scale + 0.5)) for length in size)
        else:
            multiple = self.multiple
            width, height = (max(1, round(n * scale / multiple)) * multiple for n in size)
        return width, height


def resize_image(image: Image.Image, limits: ResizeLimits) -> Image.Image:
    return image.resize(limits.compute_size(image.size), Image.Resampling.BILINEAR)


def require_images(split: Split, context: str) -> None:
    """Raise `InputError` if an image file of `split` is missing, empty or too large to decode."""
    missing = [
        path or f"image {id} (none was found)"
        for id, path in zip(split.ids, split.image_paths, strict=True)
        if not (path and Path(path).is_file() and Path(path).stat().st_size)
    ]
    if missing:
        listing = "".join(f"\n  {name}" for name in missing[:5]) + (
            "\n  ..." if len(missing) > 5 else ""
        )
        raise InputError(
            f"{context}: {len(missing):,} of {len(split):,} images are missing or empty:{listing}\n"
            "Restore them, or import the dataset again with --images."
        )
    for index in np.flatnonzero(split.sizes.prod(1) > LARGE_PIXEL_COUNT):
        read_image_size(Path(split.image_paths[index]))
