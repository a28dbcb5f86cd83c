"""Presets for public datasets: which files of a download to read, and how to split them."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sarprep.datasets.discovery import discover_dataset
from sarprep.datasets.files import get_directory, get_stem, open_label_file
from sarprep.datasets.formats import voc
from sarprep.datasets.formats.parsers import parse_xml
from sarprep.datasets.label_selection import add_outlines, add_rotated_boxes, has_rotated_hulls, is_rotated_hull
from sarprep.datasets.records import Box, Dataset, ImageEntry, ReadOptions
from sarprep.datasets.splits import (
    GroupEdges,
    SplitContext,
    assign_random_splits,
    complete_splits,
    drop_unassigned_images,
    find_all_edges,
    find_identical_edges,
)
from sarprep.datasets.tile_names import strip_roboflow_suffix
from sarprep.products.listing import filter_by_suffix, list_files
from sarprep.raster.base import IMAGE_SUFFIXES
from sarprep.utils.errors import UserError

Splitter = Callable[[list[ImageEntry], SplitContext], None]
SSDD_VARIANTS = ("BBox_SSDD", "BBox_RBox_PSeg_SSDD", "PSeg_SSDD", "RBox_SSDD")  # in order of preference
UPRIGHT_BOX_NORM = (
    1.6  # the 1-norm of a rotated box's sides along an axis gives its bounding box, the 2-norm an ellipse's
)
LSSSDD_TILE = re.compile(r"(\d+)_\d+_\d+")


def _get_official_name(file: str) -> str:
    return strip_roboflow_suffix(get_stem(file))


def _read_generic(root: str, options: ReadOptions) -> Dataset:
    return discover_dataset(root, list_files(root), options)


def _has_only_rotated_boxes(root: str, file: str) -> bool:
    with open_label_file(root, file) as data:
        return b"<rotated_bndbox" in data and b"<bndbox" not in data


def _read_ssdd(root: str, options: ReadOptions) -> Dataset:
    # Boxes, outlines and images are in sibling directories, and `root` may be any level of the release.
    directory = Path(root).resolve()
    variant_directories = [level for level in (directory, *directory.parents[:2]) if level.name in SSDD_VARIANTS]
    if variant_directories:
        root = str(variant_directories[0].parent)
        siblings = [name for name in SSDD_VARIANTS if os.path.isdir(os.path.join(root, name))]
        files = [f"{name}/{file}" for name in siblings for file in list_files(os.path.join(root, name))]
    else:
        files = list_files(root)

    def rank_variant(file: str) -> int:
        return next((rank for rank, name in enumerate(SSDD_VARIANTS) if name in file.split("/")), len(SSDD_VARIANTS))

    def select_preferred(candidates: list[str]) -> list[str]:
        """Return the `candidates` of the preferred variant, in VOC form if it has one."""
        order = {file: (rank_variant(file), "coco_style" in file) for file in candidates}
        first = min(order.values(), default=None)
        return [file for file in candidates if order[file] == first]

    images = filter_by_suffix(files, *IMAGE_SUFFIXES)
    labels = select_preferred(filter_by_suffix(files, ".xml", ".json"))
    others = select_preferred(filter_by_suffix(files, ".txt", ".csv", ".yaml", ".yml", ".names", ".labels"))
    if labels and (
        rank_variant(labels[0]) == SSDD_VARIANTS.index("RBox_SSDD") or _has_only_rotated_boxes(root, labels[0])
    ):
        raise UserError(
            f"{root} contains only SSDD's rotated boxes, whose upright hulls are larger than the ships' boxes. "
            "Put BBox_SSDD beside RBox_SSDD, or omit --dataset to use the hulls."
        )
    # Annotations_train and similar directories duplicate Annotations.
    labels = [file for file in labels if get_directory(file).endswith("Annotations")] or labels
    dataset = discover_dataset(root, select_preferred(images) + labels + others, options)
    if unnumbered := [entry.file for entry in dataset.entries if not _get_official_name(entry.file)[-1:].isdecimal()]:
        raise UserError(
            f"SSDD is split by its images' numbers, and {unnumbered[0]} in {root} has none. "
            "Remove it, or omit --dataset."
        )
    if 2 * sum(has_rotated_hulls(entry.labels) for entry in dataset.entries) > len(dataset.entries):
        dataset.notes.append("The boxes are the hulls of rotated ones, and larger than the official boxes.")
    for variant, merge_labels in (("PSeg_SSDD", add_outlines), ("RBox_SSDD", add_rotated_boxes)):
        variant_files = {
            get_stem(file): file
            for file in filter_by_suffix(files, ".xml")
            if rank_variant(file) == SSDD_VARIANTS.index(variant)
        }
        for entry in dataset.entries:
            if entry.name in variant_files:
                with open_label_file(dataset.root, variant_files[entry.name]) as data:
                    merge_labels(entry.labels, voc.parse_labels(parse_xml(data), variant_files[entry.name]))
    return dataset


def _read_lsssdd(root: str, options: ReadOptions) -> Dataset:
    def is_tile_file(file: str) -> bool:
        """Return True for VV tiles and their label and list files, and False for whole scenes."""
        if LSSSDD_TILE.fullmatch(name := _get_official_name(file)):
            return "_VH" not in file
        return not name.isdecimal() and not file.lower().endswith(IMAGE_SUFFIXES)

    return discover_dataset(root, list(filter(is_tile_file, list_files(root))), options)


def _estimate_upright_box(ring: Sequence[float]) -> Box:
    """Return the upright box that an annotator would draw around the ship in the rotated box `ring`.

    A ship does not reach the corners of its rotated box, so the bounding box of `ring` is too large. On SSDD, which has
    both kinds of label, its median IoU with the upright label is 0.74, and that of this estimate is 0.88.
    """
    corners = np.reshape(ring, (4, 2))
    half_size = np.linalg.norm(corners[[1, 3]] - corners[0], UPRIGHT_BOX_NORM, axis=0) / 2
    x0, y0, x1, y1 = (corners.mean(axis=0) + np.outer([-1, 1], half_size)).round(2).ravel().tolist()
    return x0, y0, x1, y1


def _read_rsdd(root: str, options: ReadOptions) -> Dataset:
    dataset = _read_generic(root, options)
    for labels in (entry.labels for entry in dataset.entries if not entry.labels.is_normalized):
        labels.objects = [
            annotation._replace(box=_estimate_upright_box(annotation.outline[0]), area=None)
            if is_rotated_hull(annotation)
            else annotation
            for annotation in labels.objects
        ]
    return dataset


def _read_dssdd(root: str, options: ReadOptions) -> Dataset:
    """Read one image per chip, the TIFF if there is one, with its HorizontalBox and RotatableBox labels."""
    files = list_files(root)
    if any("originalTIF" in file.split("/") for file in files):
        files = [file for file in files if "PNGImages" not in file.split("/")]
    rotated_files = {file for file in files if "RotatableBox" in file.split("/")}
    upright_files = {file for file in files if "HorizontalBox" in file.split("/")}
    if not (rotated_files and upright_files):
        return discover_dataset(root, files, options)
    # Read separately, so that the upright boxes are always HorizontalBox's, whichever file has more objects.
    dataset = discover_dataset(root, [file for file in files if file not in rotated_files], options)
    rotated = discover_dataset(
        root, [file for file in files if file not in upright_files], replace(options, unlabelled="skip")
    )
    rotated_labels = {entry.file: entry.labels for entry in rotated.entries}
    for entry in dataset.entries:
        if entry.file in rotated_labels:
            add_rotated_boxes(entry.labels, rotated_labels[entry.file])
    return dataset


def _split_ssdd(entries: list[ImageEntry], context: SplitContext) -> None:
    for entry in entries:
        entry.split = {"1": "test", "9": "test", "8": "val"}.get(_get_official_name(entry.file)[-1], "train")


def _find_hrsid_edges(entries: list[ImageEntry], context: SplitContext) -> GroupEdges:
    """Return grouping edges for HRSID, where every name starts with its scene, even without coordinates."""
    identical, scenes, overlaps, _ = find_all_edges(entries, context)
    return [identical, scenes + [(entry.name.partition("_")[0], entry.name) for entry in entries], overlaps]


def _split_hrsid(entries: list[ImageEntry], context: SplitContext) -> None:
    complete_splits(entries, context, _find_hrsid_edges)


def _split_hrsid_at_random(entries: list[ImageEntry], context: SplitContext) -> None:
    counts = {"test": len(entries) * 561 / 5604, "val": len(entries) * 505 / 5604}
    assign_random_splits(entries, counts, context, find_identical_edges)


def _split_lsssdd(entries: list[ImageEntry], context: SplitContext) -> None:
    for entry in entries:
        entry.split = "test" if int(_get_official_name(entry.file).partition("_")[0]) > 10 else "train"
    pool = [entry for entry in entries if entry.split == "train"]
    assign_random_splits(pool, {"val": len(pool) / 6}, context, find_identical_edges)


def _require_targets(dataset: Dataset) -> None:
    """Raise UserError if the label files mark every object as one to ignore."""
    roles = {annotation.role for entry in dataset.entries for annotation in entry.labels.objects}
    if roles and roles <= {"crowd", "difficult"}:
        flags = " or ".join(sorted("iscrowd" if role == "crowd" else role for role in roles))
        raise UserError(
            f"Every object in {dataset.root} is marked {flags}, so all are ignored and there are no boxes to train on. "
            f"Set {flags} to 0 for ordinary objects."
        )


@dataclass(frozen=True)
class Preset:
    url: str = ""
    reader: Callable[[str, ReadOptions], Dataset] = _read_generic
    split: Splitter = complete_splits
    paper_split: Splitter | None = None  # if the BDAM paper's split differs
    official_counts: tuple[int, int | None] | None = None  # image and box counts of the official release
    default_class: str | None = None
    overrides_splits: bool = False  # ignores the declared splits
    is_mostly_empty: bool = False
    may_overlap: bool = True  # False if the tiles were cut without overlap

    def assign_splits(self, entries: list[ImageEntry], context: SplitContext, scheme: str) -> None:
        """Set the `split` of `entries`. `scheme` is "official" or "paper"."""
        splitter = self.paper_split if scheme == "paper" and self.paper_split else self.split
        splitter(entries, context)

    def read(self, root: str, options: ReadOptions) -> Dataset:
        options = replace(
            options,
            default_class=self.default_class,
            requires_split_lists=not self.overrides_splits,
            is_mostly_empty=self.is_mostly_empty,
        )
        if root.lower().endswith(".gpkg") and os.path.isfile(root):
            from sarprep.datasets.verdicts import read_verdict_dataset

            return read_verdict_dataset(root, options)
        dataset = self.reader(root, options)
        _require_targets(dataset)
        if not self.overrides_splits:
            drop_unassigned_images(dataset)
        if self.official_counts:
            images, boxes = self.official_counts
            image_count, box_count = len(dataset.entries), sum(len(entry.labels.objects) for entry in dataset.entries)
            if image_count != images or boxes not in (None, box_count):
                official = f"{images:,} images" + (f" and {boxes:,} boxes" if boxes else "")
                dataset.notes.append(
                    f"This copy has {image_count:,} images and {box_count:,} boxes, and the official release "
                    f"{official}: metrics are not comparable with published results."
                )
        return dataset


PRESETS = {
    "ssdd": Preset(
        "https://github.com/TianwenZhang0825/Official-SSDD",
        _read_ssdd,
        _split_ssdd,
        official_counts=(1160, 2587),
        default_class="ship",
        overrides_splits=True,
    ),
    "hrsid": Preset(
        "https://github.com/chaozhong2010/HRSID",
        split=_split_hrsid,
        paper_split=_split_hrsid_at_random,
        official_counts=(5604, None),
        default_class="ship",
    ),
    "lsssdd": Preset(
        "https://github.com/TianwenZhang0825/LS-SSDD-v1.0-OPEN",
        _read_lsssdd,
        _split_lsssdd,
        official_counts=(9000, 6015),
        default_class="ship",
        overrides_splits=True,
        is_mostly_empty=True,
        may_overlap=False,
    ),
    "rsdd": Preset(
        "https://github.com/makabakasu/RSDD-SAR-OPEN", _read_rsdd, official_counts=(7000, 10_263), default_class="ship"
    ),
    "dssdd": Preset(
        "https://github.com/liyiniiecas/A_Dual-polarimetric_SAR_Ship_Detection_Dataset",
        _read_dssdd,
        official_counts=(1236, 3540),
        default_class="ship",
    ),
    "sardet100k": Preset("https://github.com/zcablii/SARDet_100K", official_counts=(116_598, None)),
    "demo": Preset(),
}


def get_default_source(name: str) -> str:
    directory = os.path.join(os.environ.get("SAR_DATA") or "data", name)
    if not os.path.isdir(directory):
        raise UserError(
            f"There is no directory {directory}. Download {name} from {PRESETS[name].url} and unpack it there, "
            f"or pass its directory as --source, or set SAR_DATA to the directory that contains {name}/."
        )
    return directory
