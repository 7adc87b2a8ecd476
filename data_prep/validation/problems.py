"""Collection of dataset errors and warnings, so that they are reported together."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sgg.data_prep.errors import InputError

MAX_LISTED_PROBLEMS = 10
MAX_BAD_RECORDS = 10_000  # reading stops here: the file is probably in another format


class Problem(NamedTuple):
    kind: str  # a heading for problems that share a cause
    message: str  # the file, the record and the fix
    is_error: bool = True  # otherwise the data is usable as it is


class Problems(list[Problem]):
    def add(self, kind: str, message: str) -> None:
        self.append(Problem(kind, message))

    def warn(self, kind: str, message: str) -> None:
        self.append(Problem(kind, message, is_error=False))

    def add_record_error(self, error: InputError) -> None:
        if len(self) > MAX_BAD_RECORDS:
            raise InputError(f"Reading stopped after {MAX_BAD_RECORDS:,} problems, at {error}")
        self.add("Records that cannot be read", str(error))

    @contextmanager
    def collect_record_error(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add_record_error(error)

    @contextmanager
    def collect_file_error(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.add("Files that cannot be read", str(error))

    @property
    def errors(self) -> list[str]:
        return [problem.message for problem in self if problem.is_error]

    def log_warnings(self) -> None:
        """Log the first warnings, for a caller that does not list problems itself."""
        messages = [problem.message for problem in self if not problem.is_error]
        if (remaining_count := len(messages) - MAX_LISTED_PROBLEMS) > 0:
            messages[MAX_LISTED_PROBLEMS:] = [f"`sgg data check` lists {remaining_count:,} more."]
        for message in messages:
            logging.getLogger(__name__).warning(message)

    def raise_errors(self, list_command: str = "") -> None:
        """Raise one `InputError` with the first errors. `list_command` is a command to list all."""
        errors = self.errors
        if len(errors) > 1:
            lines = [f"{len(errors):,} problems:", *errors[:MAX_LISTED_PROBLEMS]]
            if len(errors) > MAX_LISTED_PROBLEMS:
                lines.append(f"... {list_command and f'`{list_command}` lists the rest.'}")
            raise InputError("\n  ".join(lines))
        if errors:
            raise InputError(errors[0])
