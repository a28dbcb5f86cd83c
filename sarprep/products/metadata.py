"""What a product states besides its pixels."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

# A Sentinel-1 product's name, which processing tools keep in the names of their outputs.
SENTINEL_1_NAME = re.compile(r"(?i)(?:^|[\\/_])s1[a-z][_-](?P<mode>iw|ew|wv|s\d)[^\\/]*?(?P<time>\d{8}t\d{6})")
TIME_TAGS = (
    *("ACQUISITION_START_TIME", "PRODUCT_START_TIME", "ACQUISITION_DATETIME"),
    *("ZERO_DOPPLER_START_TIME", "ACQUISITION_START_UTC"),
)


class ProductMetadata(NamedTuple):
    start_time: datetime | None = None  # in UTC
    has_time_of_day: bool = True  # False if `start_time` is only a date
    is_sentinel_1: bool = False
    mode: str = ""  # Sentinel-1's acquisition mode, such as "IW", if it is known
    has_bursts: bool = False  # the image is a stack of overlapping TOPS bursts
    tie_points: np.ndarray | None = None  # (n, 4) column, row, longitude and latitude


def parse_utc_time(text: str) -> datetime | None:
    """Parse ISO 8601 text, taking a time without a zone as UTC. Return None for any other text."""
    with suppress(ValueError):
        time = datetime.fromisoformat(text.strip().upper())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    return None


def parse_common_metadata(path: str, tags: Mapping[str, str]) -> ProductMetadata:
    """Return what the GDAL `tags` of any image state, and what a Sentinel-1 name in `path` does."""
    description = tags.get("TIFFTAG_IMAGEDESCRIPTION", "") + tags.get("IMAGE_DESCRIPTION", "")
    names = [*SENTINEL_1_NAME.finditer(description), *SENTINEL_1_NAME.finditer(path)][::-1]
    times = [*(tags[tag] for tag in TIME_TAGS if tag in tags), *(name["time"] for name in names)]
    return ProductMetadata(
        start_time=next(filter(None, map(parse_utc_time, times)), None),
        is_sentinel_1=bool(names or re.search("Sentinel-1|^S1[A-Z]_", tags.get("PLATFORM", "") + description)),
        mode=names[0]["mode"].upper() if names else "",
        has_bursts=bool(re.match(r"Sentinel-1\w* [IE]W SLC", description)),
    )
