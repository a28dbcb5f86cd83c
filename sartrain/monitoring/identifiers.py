"""Scene and detection ids, which depend on content and not on paths, and fingerprints, which detect any change."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from sarprep.products.base import Product
from sarprep.raster.archives import get_file_size, open_file, split_archive_path
from sarprep.utils.hashing import hash_bytes, hash_values
from sartrain.monitoring.prediction import Prediction

ID_DIGITS = 15
SAMPLE_BLOCK_COUNT, SAMPLE_BLOCK_BYTES = 64, 1 << 16
HEAD_BYTES = 1 << 20
TIMESTAMP = re.compile(r"(?i)20\d{6}[T_]\d{6}")
SAFE_DIRECTORY = re.compile(r"([^\\/]+\.SAFE)(?:[\\/]|$)")


def create_id(prefix: str, *values: object) -> str:
    """`prefix` is a letter, so that no spreadsheet parses the id as a number."""
    return prefix + hash_values(*values)[:ID_DIGITS]


def compute_fingerprint(paths: Iterable[str]) -> str:
    """Return a digest of the locations, sizes and modification times of those of `paths` that exist."""
    entries = []
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            # A tool may restore the modification time, but not the status change time.
            entries.append((os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hash_values(sorted(entries))


def _hash_file_sample(path: str) -> str | None:
    """Return a digest of the file, or of evenly spaced blocks of a large one. None if it cannot be read."""
    if not os.path.isfile(path):
        return None
    with suppress(OSError), open(path, "rb") as file:
        size, blocks = os.path.getsize(path), []
        for offset in range(0, size, max(size // SAMPLE_BLOCK_COUNT, SAMPLE_BLOCK_BYTES)):
            file.seek(offset)
            blocks.append(file.read(SAMPLE_BLOCK_BYTES))
        return hash_values(size, hash_bytes(b"".join(blocks)))
    return None


def compute_content_digest(paths: Iterable[str]) -> str:
    """Return a digest of sampled content, which is the same after the files are copied."""
    return hash_values(sorted(filter(None, map(_hash_file_sample, paths))))


def compute_scene_id(source: Product | np.ndarray) -> str:
    """A product whose name has a timestamp gets the same id zipped and extracted."""
    if isinstance(source, np.ndarray):
        step = max(source.size // (SAMPLE_BLOCK_COUNT * SAMPLE_BLOCK_BYTES), 1)
        return create_id("s", source.shape, hash_bytes(np.asarray(source).flat[::step].tobytes()))
    if product_names := SAFE_DIRECTORY.findall(os.path.abspath(source.path)):
        return create_id("s", product_names[-1])
    path, name = source.measurement_paths[0], os.path.basename(source.path)
    if TIMESTAMP.search(name):
        # Only the start of a compressed member is cheap to read. It has the georeference, which tells tiles apart.
        with suppress(Exception), open_file(path) as stream:  # the search reports an unreadable file
            return create_id("s", name, get_file_size(path), hash_bytes(stream.read(HEAD_BYTES)))
    file, member = split_archive_path(path)
    return create_id("s", member or name, _hash_file_sample(file))


def make_unique(ids: Iterable[str]) -> list[str]:
    """Derive a new id for each repetition of an id."""
    counts: Counter[str] = Counter()
    unique_ids = []
    for value in ids:
        unique_ids.append(create_id(value[0], value, counts[value]) if value in counts else value)
        counts[value] += 1
    return unique_ids


def compute_detection_ids(scene_id: str, prediction: Prediction) -> np.ndarray:
    """An id depends on the scene, the class and the pixel of the centre, and not on the other detections."""
    pixels = np.floor(prediction.instances.centres).astype(int).tolist()
    keys = zip(prediction.labels.tolist(), pixels, strict=True)
    return np.array(make_unique(create_id("d", scene_id, prediction.classes[label], xy) for label, xy in keys), object)
