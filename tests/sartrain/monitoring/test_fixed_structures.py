from pathlib import Path

import numpy as np
import pyarrow as pa
import pyogrio.raw
import pyproj
import pytest
import shapely
from scipy.spatial import KDTree

from sarprep import UserError
from sartrain.monitoring.fixed_structures import _find_close_pairs, find_fixed_objects, read_structures
from sartrain.monitoring.searched_scene import SearchedScene
from tests.sartrain.monitoring.ais_support import SCENE_TIME, create_detections, create_scene, to_lonlat
from tests.support import write_file


def create_scenes(days, **options):
    return [create_scene(SCENE_TIME + np.timedelta64(round(86_400 * day), "s"), **options) for day in days]


@pytest.mark.parametrize("centre", [(4, 54), (-179.9999, 60)])
@pytest.mark.parametrize(
    ("days", "detected_in", "expected"),
    [
        ((0, 12, 24), (0, 1, 2), (True, 3, 3)),
        ((36, 0, 24, 12), (0, 1, 3), (True, 3, 4)),
        ((0, 30), (0, 1), (False, 2, 2)),  # at anchor for two passes
        ((0, 2, 4, 6), (0, 1, 2, 3), (False, 4, 4)),  # too short a period
        ((0, 12, 24, 36, 48, 60), (0, 2, 5), (False, 3, 6)),  # not most passes
        ((0, 0.0003, 30), (0, 1, 2), (False, 2, 2)),  # two slices of one pass
    ],
)
def test_fixed_requires_most_passes_over_a_long_period(days, detected_in, expected, centre):
    detections = create_detections(np.random.default_rng(0).uniform(-15, 15, (len(detected_in), 2)), centre=centre)

    table = find_fixed_objects(detections, np.array(detected_in), create_scenes(days, centre=centre))

    assert [tuple(row.values()) for row in table.to_pylist()] == [expected] * len(detected_in)


def test_only_passes_that_searched_the_position_are_counted():
    scenes = create_scenes((0, 12, 24)) + create_scenes((3, 15, 27), bounds=(100, -2e4, 2e4, 2e4))
    scenes.append(SearchedScene("failed", SCENE_TIME - np.timedelta64(9, "D"), None))
    detections = create_detections([(0, 0)] * 3 + [(300, 0)])
    detections = pa.concat_tables([detections, pa.Table.from_pylist([{}], detections.schema)])

    table = find_fixed_objects(detections, np.array([0, 1, 2, 2, 0]), scenes)

    assert [tuple(row.values()) for row in table.to_pylist()] == [(True, 3, 3)] * 3 + [(False, 1, 6), (None,) * 3]


def test_undated_scenes_give_counts_but_no_fixed_objects():
    table = find_fixed_objects(create_detections([(0, 0)] * 3), np.arange(3), [create_scene(None)] * 3)

    assert [tuple(row.values()) for row in table.to_pylist()] == [(False, 3, 3)] * 3


@pytest.mark.parametrize("seed", range(3))
def test_counts_equal_brute_force(seed):
    rng, scene_count = np.random.default_rng(seed), 70
    sites = to_lonlat(rng.permutation(np.mgrid[-50:50, -50:50].reshape(2, -1).T)[:300] * 500 + 250)
    circles = shapely.buffer(shapely.points(rng.normal((4, 54), 0.2, (2, scene_count, 2))), [[0.4], [0.1]], quad_segs=3)
    footprints = shapely.difference(*circles)
    is_covered = shapely.contains_xy(footprints[:, None], *sites.T)
    is_detected = is_covered & (rng.random(is_covered.shape) < rng.random(len(sites)))
    scene_indices, site_indices = is_detected.nonzero()
    scenes = [SearchedScene("", SCENE_TIME + np.timedelta64(30 * n, "D"), shape) for n, shape in enumerate(footprints)]

    table = find_fixed_objects(pa.table(list(sites[site_indices].T), ["longitude", "latitude"]), scene_indices, scenes)

    detected, covered = is_detected.sum(axis=0)[site_indices], is_covered.sum(axis=0)[site_indices]
    assert table["passes_detected"].to_pylist() == detected.tolist()
    assert table["passes_covered"].to_pylist() == covered.tolist()
    assert table["is_fixed"].to_pylist() == ((detected >= 3) & (detected > covered / 2)).tolist()


def test_close_pairs_equal_kd_tree():
    points = np.random.default_rng(0).uniform(-300, 300, (500, 3))

    pairs = {(min(pair), max(pair)) for pair in zip(*_find_close_pairs(points, 75), strict=True) if pair[0] != pair[1]}

    assert pairs == KDTree(points).query_pairs(75)


def write_utm_point(path):
    point = shapely.Point(pyproj.Proj("EPSG:32631")(4, 54))
    pyogrio.raw.write(path, np.array([point.wkb], object), [], [], geometry_type="Point", crs="EPSG:32631")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("points.csv", "structure_id,lat,lon\n1,54.0,4.0\n"),
        ("points.csv", "\ufeffTurbines\r\nLongitude;Latitude\r\n4,0;54,0\r\n"),
        ("points.gpkg", None),
        ("points.shp", None),
        ("bridge.geojson", shapely.LineString(to_lonlat([(0, -900), (0, 900)]))),
        ("platform.geojson", shapely.Point(4, 54).buffer(0.002)),
    ],
)
def test_known_structure_marks_a_detection_on_one_pass(name, content):
    if isinstance(content, shapely.Geometry):
        content = f'{{"type": "Feature", "geometry": {shapely.to_geojson(content)}}}'
    write_file(Path(name), content) if content else write_utm_point(name)
    detections = create_detections([(10, 10), (400, 0)])

    table = find_fixed_objects(detections, np.zeros(2, int), [create_scene()], read_structures(name))

    assert table["is_fixed"].to_pylist() == [True, False]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "east,north\n1,2", "columns longitude and latitude"),
        ("a.csv", "x,y\n500000,6000000", "line 2, 500000, 6000000 is not a longitude"),
        ("a.csv", "lon,lat\n", "no structures"),
        ("a.gpkg", "text", "not that of a .gpkg"),
        ("a.geojson", f'{{"features": [{{"geometry": {shapely.to_geojson(shapely.box(4, 54, 5, 55))}}}]}}', "km²"),
    ],
)
def test_invalid_structure_file_is_rejected(name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_structures(write_file(Path(name), content))
