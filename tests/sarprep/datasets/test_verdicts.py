import numpy as np
import pyarrow as pa
import pyogrio
import pytest
import rasterio
import shapely

from sarprep import UserError
from tests.sarprep.datasets.test_map_labels import UTM, to_map
from tests.support import write_file, write_tiff

TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 6_000_000)
CORNERS = np.array([[8, 12], [24, 4], [27, 10], [11, 18]])
OFFSETS = {"a": (280, 290), "b": (330, 320), "c": (240, 250), "d": (800, 40), "e": (700, 560)}


def create_detection(detection_id, verdict=None, scene_id="s0"):
    corners = CORNERS + OFFSETS[detection_id[0]]
    box = dict(zip(("x0", "y0", "x1", "y1"), shapely.Polygon(corners).bounds, strict=True))
    columns = {f"corner{n}_{axis}": float(corners[n - 1, i]) for n in (1, 2, 3, 4) for i, axis in enumerate("xy")}
    identity = {"id": detection_id, "verdict": verdict, "scene_id": scene_id, "class": "ship"}
    return identity | box | columns | {"geometry": to_map(shapely.Polygon(corners), TRANSFORM).wkb}


@pytest.fixture
def write_review(tmp_path):
    """Return a function that writes area.gpkg for `detections`, with an image for each scene that they name."""

    def write(detections):
        scenes = []
        for seed, scene_id in enumerate(sorted({row["scene_id"] for row in detections if "scene_id" in row})):
            image = np.random.default_rng(seed).rayleigh(20, (600, 900)).astype(np.uint8)
            for x, y in OFFSETS.values():
                image[y + 8 : y + 14, x + 12 : x + 24] = 230
            path = write_tiff(tmp_path / f"{scene_id}/scene.tif", image, crs=UTM, transform=TRANSFORM)
            footprint = to_map(shapely.box(0, 0, 900, 600), TRANSFORM)
            scenes.append({"scene_id": scene_id, "file": "scene.tif", "path": str(path), "geometry": footprint.wkb})
        for layer, rows in (("detections", detections), ("scenes", scenes)):
            table = pa.Table.from_pylist(rows)
            table = table.cast(
                pa.schema((f.name, pa.string() if f.type == pa.null() else f.type) for f in table.schema)
            )
            options = {"geometry_name": "geometry", "geometry_type": "Polygon", "crs": "EPSG:4326"}
            pyogrio.write_arrow(table, tmp_path / "area.gpkg", layer=layer, **options)
        return tmp_path / "area.gpkg"

    return write


def get_scene_boxes(cache, attribute):
    """Return the boxes of all crops in scene pixels."""
    offsets = cache.read_table("images").select(["left", "top"]).to_pylist()
    return {
        tuple((box + [offset["left"], offset["top"]] * 2).tolist())
        for sample, offset in zip(cache, offsets, strict=True)
        for box in getattr(sample, attribute)
    }


def get_box(detection_id):
    return shapely.Polygon(CORNERS + OFFSETS[detection_id]).bounds


def test_verdicts_become_objects_negatives_and_ignore_regions(write_review, build_cache, tmp_path):
    verdicts = {"a": " Ship", "b": "ship", "c": None, "d": None, "e": ""}
    source = write_review([create_detection(*item) for item in verdicts.items()])
    csv = write_file(
        tmp_path / "verdicts.csv", "\ufeffid;verdict;score\r\nb;FALSE;0,5\r\nd;false;1\r\na;;1\r\nz;ship;1\r\n"
    )

    cache = build_cache(source, verdicts=csv)

    assert [(sample.split, sample.image.shape) for sample in cache] == [("train", (256, 256))] * 2
    assert get_scene_boxes(cache, "boxes") == {get_box("a")}
    assert get_scene_boxes(cache, "negative_boxes") == {get_box("b"), get_box("d")}
    assert get_scene_boxes(cache, "ignored_boxes") == {get_box("c")}
    sample = cache["scene_192_448_192_448"]
    assert sample.oriented_boxes[0] == pytest.approx(CORNERS + OFFSETS["a"] - 192, abs=0.01)
    assert (sample.image[106:112, 100:112] == 230).all()
    assert cache.manifest.counts["problems"] == {"verdict without detection": 1}


def test_moved_and_hand_drawn_features_use_their_geometry(write_review, build_cache):
    moved = create_detection("a", "ship") | {"geometry": create_detection("b")["geometry"]}

    cache = build_cache(write_review([moved, {"geometry": create_detection("e")["geometry"]}]))

    assert get_scene_boxes(cache, "boxes") == {get_box("b"), get_box("e")} and cache.classes == ["ship"]


def test_further_verdicts_keep_existing_crops_and_few_scenes_all_train(write_review, build_cache):
    first = [create_detection("a", "ship")]
    names = {sample.name for sample in build_cache(write_review(first))}

    cache = build_cache(write_review([*first, create_detection("e", "false"), create_detection("d", "ship", "s1")]))

    assert [sample.split for sample in cache] == ["train"] * 3
    assert any(sample.name.endswith(name) for sample in cache for name in names)


@pytest.mark.parametrize(
    ("verdict", "csv", "message"),
    [
        ("false", None, r"verdict ship \(1 are false\)"),
        ("maybe", None, "detection a: the verdict 'maybe'"),
        (None, "id,verdict\nz,ship", "No id in .*verdicts.csv, such as z"),
        (None, "id,verdict\na,ship\na,false", "line 3, the id a"),
        (None, "id,label\na,ship", "columns id and verdict"),
    ],
)
def test_invalid_review_is_rejected(verdict, csv, message, write_review, build_cache, tmp_path):
    source = write_review([create_detection("a", verdict)])

    with pytest.raises(UserError, match=message):
        build_cache(source, verdicts=csv and write_file(tmp_path / "verdicts.csv", csv))


def test_missing_scene_is_named_unless_it_lies_beside_the_geopackage(write_review, build_cache, tmp_path):
    source = write_review([create_detection("a", "ship")])
    moved = (tmp_path / "s0/scene.tif").rename(tmp_path / "moved.tif")
    with pytest.raises(UserError, match=r"s0/scene\.tif, which is not a local file"):
        build_cache(source)

    moved.rename(tmp_path / "scene.tif")

    assert get_scene_boxes(build_cache(source), "boxes") == {get_box("a")}


def test_verdicts_option_requires_a_geopackage(source, build_cache, tmp_path):
    with pytest.raises(UserError, match=r"--verdicts .*requires"):
        build_cache(source, verdicts=write_file(tmp_path / "verdicts.csv", "id,verdict"))
