"""Resolving the image names in a results file to the images of a cache."""

from collections import defaultdict

import numpy as np

from sarprep import Cache, UserError
from sarprep.datasets.files import fold_case, make_image_key
from sarprep.exports.labels import compute_export_stems
from sarprep.geometry.boxes import clip_boxes, compute_areas
from sarprep.geometry.oriented import convert_corners_to_boxes, fit_rectangles, has_corners
from sartrain.evaluation.external.records import ExternalResults
from sartrain.structures.instances import Instances


class ImageResolver:
    """Resolves the name of an exported image, or of a source file, which the cache may hold as several tiles."""

    def __init__(self, results: ExternalResults, cache: Cache, split: str) -> None:
        self.results, self.cache, self.split = results, cache, split
        self.export_stems = compute_export_stems(cache.names)
        self._indices_by_stem = {fold_case(stem): index for index, stem in enumerate(self.export_stems)}
        self._indices_by_file: dict[str, list[int]] = defaultdict(list)
        for index, file in enumerate(cache.get_column("file")):
            self._indices_by_file[make_image_key(file)].append(index)
        # DOTA's files cannot hold whitespace in a name.
        keys = [*self._indices_by_stem, *self._indices_by_file]
        self._keys = {separator.join(key.split()): key for separator in "_-" for key in keys}
        self._keys |= {key: key for key in keys}

    def _get_key(self, name: str) -> str | None:
        return self._keys.get(make_image_key(name))

    def find_indices(self, name: str) -> list[int]:
        """Return the cache index of the image `name`, or those of its tiles.

        Raises:
            UserError: Unless `name` identifies one image of the split.
        """
        path, files, splits = self.results.path, self.cache.get_column("file"), self.cache.get_column("split")
        if (key := self._get_key(name)) is None:
            raise UserError(f"{path} has results for the image {name!r}, which {self.cache.url} lacks.")
        candidates = [self._indices_by_stem[key]] if key in self._indices_by_stem else self._indices_by_file[key]
        posix_name = "/" + name.replace("\\", "/")
        candidates = [index for index in candidates if posix_name.endswith(f"/{files[index]}")] or candidates
        if not (indices := [index for index in candidates if splits[index] == self.split]):
            raise UserError(
                f"{path} has results for {name!r}, which is in the {splits[candidates[0]]} split and not in "
                f"{self.split}. Pass the --split that the results are for."
            )
        if len(matching_files := sorted({files[index] for index in indices})) > 1:
            raise UserError(
                f"{name!r} in {path} could be {' or '.join(matching_files[:3])}. Predict on the images that "
                "`sarprep export` writes, whose names are unique."
            )
        return indices

    def find_bounds(self, name: str) -> dict[int, np.ndarray]:
        """Return x0 y0 x1 y1, in the pixels of the image `name`, for each index that `find_indices` returns."""
        is_source_file, bounds = self._get_key(name) not in self._indices_by_stem, {}
        for index in self.find_indices(name):
            origin = np.array([self.cache.get_column(side)[index] for side in ("left", "top")]) * is_source_file
            bounds[index] = np.concatenate([origin, origin + self.cache.sizes[index][::-1]])
        return bounds

    def find_size(self, name: str) -> np.ndarray:
        """Return the width and height of the image `name`."""
        return np.max(list(self.find_bounds(name).values()), axis=0)[2:]

    def group_by_image(self, detections: Instances) -> list[Instances]:
        """Return the detections of each image of the split, in its pixels and in descending order of score.

        Coordinates stay float64, as in pycocotools. The result is oriented if every detection has corners, and a
        detection that has only corners gets the part of their bounding box that lies in the image.
        """
        rows_by_name = defaultdict(list)
        for row, name in enumerate(detections.image_names):
            rows_by_name[name].append(row)
        is_hull = np.isnan(detections.boxes[:, 0])
        boxes = np.where(is_hull[:, None], convert_corners_to_boxes(detections.corners), detections.boxes)
        is_oriented = len(detections) > 0 and has_corners(detections.corners).all()
        corners = fit_rectangles(detections.corners) if is_oriented else None
        detections = Instances(boxes, detections.scores, detections.labels, corners)

        parts = {index: [detections[:0]] for index in self.cache.get_split_indices(self.split).tolist()}
        for name, rows in rows_by_name.items():
            image_detections, tiles = detections[np.array(rows)], self.find_bounds(name)
            is_clipped = is_hull[rows, None] | (len(tiles) > 1)
            for index, bounds in tiles.items():
                boxes = np.where(is_clipped, clip_boxes(image_detections.boxes, bounds), image_detections.boxes)
                part = image_detections.replace(boxes=boxes - np.tile(bounds[:2], 2))
                if len(tiles) > 1:
                    part = part[compute_areas(boxes) > 0]
                parts[index].append(part.replace(corners=part.corners - bounds[:2]) if is_oriented else part)
        groups = map(Instances.concatenate, parts.values())
        return [group[np.argsort(-group.scores, kind="stable")] for group in groups]
