"""Read the splits and tags that a dataset declares in list files, data.yaml, label files or path names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from sarprep.datasets.files import (
    GENERIC_SPLIT_WORDS,
    SPLIT_NAMES,
    SPLIT_WORDS,
    decode_lines,
    get_directory,
    get_stem,
    infer_split,
    infer_tag,
    is_prediction_path,
    open_label_file,
)
from sarprep.datasets.matching import ImageIndex
from sarprep.datasets.records import TAGS, ImageEntry, ImageLabels, Problem
from sarprep.products.listing import filter_by_suffix
from sarprep.raster.base import IMAGE_SUFFIXES
from sarprep.raster.names import split_words
from sarprep.utils.errors import UserError

LIST_SUFFIXES = (".txt", ".lst", ".list")
LIST_WORDS = {*SPLIT_WORDS, *GENERIC_SPLIT_WORDS, *TAGS, "sub", "autosplit", "ids", "files", "names"}
IMAGE_PATH = re.compile(rf".*?({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?![\w.])", re.IGNORECASE)


def _may_be_list(file: str, image_index: ImageIndex) -> bool:
    stem = get_stem(file)
    return (
        stem not in image_index
        and bool(infer_split(stem) or infer_tag(stem))
        and not is_prediction_path(get_directory(file))
    )


def find_split_lists(files: list[str], image_index: ImageIndex) -> list[str]:
    """Return the files, such as `train.txt` and `test_inshore.txt`, whose names identify them as split lists."""
    candidates = (file for file in filter_by_suffix(files, *LIST_SUFFIXES) if _may_be_list(file, image_index))
    lists = [file for file in candidates if split_words(get_stem(file).lower()) <= LIST_WORDS]
    # VOC stores the lists of its other tasks in siblings of ImageSets/Main.
    return [file for file in lists if get_directory(file).lower().endswith("main")] or lists


def _parse_reference(line: str, image_index: ImageIndex) -> str:
    """Return the image reference in `line`. The path may contain spaces, and boxes or a class may follow it."""
    if line in image_index:
        return line
    line = line.strip("\"'")
    path = IMAGE_PATH.match(line)
    candidates = [
        path[0] if path else line,
        *(part.strip("\"'") for part in re.split(r"[\s,;]+", line, maxsplit=1)[:1]),
    ]
    candidates.append(re.sub(r"\.(xml|txt|json)$", "", line, flags=re.IGNORECASE))
    return next((candidate for candidate in candidates if candidate in image_index), line)


def _is_trainval(path: str) -> bool:
    return "trainval" in path.lower()


def _infer_splits(paths: tuple[str, ...]) -> set[str]:
    """Return the splits that `paths` name. A trainval path counts only if no other path names a split."""
    splits_by_path = {path: split for path in paths if (split := infer_split(path))}
    return {split for path, split in splits_by_path.items() if not _is_trainval(path)} or set(splits_by_path.values())


class SplitDeclarations:
    def __init__(
        self, image_index: ImageIndex, split_paths: dict[str, str], requires_split_lists: bool, problems: list[Problem]
    ) -> None:
        """`split_paths` maps each directory and list file that a YAML file names to its split."""
        self._image_index, self._split_paths = image_index, split_paths
        self._requires_split_lists, self._problems = requires_split_lists, problems
        self._listed_splits: dict[str, set[str]] = defaultdict(set)
        self._tags: dict[str, str] = {}
        self._infer_cached = cache(self._infer_from_paths)

    def _get_directory_split(self, directory: str) -> str | None:
        return self._split_paths.get(directory) or (
            self._get_directory_split(get_directory(directory)) if "/" in directory else None
        )

    def _resolve_line(self, line: str, file: str, split: str | None) -> str | None:
        reference = _parse_reference(line, self._image_index)
        image = self._image_index.find(reference, file)
        if image and split and "/" not in reference.replace("\\", "/"):
            directory_split = infer_split(get_directory(image))
            # If each split directory is numbered from 0, a bare name refers to an image of the list's split.
            if (
                directory_split not in (None, split)
                and self._image_index.has_duplicate_names
                and split in map(infer_split, self._image_index.directories)
            ):
                return None
        return self._image_index.find_canonical(image) if image else None

    def _read_list(self, file: str, is_certain: bool) -> bool:
        """Read `file` and return True if it is a split list: `is_certain` is set, or a line names an image."""
        stem = get_stem(file)
        split, tag = self._split_paths.get(file) or infer_split(stem), infer_tag(stem)
        with open_label_file(self._image_index.root, file) as data:
            lines = [line for line in decode_lines(data) if line and line[0] != "#"]
        images = [self._resolve_line(line, file, None if _is_trainval(stem) else split) for line in lines]
        if not any(images) and not is_certain:
            return False
        if not lines:
            self._problems.append(Problem("split not found", file, "the list is empty"))
        if lines and not any(images) and split and not tag and self._requires_split_lists:
            example = next(iter(self._image_index.directories.values()))[0]
            raise UserError(
                f"No line of the list {file} in {self._image_index.root} matches an image: "
                f"it names {lines[0][:80]!r}, and the images have names like {example!r}. "
                "Fix the list, or remove it to get random splits."
            )
        for line, image in zip(lines, images, strict=True):
            if not image:
                self._problems.append(Problem("list line without image", file, line[:200]))
                continue
            if split and not (_is_trainval(stem) and image in self._listed_splits):
                self._listed_splits[image].add(split)
            if tag:
                self._tags[image] = tag
        return True

    def read_lists(self, split_lists: list[str], unread: Iterable[str]) -> list[str]:
        """Read `split_lists` and, for splits that lack one, the files of `unread` that name images; return those."""
        covered = {infer_split(get_stem(file)) for file in split_lists} | set(self._split_paths.values())
        others = [
            file
            for file in filter_by_suffix(list(unread), *LIST_SUFFIXES, ".csv")
            if _may_be_list(file, self._image_index) and infer_split(get_stem(file)) not in covered
        ]
        ordered = sorted([*split_lists, *others], key=lambda file: (_is_trainval(get_stem(file)), file))
        recognised = [file for file in ordered if self._read_list(file, is_certain=file in split_lists)]
        return [file for file in recognised if file not in split_lists]

    def is_listed(self, image: str) -> bool:
        return image in self._listed_splits

    def _infer_from_paths(
        self, label_files: tuple[str, ...], directories: tuple[str, ...]
    ) -> tuple[set[str], set[str], str | None]:
        """Return the YAML splits of `directories`, the splits that the paths name, and the tag."""
        path_splits = _infer_splits(label_files) or _infer_splits(directories)
        tag = next(filter(None, map(infer_tag, label_files + directories)), None)
        return set(filter(None, map(self._get_directory_split, directories))), path_splits, tag

    def get_splits_and_tag(self, image: str, versions: list[ImageLabels]) -> tuple[set[str], str | None]:
        """Return the splits that `image` is declared in, and its tag."""
        label_files = [labels.file for labels in versions if labels.is_multi_image]
        directories = [
            get_directory(file) for file in self._image_index.find_copies(image) + [labels.file for labels in versions]
        ]
        yaml_splits, path_splits, tag = self._infer_cached(tuple(label_files), tuple(directories))
        splits = (
            self._listed_splits.get(image)
            or yaml_splits
            or {labels.split for labels in versions if labels.split}
            or path_splits
        )
        return splits, self._tags.get(image) or tag


def infer_splits_from_prefixes(entries: list[ImageEntry]) -> None:
    """Set splits from file names such as `train_001`, if every file has such a name and no declared split."""
    splits = []
    for entry in entries:
        prefix = re.match("[a-z]*", get_stem(entry.file).lower())
        if entry.declared_split or not prefix or prefix[0] not in SPLIT_NAMES:
            return
        splits.append(SPLIT_NAMES[prefix[0]])
    if len(set(splits)) > 1:
        for entry, split in zip(entries, splits, strict=True):
            entry.declared_split = split
