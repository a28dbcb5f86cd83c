"""One probability for each object, from the run's network and the open-water classifier.

The network was trained on harbours and bright ships, and the classifier on simulated ships against the sea's own
peaks. Their evidence is added as log-odds, each weighted by how far the object lies in its domain.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from sarprep.geometry.oriented import convert_corners_to_boxes, fit_enclosing_rectangles
from sartrain.scenes.clutter import CLUTTER_CELL_SIZE, dilate_cells
from sartrain.scenes.config import SceneConfig
from sartrain.scenes.contrast import MAX_SHIP_LENGTH_PX, ContrastImage
from sartrain.scenes.header import MAX_ENLARGED_PIXEL_SIZE_M
from sartrain.scenes.hulls import HULL_COLUMNS, NETWORK_PIXEL_SIZE_M, estimate_hulls
from sartrain.scenes.screening import MIN_NETWORK_PEAK_DB, Surroundings, apply_ramp, merge_clutter_cells
from sartrain.simulation.networks import (
    CLASSIFIER_CHIP_SIZE,
    MIN_PEAK_CONTRAST_DB,
    compute_rejection_logits,
    compute_ship_logits,
)
from sartrain.structures.instances import Instances

MAX_CLASSIFIER_LOGIT = 6  # simulation supports no higher certainty about a real object
# The network recognises an object from this peak contrast in dB and this area in pixels. Each is a linear ramp.
NETWORK_PEAK_DB, NETWORK_AREA_PX = (MIN_NETWORK_PEAK_DB, 22), (20, 60)
AREA_CONTRAST_DB = 10  # of the pixels that count towards that area
# A faint echo of this area, as a ship is in a saturated product, is no sea peak either. It gets a part of the gain.
EXTENDED_AREA_PX, EXTENDED_GAIN = (30, 80), 0.4
# A ramp over the upper end of the length's interval. What is surely under 50 m may as well be a buoy or a rock.
SHIP_LENGTH_M = (33, 42)  # 98% of simulated ships of 50 m lie above it
# Subtracted, in multiples of `open_water_gain`, from a box that is a quarter longer than any ship.
OVERSIZE_PENALTY = 0.75
UNKNOWN_SCALE_PENALTY = 4  # subtracted from the classifier's log-odds, which assume a known pixel size
OUTLINE_MARGIN_PX = 3  # an echo this near to a detection is a part of it
PEAK_REACH_CELLS = 7  # the side of the neighbourhood in which a ship's centre lies around its peak
UNREACHABLE_SCORE = 2
PIXEL_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)


def compute_logit(probabilities: ArrayLike) -> np.ndarray:
    clipped = np.clip(np.asarray(probabilities, float), 1e-7, 1 - 1e-7)
    return np.log(clipped / (1 - clipped))


def compute_sigmoid(logits: ArrayLike) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -np.asarray(logits)))  # which cannot overflow


def _sample_cells(grid: np.ndarray, points: np.ndarray) -> np.ndarray:
    columns, rows = (points // CLUTTER_CELL_SIZE).astype(int).clip(0, np.subtract(grid.shape[::-1], 1)).T
    return grid[rows, columns]


def _find_containing(outlines: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return (outlines, points): whether the point lies inside the rectangle, or within the margin of it."""
    sides = outlines[:, [1, 3]] - outlines[:, :1]
    lengths = np.linalg.norm(sides, axis=2, keepdims=True).clip(1e-3)
    offsets = points + 0.5 - outlines.mean(axis=1)[:, None]
    distances = np.abs(np.einsum("nsk,nmk->nsm", sides / lengths, offsets))
    return np.asarray((distances <= lengths / 2 + OUTLINE_MARGIN_PX).all(axis=1))


def _outline_echo(image: ContrastImage, point: np.ndarray) -> np.ndarray | None:
    """Return the (4, 2) corners around the echo at `point`, or None if it is no complete object of a ship's size."""
    pixels = image.segment_echo(point)
    if pixels is None:
        return None
    hull = cv2.convexHull((pixels.astype(np.float32)[:, None] + PIXEL_CORNERS).reshape(-1, 2))
    corners = fit_enclosing_rectangles([[hull.ravel().tolist()]])[0]
    return corners if np.linalg.norm(corners[1] - corners[0]) <= MAX_SHIP_LENGTH_PX else None


@dataclass(frozen=True)
class Scorer:
    """Scores the objects of a window. The fields from `network_threshold` to `classifier_penalty` are log-odds."""

    min_probability: float
    is_oriented: bool
    has_classifier: bool
    pixel_size_m: float  # of the searched raster
    network_threshold: float  # the run's own threshold
    shore_penalty: float  # subtracted from the network's evidence beside land
    open_water_gain: float  # the most that the classifier adds to it
    classifier_penalty: float
    filter_graphs: tuple[bytes, ...]  # of the run's false positive filters

    @classmethod
    def from_config(cls, config: SceneConfig, is_measurement: bool, pixel_size_m: float | None = None) -> "Scorer":
        settings, has_classifier = config.run.settings, config.has_classifier and is_measurement
        thresholds = config.run.threshold, settings.shore_threshold or 0, settings.open_water_threshold or 0
        threshold, shore_threshold, open_water_threshold = compute_logit(thresholds).tolist()
        return cls(
            min_probability=config.min_score,
            is_oriented=settings.is_oriented,
            has_classifier=has_classifier,
            pixel_size_m=pixel_size_m or NETWORK_PIXEL_SIZE_M,
            network_threshold=threshold,
            shore_penalty=max(shore_threshold - threshold, 0),
            open_water_gain=max(threshold - open_water_threshold, 0) if has_classifier else 0,
            classifier_penalty=0 if pixel_size_m else UNKNOWN_SCALE_PENALTY,
            filter_graphs=config.run.filter_graphs,
        )

    def _compute_lowered_score(self, gain_multiple: float) -> float:
        return float(compute_sigmoid(self.network_threshold - gain_multiple * self.open_water_gain))

    @property
    def absent_score(self) -> float:
        """The network's score for an object that it does not detect: too low for the classifier to make up."""
        return self._compute_lowered_score(1.5)

    @property
    def min_box_score(self) -> float:
        """A box that scores less is too unreliable to be an outline. It only lends its score to the peaks in it."""
        return self._compute_lowered_score(0.5) if self.has_classifier else self.min_probability

    @property
    def min_network_score(self) -> float:
        """The lowest score that `score_window` needs from the network."""
        return self.absent_score if self.has_classifier else self.min_probability

    def compute_min_scores(self, surroundings: Surroundings) -> np.ndarray:
        """Return, on the engine's cells, the network score below which `score_window` ignores a box."""
        scores = compute_sigmoid(compute_logit(self.min_probability) + self.shore_penalty * surroundings.shore_weight)
        scores[~surroundings.is_searched] = UNREACHABLE_SCORE
        scores = -dilate_cells(merge_clutter_cells(-scores.astype(np.float32)), 3)  # refining moves a box's centre
        if self.has_classifier:
            scores[merge_clutter_cells(surroundings.open_water_weight > 0) & (scores < UNREACHABLE_SCORE)] = 0
        return scores

    def _list_peaks(self, image: ContrastImage, surroundings: Surroundings, detections: Instances) -> Instances:
        """Return the local maxima of contrast in open water, as points with the best score of a box around them."""
        peak_db = image.clutter.peak_db
        is_peak = image.clutter.is_candidate & (peak_db >= np.maximum(dilate_cells(peak_db, 3), MIN_PEAK_CONTRAST_DB))
        is_peak &= dilate_cells(surroundings.is_searched, PEAK_REACH_CELLS) & (surroundings.open_water_weight > 0)
        origins = CLUTTER_CELL_SIZE * np.argwhere(is_peak)[:, ::-1]
        points, peak_db = image.find_peaks(np.hstack([origins, origins + CLUTTER_CELL_SIZE]))
        scores = _find_containing(detections.outlines, points) * detections.scores[:, None]
        return Instances(
            boxes=np.tile(points, 2).astype(np.float32),
            scores=scores.max(axis=0, initial=self.absent_score),
            labels=np.zeros(len(points), np.int64),
            corners=np.zeros((len(points), 4, 2), np.float32) if self.is_oriented else None,
            points=points,
            peak_db=peak_db,
        )

    def _compute_classifier_evidence(self, image: ContrastImage, objects: Instances) -> np.ndarray:
        """Return the log-odds that the classifier adds to the network's, for objects in open water.

        A large bright object is no sea peak, but the network can reject it. The classifier decides a faint one alone.
        """
        chips, network_logits = (
            image.extract_db_chips(objects.points, CLASSIFIER_CHIP_SIZE),
            compute_logit(objects.scores),
        )
        logits = (compute_ship_logits(chips) - self.classifier_penalty).clip(max=MAX_CLASSIFIER_LOGIT)
        area = (chips > AREA_CONTRAST_DB).any(axis=1).sum(axis=(1, 2))
        network_weight = apply_ramp(objects.peak_db, NETWORK_PEAK_DB) * apply_ramp(area, NETWORK_AREA_PX)
        network_weight *= self.pixel_size_m <= MAX_ENLARGED_PIXEL_SIZE_M
        evidence = network_weight * self.open_water_gain
        evidence += (1 - network_weight) * (logits - network_logits)
        if self.filter_graphs:  # they reject instead of the network, which unlearns some ships with the negatives
            evidence = np.maximum(evidence, logits - network_logits)
        extent = (chips > MIN_PEAK_CONTRAST_DB).any(axis=1).sum(axis=(1, 2))
        return np.maximum(evidence, EXTENDED_GAIN * self.open_water_gain * apply_ramp(extent, EXTENDED_AREA_PX))

    def _verify_echoes(
        self, image: ContrastImage, objects: Instances, rows: np.ndarray, outlines: np.ndarray
    ) -> np.ndarray:
        """Return the probability that each of `rows` is a ship-sized echo that touches none of `outlines`.

        An object whose box is not centred on its echo gets the echo's outline.
        """
        is_valid = np.zeros(len(rows), bool)
        for index, row in enumerate(rows.tolist()):
            point = objects.points[row]
            corners = None if _find_containing(outlines, point[None]).any() else _outline_echo(image, point)
            if corners is None or _find_containing(outlines, corners).any():
                continue
            box = objects.boxes[row]
            if (box[2:] == box[:2]).all() or not _find_containing(corners[None], objects[row].centres).item():
                box[:] = convert_corners_to_boxes(corners[None])[0]
                if self.is_oriented:
                    objects.corners[row] = corners
            is_valid[index], outlines = True, np.concatenate([outlines, objects[row].outlines])
        hulls = estimate_hulls(image, objects.centres[rows[is_valid]], self.pixel_size_m)
        probabilities = np.zeros(len(rows))
        probabilities[is_valid] = apply_ramp(hulls[:, HULL_COLUMNS.index("length_high_m")], SHIP_LENGTH_M)
        return probabilities

    def _add_open_water_evidence(
        self, image: ContrastImage, surroundings: Surroundings, objects: Instances, peaks: Instances, logits: np.ndarray
    ) -> Instances:
        """Return the network's `objects`, whose log-odds are `logits`, and the `peaks`, with their probabilities."""
        objects = Instances.concatenate([objects, peaks])
        network_probabilities = np.pad(compute_sigmoid(logits), (0, len(peaks)))
        logits = np.concatenate([logits, compute_logit(peaks.scores)])
        weights = _sample_cells(surroundings.open_water_weight, objects.centres)
        rows = np.flatnonzero((weights > 0) & (objects.peak_db >= MIN_PEAK_CONTRAST_DB))
        logits[rows] += weights[rows] * self._compute_classifier_evidence(image, objects[rows])
        probabilities = compute_sigmoid(logits)
        is_unconfirmed = compute_logit(objects.scores) < self.network_threshold
        rows = np.flatnonzero(is_unconfirmed & (probabilities >= self.min_probability))
        verified = probabilities[rows] * self._verify_echoes(image, objects, rows, objects[~is_unconfirmed].outlines)
        probabilities[rows] = np.maximum(verified, network_probabilities[rows])
        if self.filter_graphs:
            rows = np.flatnonzero((weights > 0) & (probabilities >= self.min_probability))
            chips = image.extract_db_chips(objects.points[rows], CLASSIFIER_CHIP_SIZE)
            rejection_logits = compute_rejection_logits(self.filter_graphs, chips)
            probabilities[rows] *= 1 - weights[rows] * compute_sigmoid(rejection_logits)
        return objects.replace(scores=probabilities.astype(np.float32))

    def score_window(self, image: ContrastImage, surroundings: Surroundings, detections: Instances) -> Instances:
        """Return the objects whose probability is at least `min_probability`, in descending order.

        They have the fields `points` and `peak_db`: the position and the contrast of their peak.

        Args:
            image, surroundings: The window's.
            detections: The network's, in descending order of score.
        """
        objects = detections[detections.scores >= self.min_box_score]
        points, peak_db = image.find_peaks(objects.boxes)
        objects = objects.replace(points=points, peak_db=peak_db)
        penalties = self.shore_penalty * _sample_cells(surroundings.shore_weight, objects.centres)
        logits = compute_logit(objects.scores) - penalties
        if self.has_classifier:
            is_bright = peak_db >= _sample_cells(surroundings.min_peak_db, points)
            lengths = np.linalg.norm(np.diff(objects.outlines[:, :3], axis=1), axis=2).max(axis=1)
            logits -= OVERSIZE_PENALTY * self.open_water_gain * apply_ramp(lengths / MAX_SHIP_LENGTH_PX, (1, 1.25))
            objects, logits = objects[is_bright], logits[is_bright]
            peaks = self._list_peaks(image, surroundings, detections)
            peaks = peaks[compute_logit(peaks.scores) < self.network_threshold]
            peaks = peaks[np.argsort(-peaks.peak_db, kind="stable")]
            objects = self._add_open_water_evidence(image, surroundings, objects, peaks, logits)
        else:
            objects = objects.replace(scores=compute_sigmoid(logits).astype(np.float32))
        is_searched = _sample_cells(surroundings.is_searched, objects.centres)
        objects = objects[(objects.scores >= self.min_probability) & (objects.scores > 0) & is_searched]
        return objects[np.argsort(-objects.scores, kind="stable")]
