"""Parsing the names of bands and files."""

import os
import re

POLARISATIONS = ("VV", "HH", "VH", "HV")  # co-polarised first, as in the public training sets
WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Covariance products write each polarisation twice: HHHH.
POLARISATION_PATTERN = re.compile(r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))((?i:[HV]{2}))\1?(?![A-Za-z])")


def split_words(name: str) -> set[str]:
    """Return the lower-case words of a name such as `localIncidenceAngle` or `Sigma0_VV_db`."""
    return {word.lower() for word in WORD_PATTERN.findall(name)}


def find_polarisations(name: str) -> list[str]:
    """Return every match of two of the letters H and V in `name`, in upper case and with repeats."""
    return [match.upper() for match in POLARISATION_PATTERN.findall(name)]


def parse_polarisation(name: str) -> str | None:
    """Return the polarisation that `name` states, or None if it states none or several.

    A name may list its product's polarisations and then repeat its own, as `IW_VV+VH_VH_(Raw)` does.
    """
    polarisations = find_polarisations(name)
    if len(set(polarisations)) > 1:
        polarisations = [polarisation for polarisation in polarisations if polarisations.count(polarisation) > 1]
    return polarisations[0] if len(set(polarisations)) == 1 else None


def parse_path_polarisation(path: str) -> str | None:
    """Return the polarisation in the file's name or, failing that, in the nearest directory's name that has one."""
    return next(filter(None, map(parse_polarisation, reversed(path.split(os.sep)))), None)


def remove_polarisation(name: str) -> str:
    return POLARISATION_PATTERN.sub("", name)


def replace_path_polarisation(path: str, replacement: str) -> str:
    """Return `path` with `replacement` for the polarisations in each of its components that states one."""
    parts = path.split(os.sep)
    return os.sep.join(
        POLARISATION_PATTERN.sub(replacement, part) if parse_polarisation(part) else part for part in parts
    )


def get_polarisation_rank(polarisation: str | None) -> int:
    """Return a sort key that puts co-polarised bands first, and bands without a polarisation last."""
    return POLARISATIONS.index(polarisation) if polarisation in POLARISATIONS else len(POLARISATIONS)


def is_utf8(name: str) -> bool:
    """Return False if `name` has surrogates, as names in a legacy encoding from a Windows zip file do."""
    return name.isascii() or not re.search("[\ud800-\udfff]", name)
