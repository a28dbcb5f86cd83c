import csv
import json
from pathlib import Path

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely
from rasterio import Affine
from scipy.optimize import linear_sum_assignment

import sartrain
from sarprep import UserError
from sartrain.evaluation.scene_matching import match_by_distance
from tests.sartrain.evaluation.support import invoke_cli
from tests.sartrain.scenes.support import open_ships, simulate_sea
from tests.support import write_file, write_tiff

CRS, TRANSFORM = "EPSG:32631", Affine(10, 0, 500_000, 0, -10, 6_000_000)  # in the North Sea
SHIP_CENTRES = np.array([[60, 50], [190, 70], [80, 190], [200, 200]])
EMPTY_SEA = [130, 130]


def convert_to_map(pixels):
    return np.asarray(pixels) * (10, -10) + (500_000, 6_000_000)


def convert_to_lonlat(pixels):
    return np.column_stack(pyproj.Transformer.from_crs(CRS, 4326, always_xy=True).transform(*convert_to_map(pixels).T))


def write_table(name, header, rows, delimiter=","):
    return write_file(Path(name), "".join(delimiter.join(map(str, row)) + "\r\n" for row in [header.split(), *rows]))


def evaluate(scenes, truth, **options):
    return sartrain.evaluate_scenes(open_ships(), scenes, truth, land="none", **options)


def get_counts(metrics):
    return metrics["true_positives"], metrics["false_positives"], metrics["false_negatives"]


@pytest.fixture(scope="module")
def pixels():
    return simulate_sea(256, 256, SHIP_CENTRES)


@pytest.fixture
def scene(pixels):
    return write_tiff(Path("scenes/abc123/VV.tif"), pixels, crs=CRS, transform=TRANSFORM)


@pytest.mark.parametrize("seed", range(4))
def test_distance_matching_equals_the_dense_assignment(seed):
    points, targets = np.split(np.random.default_rng(seed).uniform(0, 100, (70, 2)), [30 + 3 * seed])
    distances = np.linalg.norm(points[:, None] - targets, axis=2)
    rows, columns = linear_sum_assignment(np.where(distances <= 12, distances, 1e6))
    expected = {(row, column) for row, column in zip(rows, columns, strict=True) if distances[row, column] <= 12}
    matches = match_by_distance(points, shapely.points(targets), 12)
    assert {(row, column) for row, column in enumerate(matches) if column >= 0} == expected


def test_metrics_are_those_of_predict_against_known_offsets(scene):
    (prediction,) = sartrain.predict("ships", scene, land="none")
    detections = prediction.rows()
    assert len(detections) == 4
    # Three objects are 50 m north of a detection and 7 m longer. One is on empty sea, and one outside the scene.
    geod, rows = pyproj.Geod(ellps="WGS84"), []
    for detection in detections[:3]:
        rows.append([*geod.fwd(detection["longitude"], detection["latitude"], 0, 50)[:2], detection["length_m"] + 7])
    rows += [[*lonlat, ""] for lonlat in convert_to_lonlat([EMPTY_SEA, [900, 900]])]
    truth = write_table("truth.csv", "longitude latitude length_m", rows)
    arguments = "eval", "ships", "--scenes", scene, "--truth", truth, "--land=none"
    metrics = json.loads(invoke_cli(*arguments, "--json", "--out=matches.csv"))
    assert get_counts(metrics) == (3, 1, 1) and metrics["excluded_objects"] == 1
    expected = {"precision": 0.75, "recall": 0.75, "f1": 0.75, "position_error_m": 50, "length_mae_m": 7}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=0.06)
    *_, missed = csv.DictReader(Path("matches.csv").read_text().splitlines())
    assert missed["outcome"] == "false_negative" and float(missed["latitude"]) == pytest.approx(rows[3][1], abs=1e-6)
    assert ["recall", "0.0"] in [line.split() for line in invoke_cli(*arguments, "--max-distance=45").splitlines()]


def test_every_form_of_ground_truth_gives_the_same_counts(scene):
    centres = np.vstack([SHIP_CENTRES[:3], EMPTY_SEA])
    lonlat, polygons = convert_to_lonlat(centres), shapely.buffer(shapely.points(convert_to_map(centres)), 60)
    pyogrio.raw.write("polygons.gpkg", shapely.to_wkb(polygons), [], [], geometry_type="Polygon", crs=CRS)
    decimal_commas = [[str(value).replace(".", ",") for value in row] for row in lonlat]
    for truth in (
        "polygons.gpkg",
        write_table("pixels.csv", "x y", centres),
        write_table("boxes.csv", "file x0 y0 x1 y1", [["VV.tif", *(centre - 9), *(centre + 9)] for centre in centres]),
        write_table("qgis.csv", "X Y", lonlat),
        write_table("excel.csv", "\ufeffLon Lat", decimal_commas, ";"),
        write_table("wkt.csv", "WKT", shapely.points(lonlat)[:, None]),
    ):
        metrics = evaluate(scene, truth)
        assert get_counts(metrics) == (3, 1, 1) and metrics["position_error_m"] < 35, truth


def test_xview3_labels_are_assigned_by_scene_and_uncertain_ones_ignored(scene, pixels):
    other_scene = write_tiff(Path("scenes/def456/VV.tif"), pixels, crs=CRS, transform=TRANSFORM)
    attributes = [(True, "HIGH"), ("", "MEDIUM"), (False, "HIGH"), (True, "LOW")]
    rows = [
        ["abc123", *lonlat, *extra] for lonlat, extra in zip(convert_to_lonlat(SHIP_CENTRES), attributes, strict=True)
    ]
    rows += [["def456", *rows[0][1:]], ["absent", *rows[0][1:]]]
    truth = write_table("xview3.csv", "scene_id detect_lon detect_lat is_vessel confidence", rows)
    output = invoke_cli("eval", "ships", "--scenes", scene, other_scene, "--truth", truth, "--land=none", "--json")
    assert get_counts(json.loads(output)) == (3, 3, 0) and json.loads(output)["excluded_objects"] == 1
    with pytest.raises(UserError, match="could belong to"):
        evaluate("scenes", write_table("unnamed.csv", "lon lat", convert_to_lonlat(SHIP_CENTRES)))


def test_objects_on_masked_land_are_missed_and_those_outside_the_area_excluded(scene):
    truth = write_table("truth.csv", "x y", SHIP_CENTRES)
    western_half = shapely.box(*convert_to_map([-50, 300]), *convert_to_map([130, -50]))
    pyogrio.raw.write("west.gpkg", shapely.to_wkb([western_half]), [], [], geometry_type="Polygon", crs=CRS)
    masked = sartrain.evaluate_scenes(open_ships(), scene, truth, land="west.gpkg")
    assert (*get_counts(masked), masked["unsearched_objects"]) == (2, 0, 2, 2)
    restricted = evaluate(scene, truth, area="west.gpkg")
    assert (*get_counts(restricted), restricted["excluded_objects"]) == (2, 0, 0, 2)


def test_distances_are_in_pixels_without_a_pixel_size(pixels):
    image, truth = write_tiff(Path("a.tif"), pixels), write_table("truth.csv", "x y", SHIP_CENTRES + np.array([0, 10]))
    metrics = evaluate(image, truth)
    assert metrics["position_error_m"] is None and metrics["position_error_px"] == pytest.approx(10, abs=3)
    assert evaluate(image, truth, pixel_size=10)["position_error_m"] == pytest.approx(100, abs=30)
    assert get_counts(evaluate(image, write_table("empty.csv", "x y", []))) == (0, 4, 0)
    with pytest.raises(UserError, match="has no georeference"):
        evaluate(image, write_table("degrees.csv", "lon lat", [[3, 54]]))


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("east north", [1, 2], "no header names longitude"),
        ("lon lat", [500_000, 6_000_000], "line 2, 500000, 6e\\+06 is not a longitude"),
        ("lon lat", [3, "north"], "line 2, 'north' is not a number"),
        ("x y", [500_600, 5_999_500], "all lie outside"),
        ("scene x y", ["other.tif", 5, 5], "names scenes such as 'other.tif'"),
    ],
)
def test_invalid_ground_truth_is_refused(header, row, message, scene):
    with pytest.raises(UserError, match=message):
        evaluate(scene, write_table("truth.csv", header, [row]))
