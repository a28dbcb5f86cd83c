"""Select and merge labels when several files label one image."""

import itertools
import math
from collections import Counter, defaultdict
from statistics import fmean

from sarprep.datasets.files import infer_split, infer_tag, is_prediction_path
from sarprep.datasets.formats import FORMATS
from sarprep.datasets.records import Annotation, ImageLabels, Problem, compute_bounding_box
from sarprep.utils.errors import UserError

Matches = list[tuple[ImageLabels, str]]


def drop_prediction_labels(matches: Matches, problems: list[Problem]) -> Matches:
    """Drop detector outputs from `matches`, unless they are the only labels of their images."""
    scored_counts = Counter(labels.source for labels, _ in matches if labels.has_scores)
    labelled_counts = Counter(labels.source for labels, _ in matches if labels.objects)
    scored_sources = {source for source, count in scored_counts.items() if 2 * count > labelled_counts[source]}
    sources = {labels.source for labels, _ in matches}
    prediction_sources = {source for source in sources if is_prediction_path(source)}
    if not scored_counts and not prediction_sources:
        return matches
    detector_sources = scored_sources | prediction_sources
    annotated_images = {image for labels, image in matches if labels.source not in detector_sources}
    dropped = {labels.source for labels, image in matches if image in annotated_images} & detector_sources
    if annotated_images:
        dropped |= prediction_sources & scored_sources
    problems += [Problem("detector's output", source or ".", "left out") for source in sorted(dropped)]
    kept = sorted(scored_counts.keys() - dropped)
    problems += [Problem("scores ignored", source or ".", "read as labels") for source in kept]
    return [(labels, image) for labels, image in matches if labels.source not in dropped]


def is_rotated_hull(annotation: Annotation) -> bool:
    return any(
        len(ring) == 8 and len(set(ring[::2])) > 2 and annotation.box == compute_bounding_box(ring)
        for ring in annotation.outline
    )


def has_rotated_hulls(labels: ImageLabels) -> bool:
    """Return True if the boxes are bounding boxes of rotated boxes, and so larger than the objects."""
    return any(map(is_rotated_hull, labels.objects))


def _match_nearest(objects: list[Annotation], others: list[Annotation]) -> dict[int, Annotation]:
    """Map each index of `objects` to the nearest annotation of `others`, greedily and one to one."""
    pairs = itertools.product(range(len(objects)), range(len(others)))
    partners: dict[int, int] = {}
    matched_indices = set()
    for index, other in sorted(pairs, key=lambda pair: math.dist(objects[pair[0]].box, others[pair[1]].box)):
        if index not in partners and other not in matched_indices:
            partners[index] = other
            matched_indices.add(other)
    return {index: others[other] for index, other in partners.items()}


def add_outlines(labels: ImageLabels, other: ImageLabels) -> None:
    """Copy to each box the nearest outline of `other`, if both have the same object count."""
    objects = labels.objects
    if (
        len(other.objects) != len(objects)
        or other.is_normalized != labels.is_normalized
        or any(annotation.outline for annotation in objects)
    ):
        return
    polygons = [annotation for annotation in other.objects if annotation.outline]
    for index, partner in _match_nearest(objects, polygons).items():
        objects[index] = objects[index]._replace(outline=partner.outline)


def add_rotated_boxes(labels: ImageLabels, other: ImageLabels) -> None:
    """Copy to each box the nearest rotated box of `other`, if its centre is inside the box."""
    objects = labels.objects
    if other.is_normalized != labels.is_normalized or any(
        [len(ring) for ring in annotation.outline] != [8] for annotation in other.objects
    ):
        return
    for index, partner in _match_nearest(objects, other.objects).items():
        (x0, y0, x1, y1), ring = objects[index].box, partner.outline[0]
        if x0 <= fmean(ring[::2]) <= x1 and y0 <= fmean(ring[1::2]) <= y1:
            objects[index] = objects[index]._replace(corners=ring)


def _rank_source(labels: ImageLabels) -> tuple[bool, bool]:
    """Return a sort key: a per-split file, then an all-images file, then an inshore or offshore subset."""
    return infer_tag(labels.source) is None, infer_split(labels.source) is not None


def _sort_boxes(labels: ImageLabels) -> list[tuple[str, tuple[float, ...]]]:
    return sorted((annotation.name, annotation.box) for annotation in labels.objects)


class LabelSelector:
    def __init__(self, root: str, labels_by_image: dict[str, list[ImageLabels]], problems: list[Problem]) -> None:
        self._root, self._problems = root, problems
        image_counts = Counter(
            kind for versions in labels_by_image.values() for kind in {labels.format for labels in versions}
        )
        self._preference = {kind.name: (image_counts[kind.name], -index) for index, kind in enumerate(FORMATS)}
        self._reported_sources: set[tuple[str, str]] = set()

    def select(self, image: str, versions: list[ImageLabels]) -> ImageLabels:
        """Return the version with the most objects, so that no object becomes background; prefer upright boxes."""
        if len(versions) == 1:
            return versions[0]
        versions_by_kind = defaultdict(list)
        for labels in sorted(versions, key=_rank_source, reverse=True):
            has_outlines = any(annotation.outline for annotation in labels.objects)
            versions_by_kind[labels.format, has_rotated_hulls(labels), has_outlines].append(labels)

        def rank_kind(kind: tuple[str, bool, bool]) -> tuple[object, ...]:
            name, has_hulls, has_outlines = kind
            return len(versions_by_kind[kind][0].objects), not has_hulls, self._preference[name], not has_outlines

        (best, *same_kind), *others = (
            versions_by_kind[kind] for kind in sorted(versions_by_kind, key=rank_kind, reverse=True)
        )
        for other in same_kind:
            if _rank_source(other) == _rank_source(best) and _sort_boxes(other) != _sort_boxes(best):
                raise UserError(
                    f"{best.file} and {other.file} in {self._root} give {image} different boxes. "
                    "Remove one, narrow --source, or name the dataset with --dataset."
                )
        for other, *_ in others:
            add_outlines(best, other)
            if has_rotated_hulls(other):
                add_rotated_boxes(best, other)
            if len(other.objects) != len(best.objects):
                counts = f"{image} has {len(other.objects)} objects here, and the {len(best.objects)} of {best.file}"
                self._problems.append(Problem("labels disagree", other.file, counts))
            elif other.format != best.format and (other.format, other.source) not in self._reported_sources:
                self._reported_sources.add((other.format, other.source))
                self._problems.append(Problem("labels in a second format", other.file, f"{best.file} was read"))
        return best
