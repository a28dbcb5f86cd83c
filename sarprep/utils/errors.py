"""Errors that the user can correct. Their messages name the file, the value and the remedy."""

from collections.abc import Collection


class UserError(Exception):
    """An invalid input or option. The commands print its message without a traceback."""


class ImageError(UserError):
    """A source image cannot be read."""


class DamagedCacheError(UserError):
    """A file of a cache is missing or differs from what was written."""

    def __init__(self, url: str, file: str, reason: str, remedy: str | None = None) -> None:
        super().__init__(url, file, reason, remedy)
        self.url, self.file, self.reason = url, file, reason
        self.remedy = remedy or f"Run `sarprep verify` on it to find all damage, then `sarprep build --cache {url}`."

    def __str__(self) -> str:
        return f"The cache {self.url} is damaged: {self.file} {self.reason}. {self.remedy}"


def require_choice(parameter: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"Unknown {parameter} {value!r}. Choose from: {', '.join(choices)}.")
