"""Loading another library's weights into a detector, with a check that every tensor is matched."""

import re
from collections.abc import Collection, Iterable, Mapping

from sgg.data_prep.errors import InputError
from sgg.modeling.weight_transfer import TransferReport
from sgg.utils.logging import logger

MAX_LISTED_NAMES = 8
NO_MATCH = "(?!)"
BATCH_COUNTER = "num_batches_tracked"  # of a batch norm; no output depends on it


def format_names(names: Collection[str]) -> str:
    remaining_count = len(names) - MAX_LISTED_NAMES
    suffix = f" and {remaining_count:,} more" if remaining_count > 0 else ""
    return ", ".join(list(names)[:MAX_LISTED_NAMES]) + suffix


def check_report(
    report: TransferReport,
    source: str,
    target: str,
    hint: str,
    *,
    allow_reset: str = NO_MATCH,
    allow_unused: str = NO_MATCH,
) -> None:
    """Raise `InputError` unless every tensor of the source and of the model was matched.

    Args:
        target: The name of the architecture that `source` was loaded into.
        hint: The last sentence of the error message.
        allow_reset: A pattern for tensors of the model that the settings ask to initialise anew.
        allow_unused: A pattern for tensors of the source that a box detector has no use for.
            Matches of both patterns are logged.
    """
    reset, unused = _get_tensor_names(report.reset), _get_tensor_names(report.unused)
    problems: Mapping[str, Collection[str]] = {
        "Tensors of another shape": sorted(reset & unused),
        "Missing tensors": sorted(n for n in reset - unused if not re.search(allow_reset, n)),
        "Unexpected tensors": sorted(n for n in unused - reset if not re.search(allow_unused, n)),
    }
    if lines := [f"{title}: {format_names(names)}." for title, names in problems.items() if names]:
        raise InputError("\n".join([f"{source} is not a {target}.", *lines, hint]))
    for title, names in (("Not in the source, so initialised", reset), ("Not used", unused)):
        if names:
            modules = sorted({".".join(name.split(".")[:-1][:2]) or name for name in names})
            logger.info(f"  {title}: {len(names):,} tensors of {format_names(modules)}.")


def _get_tensor_names(names: Iterable[str]) -> set[str]:
    return {name.removeprefix("network.") for name in names if not name.endswith(BATCH_COUNTER)}
