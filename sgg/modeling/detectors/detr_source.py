"""Reading a DETR from transformers, with the input normalisation that it was trained on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sgg.data_prep.errors import InputError
from sgg.modeling.detectors.class_rows import find_source_rows, get_trained_classes, match_classes
from sgg.modeling.detectors.source_weights import check_report
from sgg.modeling.weight_transfer import TransferReport
from sgg.structures.images import IMAGENET_STATISTICS

IDENTITY = ([0.0] * 3, [1.0] * 3)
# The model types whose image processor, RTDetrImageProcessor, has do_normalize=False by default.
UNNORMALISED_TYPES = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2")


@contextmanager
def _suppress_transformers_logging() -> Iterator[None]:
    from transformers import logging

    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()


@_suppress_transformers_logging()
def load_network(source: str, dropout: float) -> Any:
    """Load every tensor of a hub model or a directory, or raise `InputError`."""
    import transformers  # the import takes seconds, and a run without images does not need it

    try:
        network, info = transformers.AutoModelForObjectDetection.from_pretrained(
            source,
            use_safetensors=True,
            trust_remote_code=False,
            dropout=dropout,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are rejected below, by name
        )
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot load the DETR {source!r}: {str(error).splitlines()[0]}\nThe first use "
            "downloads it. Set detr.source to another model, or to a directory."
        ) from None
    mismatched = [name for name, *_ in info["mismatched_keys"]]
    check_report(
        TransferReport(
            reset=[*info["missing_keys"], *mismatched],
            unused=[*info["unexpected_keys"], *mismatched],
        ),
        source,
        f"{type(network).__name__} for its config.json",
        "Set detr.source to an object detector that was saved with save_pretrained.",
    )
    statistics = _read_pixel_statistics(source, network.config.model_type)
    if statistics != IMAGENET_STATISTICS:
        network.config.pixel_statistics = list(statistics)
    return network


def _read_pixel_statistics(source: str, model_type: str) -> tuple[list[float], ...]:
    import transformers

    try:
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(source)[0]
    except OSError:  # the source has no preprocessor_config.json
        processor = {}
    if not processor.get("do_normalize", model_type not in UNNORMALISED_TYPES):
        return IDENTITY
    return tuple(
        np.broadcast_to(processor.get(key, default), 3).astype(float).tolist()
        for key, default in zip(("image_mean", "image_std"), IMAGENET_STATISTICS, strict=True)
    )


def get_pixel_statistics(config: Any) -> Sequence[Sequence[float]]:
    """Return the mean and the standard deviation that a stored `architecture` asks for."""
    default = IMAGENET_STATISTICS if getattr(config, "normalised_pixels", True) else IDENTITY
    return getattr(config, "pixel_statistics", default)


def match_labels(names: Sequence[str], source: str, config: Any) -> list[int | None]:
    """Return the classifier row of each of the dataset's `names`, by the config's `id2label`."""
    if any(name != f"LABEL_{row}" for row, name in config.id2label.items()):
        return find_source_rows(names, get_trained_classes(config.id2label))
    hint = "Write their names in id2label of its config.json."
    return match_classes(names, source, config.num_labels, {}, hint=hint)
