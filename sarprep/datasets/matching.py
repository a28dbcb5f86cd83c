"""Match labels to image files when names repeat or differ from the labels' references."""

import filecmp
import os
import re
import unicodedata
from collections import Counter, defaultdict
from functools import cached_property

from sarprep.datasets.files import (
    fold_case,
    get_basename,
    get_directory,
    get_stem,
    infer_split,
    is_prediction_path,
    make_image_key,
)
from sarprep.datasets.records import ImageEntry, ImageLabels, Problem
from sarprep.products.measurements import select_measurements
from sarprep.raster.base import RAW_SUFFIXES
from sarprep.utils.errors import UserError

SAFE_MEASUREMENTS = re.compile(r"([^/]+)\.safe/measurement$", re.IGNORECASE)


def _score_proximity(label_directory: str, split: str | None, image_directory: str) -> tuple[bool, int]:
    """Return a sort key for how well `label_directory`, in `split`, corresponds to `image_directory`."""
    shared = set(fold_case(label_directory).split("/")) & set(fold_case(image_directory).split("/"))
    return split is not None and infer_split(image_directory) == split, len(shared - {""})


class ImageIndex:
    def __init__(self, root: str, images: list[str], band: int | str | None = None) -> None:
        self.root, self._band = root, band
        self.images_by_key: dict[str, list[str]] = defaultdict(list)
        self.directories: dict[str, list[str]] = defaultdict(list)
        self._same_name_images: dict[str, list[str]] = {}
        for image in images:
            self._same_name_images[image] = same_name_images = self.images_by_key[make_image_key(image)]
            same_name_images.append(image)
            self.directories[get_directory(image)].append(image)
            if image.lower().endswith(RAW_SUFFIXES):
                self.images_by_key[make_image_key(get_stem(image))].append(image)

    def __contains__(self, reference: str) -> bool:
        return make_image_key(reference) in self.images_by_key

    @cached_property
    def _directories_by_name(self) -> dict[str, list[str]]:
        directories = defaultdict(list)
        for directory in self.directories:
            directories[fold_case(get_basename(directory))].append(directory)
            if product := SAFE_MEASUREMENTS.search(directory):
                directories[fold_case(product[1])].append(directory)
        return directories

    @cached_property
    def has_duplicate_names(self) -> bool:
        """True if different images in different directories share a name, so that a bare name is ambiguous."""
        repeated = (images for images in self.images_by_key.values() if len(set(map(get_directory, images))) > 1)
        return any(not self._are_identical(images[0], images[-1]) for images in repeated)

    def _are_identical(self, first: str, second: str) -> bool:
        return filecmp.cmp(os.path.join(self.root, first), os.path.join(self.root, second), shallow=False)

    def find(self, reference: str, label_file: str) -> str | None:
        """Return the image that `reference` in `label_file` refers to, or None."""
        candidates = self.images_by_key.get(make_image_key(reference), [])
        if len(candidates) == 1 and "/" not in reference and "\\" not in reference:
            return candidates[0]
        reference_parts = fold_case(reference.replace("\\", "/")).split("/")
        if len(reference_parts) > 1 and reference_parts[-2] in self._directories_by_name and self.has_duplicate_names:
            candidates = [
                image for image in candidates if fold_case(get_basename(get_directory(image))) == reference_parts[-2]
            ]
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        split = infer_split(get_directory(label_file)) or infer_split(label_file)

        def score_candidate(image: str) -> tuple[int, ...]:
            parts, directory = fold_case(image).split("/"), get_directory(image)
            common_suffix_length = sum(
                parts[-depth:] == reference_parts[-depth:] for depth in range(1, len(reference_parts) + 1)
            )
            in_image_directory = bool({"images", "jpegimages"} & set(parts))  # as opposed to masks or previews
            proximity = _score_proximity(get_directory(label_file), split, directory)
            return (
                common_suffix_length,
                not is_prediction_path(directory),
                *proximity,
                in_image_directory,
                not parts[-1].endswith(".vrt"),
            )

        best = max(map(score_candidate, candidates))
        first, *others = (image for image in candidates if score_candidate(image) == best)
        for other in others:
            if not self._are_identical(first, other):
                raise UserError(
                    f"{os.path.join(self.root, label_file)} could refer to {first} or {other}, which differ. "
                    "Remove one, or set --source to a directory that contains only one of them."
                )
        return first

    def find_scene(self, reference: str) -> str | None:
        """Return the measurement in the directory (xView3) or .SAFE product (SARFish) named `reference`, or None."""
        name = re.sub(r"(\.safe)?(\.zip)?/?$", "", fold_case(reference)).rpartition("/")[2]
        images = [
            image for directory in self._directories_by_name.get(name, []) for image in self.directories[directory]
        ]
        candidates = select_measurements(self.root, images, self._band)
        return candidates[0] if len(candidates) == 1 else None

    def find_copies(self, image: str) -> list[str]:
        """Return the identical files with the name of `image`, itself included, unless they are in different splits."""
        same_name_images = self._same_name_images[image]
        if len(same_name_images) == 1:
            return same_name_images
        copies = [copy for copy in same_name_images if copy == image or self._are_identical(copy, image)]
        return copies if len({infer_split(get_directory(copy)) for copy in copies} - {None}) < 2 else [image]

    def find_canonical(self, image: str) -> str:
        return self.find_copies(image)[0]


def _find_spurious_pairs(matches: list[tuple[ImageLabels, str]], image_index: ImageIndex) -> set[tuple[str, str]]:
    """Return the (label source, image directory) pairs that match by coincidence: both have a closer partner.

    If `val/0.png` is deleted, `val/0.txt` must not label `train/0.png`.
    """
    pairs = {(labels.source, labels.is_multi_image, get_directory(image)) for labels, image in matches}

    def score_pair(source: str, is_multi_image: bool, directory: str) -> tuple[bool, int]:
        return _score_proximity(get_directory(source) if is_multi_image else source, infer_split(source), directory)

    closest: dict[str, tuple[bool, int]] = {}
    for source, is_multi_image, directory in pairs:
        closest[directory] = max(closest.get(directory, (False, 0)), score_pair(source, is_multi_image, directory))
    spurious = set()
    for source, is_multi_image, directory in pairs:
        proximity = score_pair(source, is_multi_image, directory)
        splits = {infer_split(source), infer_split(directory)}
        in_other_split = not is_multi_image and len(splits - {None}) == 2
        if in_other_split:
            is_spurious = proximity < closest[directory] or image_index.has_duplicate_names
        else:
            closer = (score_pair(source, is_multi_image, other) > proximity for other in image_index.directories)
            is_spurious = proximity < closest[directory] and any(closer)
        if is_spurious:
            spurious.add((source, directory))
    return spurious


def _match_by_declared_name(
    image_index: ImageIndex, orphans: list[ImageLabels], matches: list[tuple[ImageLabels, str]]
) -> tuple[list[tuple[ImageLabels, str]], list[ImageLabels]]:
    """Match label files by the image name declared inside them. Return the matches and the unmatched labels.

    The declared name is often stale, so it is used only in directories where most file names match no image.
    """
    matched_counts = Counter(labels.source for labels, _ in matches)
    orphan_counts = Counter(labels.source for labels in orphans)
    name_counts = Counter((labels.source, labels.image_names[1:]) for labels in orphans)
    matched_images = {image for _, image in matches}
    pairs, unmatched = [], []
    for labels in orphans:
        source, declared_names = labels.source, labels.image_names[1:]
        is_trusted = (
            bool(declared_names)
            and matched_counts[source] < orphan_counts[source]
            and name_counts[source, declared_names] == 1
        )
        image = image_index.find(declared_names[0], labels.file) if is_trusted else None
        if image and image not in matched_images:
            pairs.append((labels, image))
        else:
            unmatched.append(labels)
    return pairs, unmatched


def match_labels(
    image_index: ImageIndex, all_labels: list[ImageLabels], problems: list[Problem]
) -> list[tuple[ImageLabels, str]]:
    """Return (labels, image) pairs. Unmatched labels are appended to `problems`."""
    matches, orphans = [], []
    for labels in all_labels:
        image = image_index.find(labels.image_names[0], labels.file)
        if image is None and labels.is_multi_image:
            image = image_index.find_scene(labels.image_names[0])
        if image:
            matches.append((labels, image))
        else:
            orphans.append(labels)
    more_matches, unmatched = _match_by_declared_name(image_index, orphans, matches)
    matches += more_matches

    if len(image_index.directories) > 1 and (spurious := _find_spurious_pairs(matches, image_index)):
        unmatched += [labels for labels, image in matches if (labels.source, get_directory(image)) in spurious]
        matches = [
            (labels, image) for labels, image in matches if (labels.source, get_directory(image)) not in spurious
        ]
    problems += [Problem("label without image", labels.file, labels.image_names[0]) for labels in unmatched]
    return matches


def assign_image_names(entries: list[ImageEntry]) -> None:
    """Name each entry by its stem or, where stems repeat, by its path; then sort `entries` by name."""
    pending = entries
    for make_name in (get_stem, lambda file: file.rpartition(".")[0], lambda file: file):
        for entry in pending:
            entry.name = unicodedata.normalize("NFC", make_name(entry.file))
        name_counts = Counter(entry.name for entry in entries)
        pending = [entry for entry in entries if name_counts[entry.name] > 1]
    entries.sort(key=lambda entry: entry.name)
