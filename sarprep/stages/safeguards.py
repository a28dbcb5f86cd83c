"""Checks against data loss in an existing cache, whose pixels may be the only remaining copy."""

import logging
from collections import defaultdict
from collections.abc import Mapping

from sarprep.datasets.records import Dataset
from sarprep.store.manifest import Source
from sarprep.store.tables import iterate_rows
from sarprep.store.writer import Writer
from sarprep.utils.errors import UserError

logger = logging.getLogger(__name__)

MAX_EMPTIED_FRACTION = 0.1
MAX_EMPTIED_COUNT = 2  # always allowed, unless that is most of the cache


def read_previous_digests(writer: Writer) -> dict[str, str]:
    """Return the content digest of each of the previous version's image files."""
    table = writer.read_previous_table("files")
    return dict(iterate_rows(table, "file", "digest")) if table else {}


def is_other_dataset(writer: Writer, source: Source, dataset: Dataset, digests: Mapping[str, str]) -> bool:
    """Return True if two of these differ from the cache's: the source path, most image contents, all class names.

    Any one may change in the same dataset. File names are no evidence: many datasets count from 000001.
    """
    if not (previous := writer.previous):
        return False
    previous_digests = set(read_previous_digests(writer).values())
    has_other_images = 2 * len(previous_digests.intersection(digests.values())) < max(len(previous_digests), 1)
    has_other_classes = set(previous.classes).isdisjoint(dataset.classes)
    return (previous.source.folder != source.folder) + has_other_images + has_other_classes >= 2


def _match_files(previous_digests: Mapping[str, str | None], digests: Mapping[str, str]) -> dict[str, str]:
    """Map previous files one to one to current files: unchanged files first, then renamed ones, then edited ones."""
    matches = {file: file for file, digest in digests.items() if previous_digests.get(file) == digest}
    unmatched_by_digest: dict[str | None, list[str]] = defaultdict(list)
    for file in sorted(digests.keys() - matches.keys()):
        unmatched_by_digest[digests[file]].append(file)
    for file, digest in previous_digests.items():
        if file not in matches and unmatched_by_digest[digest]:
            matches[file] = unmatched_by_digest[digest].pop()
    unmatched = digests.keys() - set(matches.values())
    return {file: file for file in unmatched if file in previous_digests} | matches


def check_no_loss(writer: Writer, dataset: Dataset, digests: Mapping[str, str]) -> None:
    """Raise `UserError` if `dataset` lacks an image file of the cache, or many have lost all their objects."""
    images, boxes = writer.read_previous_table("images"), writer.read_previous_table("boxes")
    if not images:
        return
    image_files, previous_digests = images["file"].to_pylist(), read_previous_digests(writer)
    previous_files = dict.fromkeys(image_files)
    matches = _match_files({file: previous_digests.get(file) for file in previous_files}, digests)

    def describe_files(files: set[str]) -> str:
        return f"{len(files):,} of the {len(previous_files):,} images in {writer.location.url}, such as {min(files)},"

    if missing_files := previous_files.keys() - matches.keys():
        raise UserError(
            f"{describe_files(missing_files)} are missing from {dataset.root}, or are left out because they have no "
            "labels. Restore them, or pass --prune to remove them from the cache."
        )
    labelled_files = {entry.file for entry in dataset.entries if entry.labels.objects}
    previously_labelled = {image_files[index] for index in boxes["image"].to_pylist()} if boxes else set()
    if emptied_files := {file for file in previously_labelled if matches[file] not in labelled_files}:
        message, fraction = (
            f"{describe_files(emptied_files)} have lost all their objects.",
            len(emptied_files) / len(previous_files),
        )
        if fraction > 0.5 or (fraction >= MAX_EMPTIED_FRACTION and len(emptied_files) > MAX_EMPTIED_COUNT):
            raise UserError(f"{message} Restore their labels, or pass --prune to store them as empty images.")
        logger.warning("%s They are stored as empty images.", message)
