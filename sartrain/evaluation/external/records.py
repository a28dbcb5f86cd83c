"""The location of another tool's results, and the parsing that their formats share."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sarprep import Cache, UserError
from sartrain.evaluation.classes import UNMAPPED, ClassMap, format_class_map, map_classes
from sartrain.structures.instances import Instances

STEM_IDS = Path("stems")  # the value of --coco-ids which states that image ids are file stems
MISSING_BOX, MISSING_CORNERS = [math.nan] * 4, [math.nan] * 8


class ExternalResults(NamedTuple):
    path: Path
    coco_ids: Path | None = None  # the COCO file that defines the ids, or `STEM_IDS`

    @property
    def name(self) -> str:
        return str(self.path)


def parse_numbers(values: Iterable[Any], count: int | None = None) -> list[float]:
    numbers = [float(value) for value in values]
    if not all(map(math.isfinite, numbers)) or count not in (None, len(numbers)):
        raise ValueError(f"{values} is not {count or 'a list of'} finite numbers")
    return numbers


def create_detections(
    results: ExternalResults,
    cache: Cache,
    class_map: ClassMap,
    image_names: Sequence[str],
    class_names: Sequence[str],
    values: Sequence[Sequence[float]],
) -> Instances:
    """Return instances with the labels of `cache` and the field `image_names`.

    Args:
        results, cache, class_map: The detections' origin, and how their classes are mapped.
        image_names, class_names: Of each detection.
        values: Each detection's score, box and 8 corner coordinates. One of the last two may be NaN.
    """
    distinct_names = list(dict.fromkeys(class_names))
    labels = dict(zip(distinct_names, map_classes(distinct_names, cache, class_map).tolist(), strict=True))
    for name, label in labels.items():
        if label == UNMAPPED:
            raise UserError(
                f"{results.path} has the class {name!r}, which {cache.url} lacks. Its classes are "
                f"{', '.join(cache.classes)}. Map it explicitly, as in `{format_class_map({name: cache.classes[0]})}`."
            )
    table = np.array(values, float).reshape(-1, 13)
    return Instances(
        table[:, 1:5],
        table[:, 0],
        np.array([labels[name] for name in class_names], np.int64),
        table[:, 5:].reshape(-1, 4, 2),
        image_names=np.array(image_names, object),
    )
