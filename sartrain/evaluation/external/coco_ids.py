"""What the image ids and category ids of COCO results mean.

Tools number images by a COCO file or by their file stems, and classes by that file, from 0 or from 1. Names in the
results take precedence. Otherwise every convention is tried, and ids that two conventions read differently are refused.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sarprep import UserError
from sarprep.datasets.coco_ids import read_coco_ids
from sarprep.datasets.files import fold_case, get_stem
from sarprep.exports.labels import compute_export_ids
from sartrain.evaluation.classes import ClassMap, format_class_map
from sartrain.evaluation.external.images import ImageResolver
from sartrain.evaluation.external.records import STEM_IDS
from sartrain.evaluation.source_files import find_dataset_coco_files

Id = int | str


class IdConvention(NamedTuple):
    name: str  # the value of --coco-ids that selects it
    images: dict[Id, str]
    categories: dict[Id, str] | None = None  # None if the convention does not define them


def normalize_id(value: Any) -> Id:
    """Make 7, 7.0 and "7" one id. A zero-padded string, such as "007", is a file stem and stays text."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, int | str):
        raise ValueError(f"the id {value!r} is neither an integer nor a string")
    return int(value) if isinstance(value, str) and value.isdecimal() and str(int(value)) == value else value


def _read_file_convention(path: Path) -> IdConvention:
    images, categories = ({normalize_id(id_): name for name, id_ in ids.items()} for ids in read_coco_ids(path))
    return IdConvention(str(path), images, categories)


def _create_stem_convention(resolver: ImageResolver) -> IdConvention:
    cache = resolver.cache
    in_split = cache.get_split_indices(resolver.split).tolist()
    images: dict[Id, str] = {}
    for indices in (range(len(cache)), in_split):  # a stem of the split takes precedence
        stems = [stem for i in indices for stem in (get_stem(cache.get_column("file")[i]), resolver.export_stems[i])]
        images |= {int(stem): stem for stem in stems if stem.isdecimal()}
        images |= {normalize_id(stem): stem for stem in stems}
    return IdConvention(str(STEM_IDS), images)


def _locate_images(convention: IdConvention, ids: Sequence[Id], resolver: ImageResolver) -> list[list[int]] | None:
    """Return the cache indices of each id, or None unless every id is an image of the split."""
    with suppress(KeyError, UserError):
        return [resolver.find_indices(convention.images[image_id]) for image_id in ids]
    return None


class IdResolver:
    """Resolves the ids of one results file, whose distinct image ids are `image_ids`."""

    def __init__(self, resolver: ImageResolver, image_ids: Sequence[Id]) -> None:
        self.resolver, self.image_ids = resolver, image_ids
        self.results, self.cache = resolver.results, resolver.cache
        self._is_convention_known = False
        self._conventions: list[IdConvention] = []

    def _list_conventions(self) -> list[IdConvention]:
        """Return the conventions that the results may follow. They are read once."""
        if self._conventions:
            return self._conventions
        cache, coco_ids = self.cache, self.results.coco_ids
        export_images: dict[Id, str] = dict(
            zip(compute_export_ids(cache.names), self.resolver.export_stems, strict=True)
        )
        if coco_ids and coco_ids != STEM_IDS:
            self._conventions = [_read_file_convention(coco_ids)]
            self._is_convention_known = True
        elif not coco_ids and not export_images.keys().isdisjoint(self.image_ids):
            self._conventions = [IdConvention("the export", export_images, dict(enumerate(cache.classes, 1)))]
            self._is_convention_known = True
        else:
            files = find_dataset_coco_files(cache, self.resolver.split)
            self._conventions = [*map(_read_file_convention, files), _create_stem_convention(self.resolver)]
        return self._conventions

    def _find_valid_conventions(self) -> list[tuple[IdConvention, list[list[int]]]]:
        conventions = self._list_conventions()
        if self.results.coco_ids == STEM_IDS:
            conventions = conventions[-1:]
        located = ((each, _locate_images(each, self.image_ids, self.resolver)) for each in conventions)
        return [(convention, indices) for convention, indices in located if indices is not None]

    def resolve_images(self) -> dict[Id, str]:
        """Return the image name of each image id."""
        path, split, conventions = self.results.path, self.resolver.split, self._list_conventions()
        is_coco_file_missing = [each.name for each in conventions] == [str(STEM_IDS)] and not self.results.coco_ids
        are_integers = all(isinstance(image_id, int) for image_id in self.image_ids)
        if is_coco_file_missing and are_integers and "coco" in self.cache.manifest.label_format:
            raise UserError(
                f"The image ids of {path} are ambiguous, because no COCO file in {self.cache.manifest.source.folder} "
                f"lists all {split} images. Pass --coco-ids FILE, or `--coco-ids {STEM_IDS}` if they are file stems."
            )
        valid = self._find_valid_conventions()
        if any(indices != valid[0][1] for _, indices in valid):
            options = " or ".join(f"`--coco-ids {convention.name}`" for convention, _ in valid)
            raise UserError(
                f"The image ids of {path} are ambiguous: they can be read as different images of the {split} split. "
                f"State what defines them with {options}. Ultralytics writes file stems."
            )
        if valid:
            return valid[0][0].images
        if self.results.coco_ids == STEM_IDS:
            conventions = conventions[-1:]
        closest = max(conventions, key=lambda convention: len(convention.images.keys() & self.image_ids))
        for image_id in self.image_ids:
            if image_id not in closest.images:
                raise UserError(
                    f"{path} has results for the image id {image_id!r}, which is unknown. Ids must be file stems, or "
                    f"those of `sarprep export`, of the dataset's COCO file for {split} or of --coco-ids FILE."
                )
        return closest.images  # `ImageResolver` reports the image that is not in the split

    def _list_category_tables(self) -> dict[str, dict[Id, str]]:
        """Return each plausible mapping from category ids to class names, by its description."""
        conventions, classes = self._list_conventions(), self.cache.classes
        from_1: dict[str, dict[Id, str]] = {"they count from 1, as in Ultralytics": dict(enumerate(classes, 1))}
        from_0: dict[str, dict[Id, str]] = {"they count from 0": dict(enumerate(classes))}

        def get_tables(selected: Sequence[IdConvention]) -> dict[str, dict[Id, str]]:
            return {f"they are those of {each.name}": each.categories for each in selected if each.categories}

        if self._is_convention_known:
            return get_tables(conventions)
        valid = [convention for convention, _ in self._find_valid_conventions()]
        if tables := get_tables(valid):  # the image ids are a COCO file's, unless they are also the stems
            return tables | (from_1 if len(tables) < len(valid) else {})
        return from_1 | from_0 | get_tables(conventions)

    def resolve_categories(self, category_ids: Sequence[Id], class_map: ClassMap) -> dict[Id, str]:
        """Return the class name of each category id. An id that `class_map` lists is its own name."""
        names = {category_id: str(category_id) for category_id in category_ids if str(category_id) in class_map}
        if not (unresolved := sorted(set(category_ids) - names.keys(), key=str)):
            return names
        tables = self._list_category_tables()
        readings = {
            description: {str(category_id): table[category_id] for category_id in unresolved}
            for description, table in tables.items()
            if table.keys() >= set(unresolved)
        }
        if not readings:
            closest = max(tables.values(), key=lambda table: len(table.keys() & unresolved))
            unknown_id = next(category_id for category_id in unresolved if category_id not in closest)
            raise UserError(
                f"{self.results.path} has the category_id {unknown_id!r}, which is none of the classes of "
                f"{self.cache.url}. Map each id with --class-map ID=CLASS, or pass --coco-ids FILE."
            )
        if len({tuple(map(fold_case, reading.values())) for reading in readings.values()}) > 1:
            options = "; ".join(f"`{format_class_map(reading)}` if {name}" for name, reading in readings.items())
            raise UserError(f"The category ids {unresolved} of {self.results.path} are ambiguous. Pass {options}.")
        return names | dict(zip(unresolved, next(iter(readings.values())).values(), strict=True))
