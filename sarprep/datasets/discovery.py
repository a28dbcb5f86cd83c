"""Assemble a dataset from a directory's files: images with their labels, declared splits and tags."""

from collections import Counter, defaultdict

from sarprep.datasets.classes import unify_classes
from sarprep.datasets.declared_splits import (
    LIST_SUFFIXES,
    SplitDeclarations,
    find_split_lists,
    infer_splits_from_prefixes,
)
from sarprep.datasets.formats import FORMATS
from sarprep.datasets.label_reader import LabelFiles, read_labels
from sarprep.datasets.label_selection import LabelSelector, Matches, drop_prediction_labels
from sarprep.datasets.matching import ImageIndex, assign_image_names, match_labels
from sarprep.datasets.records import SPLITS, Dataset, ImageEntry, ImageLabels, Problem, ReadOptions
from sarprep.datasets.rotation import resolve_rotations
from sarprep.datasets.unlabelled import select_empty_images
from sarprep.datasets.yolo_config import YoloConfigIndex
from sarprep.products.listing import filter_by_suffix
from sarprep.products.measurements import filter_image_files
from sarprep.raster.base import IMAGE_SUFFIXES
from sarprep.raster.names import is_utf8
from sarprep.utils.errors import UserError


def _suggest_unpacking(files: list[str]) -> str | None:
    archives = filter_by_suffix(files, ".zip", ".tar", ".tar.gz", ".tgz", ".rar", ".7z")
    return f"Unpack {archives[0]} first." if archives else None


def _make_no_labels_error(root: str, files: list[str], label_files: LabelFiles) -> UserError:
    remedy = "Set --source to a directory that contains both images and labels."
    if unread := label_files.vector_files or list(label_files.unread):
        remedy = f"{unread[0]} was not read: {label_files.unread[unread[0]]}."
    if not label_files.vector_files:
        remedy = _suggest_unpacking(files) or remedy
    format_names = ", ".join(label_format.name for label_format in FORMATS)
    return UserError(f"Found no labels ({format_names}, gis) in {root}. {remedy}")


def _match_pixel_labels(
    image_index: ImageIndex, label_files: LabelFiles, options: ReadOptions, problems: list[Problem]
) -> Matches:
    matches = drop_prediction_labels(match_labels(image_index, label_files.labels, problems), problems)
    if not matches:
        example, image = label_files.labels[0], next(iter(image_index.directories.values()))[0]
        raise UserError(
            f"No label in {image_index.root} matches an image: {example.file} refers to {example.image_names[0]!r}, "
            f"and the images have names like {image!r}."
        )
    resolve_rotations(image_index.root, matches, options, problems)
    return matches


def _match_map_labels(
    image_index: ImageIndex, label_files: LabelFiles, options: ReadOptions, problems: list[Problem]
) -> Matches:
    """Return the labels in `label_files.vector_files`, and update `label_files.unread`."""
    from sarprep.datasets.map_labels import read_map_labels

    matches, unread = read_map_labels(label_files.vector_files, image_index, options, problems)
    for file in label_files.vector_files:
        del label_files.unread[file]
    label_files.unread.update(unread)
    return drop_prediction_labels(matches, problems)


def discover_dataset(root: str, files: list[str], options: ReadOptions) -> Dataset:
    """Read a dataset. Unrecognised input raises UserError, or is skipped and recorded in `Dataset.problems`.

    Args:
        root: The dataset directory.
        files: The files to consider, relative to `root`.
        options: Options from the user and the preset.
    """
    images = filter_image_files(files)
    if not images:
        remedy = _suggest_unpacking(files) or "Check --source."
        raise UserError(f"Found no images ({', '.join(IMAGE_SUFFIXES)}) in {root}. {remedy}")
    if non_utf8_name := next((image for image in images if not is_utf8(image)), None):
        raise UserError(
            f"The name {non_utf8_name!a} in {root} is not UTF-8. Rename it, or unpack it with its encoding."
        )
    files = sorted(set(files).difference(images))
    image_index, configs = ImageIndex(root, images, options.band), YoloConfigIndex(root, files, images)
    problems: list[Problem] = []
    split_paths = configs.collect_split_paths(problems)
    split_lists = {*find_split_lists(files, image_index), *filter_by_suffix(list(split_paths), *LIST_SUFFIXES)}
    label_files = read_labels([file for file in files if file not in split_lists], image_index, configs)
    matches: Matches = []
    if label_files.vector_files and all(labels.has_scores or not labels.objects for labels in label_files.labels):
        matches = _match_map_labels(image_index, label_files, options, problems)
    if not matches:
        if not label_files.labels:
            raise _make_no_labels_error(root, files, label_files)
        matches = _match_pixel_labels(image_index, label_files, options, problems)
    labels_by_image = defaultdict(list)
    for labels, image in matches:
        labels_by_image[image_index.find_canonical(image)].append(labels)
    selector = LabelSelector(root, labels_by_image, problems)
    selected = {image: selector.select(image, versions) for image, versions in labels_by_image.items()}

    declarations = SplitDeclarations(image_index, split_paths, options.requires_split_lists, problems)
    for file in declarations.read_lists(sorted(split_lists), label_files.unread):
        del label_files.unread[file]
    problems += [Problem("file not read", *row) for row in label_files.unread.items()] + configs.list_unused()
    empty_images = select_empty_images(
        image_index, selected, list(label_files.unread), declarations.is_listed, options, problems
    )

    entries = []
    for image, labels in (selected | {image: ImageLabels(image, (), []) for image in empty_images}).items():
        splits, tag = declarations.get_splits_and_tag(image, labels_by_image.get(image, []))
        split = max(splits, key=SPLITS.index, default=None)
        if len(splits) > 1:
            problems.append(Problem("image in several splits", image, f"kept in {split}"))
        entries.append(ImageEntry(image, labels, declared_split=split, tag=tag))
    infer_splits_from_prefixes(entries)
    assign_image_names(entries)
    formats = Counter(labels.format for labels in selected.values())
    classes = unify_classes(entries, options, problems)
    return Dataset(root, "+".join(name for name, _ in formats.most_common()), classes, entries, problems)
