import json

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import rasterio
import shapely

from sarprep import UserError
from sarprep.datasets.presets import Preset
from sarprep.datasets.records import ReadOptions
from tests.support import create_speckled_image, format_voc, write_file, write_tiff

BOX = (8, 8, 24, 16)
UTM = "EPSG:32631"


def write_chip(path, column, crs=UTM, origin=(500_000, 6_000_000), seed=None):
    """Write a 64 x 48 GeoTIFF, `column` kilometres east of `origin`, and return its transform."""
    transform = rasterio.Affine(10, 0, origin[0] + 1000 * column, 0, -10, origin[1])
    write_tiff(path, create_speckled_image(column if seed is None else seed)[0], crs=crs, transform=transform)
    return transform


def to_map(geometry, transform, source_crs=UTM, crs="EPSG:4326"):
    transformer = pyproj.Transformer.from_crs(source_crs, crs, always_xy=True)
    return shapely.transform(geometry, lambda x, y: transformer.transform(*(transform @ (x, y))), interleaved=False)


def write_layer(path, geometries, crs="EPSG:4326", **attributes):
    columns = [np.array(values, object) for values in attributes.values()]
    driver = "GeoJSON" if path.suffix == ".json" else None
    options = {"geometry_type": "Unknown", "crs": crs, "driver": driver}
    pyogrio.raw.write(path, shapely.to_wkb(np.array(geometries, object)), columns, list(attributes), **options)


def read_objects(root):
    dataset = Preset().read(str(root), ReadOptions())
    objects = {entry.name: [annotation[:3] for annotation in entry.labels.objects] for entry in dataset.entries}
    return objects, sorted(problem.kind for problem in dataset.problems)


@pytest.fixture
def transforms(tmp_path):
    return [write_chip(tmp_path / f"chip{column}.tif", column) for column in range(3)]


@pytest.mark.parametrize(
    ("suffix", "crs"),
    [("geojson", "EPSG:4326"), ("json", UTM), ("shp", "EPSG:3857"), ("gpkg", UTM), ("fgb", "EPSG:4326")],
)
def test_polygons_are_converted_to_pixels(suffix, crs, transforms, tmp_path):
    polygons = [to_map(shapely.box(*BOX), transform, crs=crs) for transform in transforms]
    write_layer(tmp_path / f"labels.{suffix}", polygons, crs, Class=["ship", "tanker", "ship"])

    expected = {f"chip{index}": [(name, BOX, "object")] for index, name in enumerate(["ship", "tanker", "ship"])}
    assert read_objects(tmp_path) == (expected, [])


def test_rotated_polygon_across_the_antimeridian_becomes_an_oriented_box(tmp_path, build_cache):
    corners, crs = [[8, 12], [24, 4], [27, 10], [11, 18]], "EPSG:32660"
    x, y = pyproj.Proj(crs)(180, 52)
    transform = write_chip(tmp_path / "set/chip.tif", 0, crs, (x - 50, y))
    write_layer(tmp_path / "set/ship.geojson", [to_map(shapely.Polygon(corners), transform, crs)])

    cache = build_cache(tmp_path / "set")

    assert cache.classes == ["ship"] and cache[0].boxes.tolist() == [[8, 4, 27, 18]]
    assert cache[0].oriented_boxes[0] == pytest.approx(np.array(corners), abs=0.02)


def test_layers_are_merged_and_regions_and_detections_are_skipped(transforms, tmp_path):
    shapes = [shapely.box(*BOX), shapely.Point(40, 30), shapely.box(60, 8, 76, 16), shapely.box(80, 8, 90, 16)]
    box, point, truncated, outside = (to_map(shape, transforms[0]) for shape in shapes)
    write_layer(tmp_path / "cargo.geojson", [box, point, outside])
    write_layer(tmp_path / "cargo.shp", [box])
    write_layer(tmp_path / "tanker.gpkg", [truncated])
    write_layer(tmp_path / "study.geojson", [box.buffer(1)])
    write_layer(tmp_path / "old.geojson", [to_map(shapely.box(*BOX), transforms[2])], score=["0.9"])
    write_layer(tmp_path / "chip1.geojson", [])

    objects, problems = read_objects(tmp_path)

    expected = [("cargo", BOX, "object"), ("cargo", (30, 20, 50, 40), "point"), ("tanker", (60, 8, 76, 16), "cut")]
    assert objects == {"chip0": expected, "chip1": []}
    assert problems == ["file not read", "file not read", "image without labels", "label without image"]


@pytest.mark.parametrize(
    ("names", "attributes"),
    [(("a", "b"), {"file": ["b.tif"]}), (("s_20240102", "s_20240114"), {"date": ["2024-01-14"]})],
)
def test_feature_on_two_acquisitions_requires_a_file_or_date(names, attributes, tmp_path):
    for seed, name in enumerate(names):
        polygon = to_map(shapely.box(*BOX), write_chip(tmp_path / f"{name}.tif", 0, seed=seed))
    write_layer(tmp_path / "ship.geojson", [polygon])
    with pytest.raises(UserError, match="different acquisitions"):
        read_objects(tmp_path)

    write_layer(tmp_path / "ship.geojson", [polygon], **attributes)

    assert read_objects(tmp_path)[0] == {names[1]: [("ship", BOX, "object")]}


def test_pixel_labels_take_precedence(transforms, tmp_path):
    write_layer(tmp_path / "ship.geojson", [to_map(shapely.box(1, 1, 5, 5), transforms[0])])
    write_file(tmp_path / "chip0.xml", format_voc([("ship", BOX)]))

    objects, problems = read_objects(tmp_path)

    assert objects == {"chip0": [("ship", BOX, "object")]} and "file not read" in problems


@pytest.mark.parametrize(
    ("bounds", "properties", "message"),
    [
        ((54.14, 3.001, 54.145, 3.002), {}, "none of its features lies on an image"),
        ((500_080, 5_999_840, 500_240, 5_999_920), {}, "outside the range of its CRS"),
        ((3.001, 54.146, 3.002, 54.147), {"class": None}, "has no class"),
    ],
)
def test_invalid_layer_error_names_file_and_cause(bounds, properties, message, transforms, tmp_path):
    feature = {"geometry": shapely.geometry.mapping(shapely.box(*bounds)), "properties": properties}
    write_file(tmp_path / "ships.geojson", json.dumps({"type": "FeatureCollection", "features": [feature]}))

    with pytest.raises(UserError, match=f"ships.geojson.*{message}"):
        read_objects(tmp_path)


def test_images_without_georeference_are_reported(tmp_path):
    write_file(tmp_path / "a.png", create_speckled_image(0)[0])
    write_layer(tmp_path / "ships.geojson", [shapely.box(3, 54, 3.1, 54.1)])

    with pytest.raises(UserError, match="no image has a georeference"):
        read_objects(tmp_path)
