import os
import shutil
from contextlib import closing
from pathlib import Path

import pyogrio
import pytest
import shapely

from sarprep import UserError
from sartrain.monitoring import geopackage
from sartrain.monitoring.predictor import FailedInputsError
from tests.sartrain.monitoring.support import (
    PLATFORM,
    SHIPS,
    connect_as_editor,
    edit_geopackage,
    find_row,
    read_layer,
    write_ais,
    write_passes,
    write_scene,
)
from tests.sartrain.scenes.support import OPEN_SEA, convert_to_lonlat
from tests.support import write_file


@pytest.fixture
def append(predict):
    return lambda inputs="in", **options: predict(inputs, "a.gpkg", append=True, **options)


def test_appending_each_pass_equals_one_batch(predict, append, searched_files):
    ais = [
        write_ais(f"{index}.csv", {211000001: (130 + 45 * index, 140), 211000002: (350, 30)}, 30 * index)
        for index in range(5)
    ]
    for index in range(5):
        write_passes("in", [index])
        (prediction,) = append(ais=ais[index])
    assert searched_files == [f"in/pass{index}.tif" for index in range(5)]
    assert find_row(prediction.rows(), PLATFORM)["is_fixed"]
    predict("in", "whole.gpkg", ais=ais)
    for name in ("detections", "scenes", "ais_unmatched"):
        assert read_layer("a.gpkg", name) == read_layer("whole.gpkg", name) != []
    assert sorted(pyogrio.list_layers("a.gpkg")[:, 0]) == ["ais_unmatched", "detections", "scenes"]
    last_ship = shapely.Point(convert_to_lonlat(OPEN_SEA, [(310, 140)])).buffer(1e-4).bounds
    assert len(pyogrio.read_arrow("a.gpkg", layer="detections", bbox=last_ship)[1]) == 1  # by the spatial index


def test_user_columns_rows_layers_and_edits_are_kept(predict, append):
    write_passes("in", range(2))
    append()
    deleted, edited = (find_row(read_layer("a.gpkg"), (x, 140))["id"] for x in (130, 175))
    edit_geopackage(
        "a.gpkg",
        f"""
        ALTER TABLE detections ADD COLUMN "my note" TEXT; ALTER TABLE scenes ADD COLUMN operator TEXT;
        UPDATE scenes SET operator = 'Ana'; DELETE FROM detections WHERE id = '{deleted}';
        UPDATE detections SET "my note" = 'tug', verdict = 'ship', length_m = 31, is_fixed = 1 WHERE id = '{edited}';
        INSERT INTO detections (geom, verdict) SELECT geom, 'ship' FROM detections LIMIT 1;
        CREATE TABLE layer_styles (style TEXT); INSERT INTO layer_styles VALUES ('red');
        """,
    )
    for indices in ([2], [3, 4]):
        write_passes("in", indices)
        append(report="a.html")
    rows = read_layer("a.gpkg")
    rows_by_id = {row["id"]: row for row in rows}
    assert len(rows) == 10 and deleted not in rows_by_id and rows_by_id[None]["verdict"] == "ship"
    assert [rows_by_id[edited][name] for name in ("my note", "verdict", "length_m", "is_fixed")] == [
        "tug",
        "ship",
        31,
        True,
    ]
    assert sum(bool(row["is_fixed"]) for row in rows) == 6 and rows_by_id[edited]["passes_covered"] == 5
    assert [row["operator"] for row in read_layer("a.gpkg", "scenes")] == ["Ana", "Ana", None, None, None]
    with closing(connect_as_editor("a.gpkg")) as connection:
        assert connection.execute("SELECT style FROM layer_styles").fetchall() == [("red",)]
    with pytest.raises(UserError, match="was edited"):
        predict("in", "a.gpkg")


def test_copied_and_touched_scenes_are_not_new(append, searched_files):
    write_passes("in", range(2))
    append()
    content = Path("a.gpkg").read_bytes()
    os.utime("in/pass0.tif")
    assert append() == append(shutil.copytree("in", "archive")) == []
    assert len(searched_files) == 2 and Path("a.gpkg").read_bytes() == content


def test_extracted_product_is_not_new(append):
    name = "S1A_IW_20220612T173329_DVP_RTC10_G_gauned_1A2B"
    write_scene(f"extracted/{name}/{name}_VV.tif")
    assert len(append(shutil.make_archive(name, "zip", "extracted"))) == 1 and append("extracted") == []


def test_new_acquisition_under_the_same_name_is_added(append):
    for day in (0, 12):
        append(write_scene("latest.tif", day=day))
    assert [row["detection_count"] for row in read_layer("a.gpkg", "scenes")] == [2, 2]


def test_changed_scene_replaces_its_rows_unless_the_file_was_edited(append):
    append(write_scene("a.tif"))
    append(write_scene("a.tif", SHIPS[:1]))
    assert len(read_layer("a.gpkg")) == len(read_layer("a.gpkg", "scenes")) == 1
    edit_geopackage("a.gpkg", "UPDATE detections SET verdict = 'ship'")
    with pytest.raises(FailedInputsError, match="have changed since"):
        append(write_scene("a.tif"))
    assert [row["verdict"] for row in read_layer("a.gpkg")] == ["ship"]
    append("a.tif", overwrite=True)
    assert [row["verdict"] for row in read_layer("a.gpkg")] == [None, None]


def test_failed_scene_is_retried(append):
    write_scene("in/a.tif")
    write_file(Path("in/b.tif"), "an incomplete download")
    for _ in range(2):
        with pytest.raises(FailedInputsError, match=r"b\.tif"):
            append()
        assert [row["status"] for row in read_layer("a.gpkg", "scenes")] == ["searched", "failed"]
    write_scene("in/b.tif", day=1)
    append()
    assert [row["status"] for row in read_layer("a.gpkg", "scenes")] == ["searched", "searched"]


def test_late_ais_and_structures_apply_to_earlier_scenes(append, searched_files):
    append(write_scene("in/a.tif"))
    structures = "longitude,latitude\n{},{}\n".format(*convert_to_lonlat(OPEN_SEA, SHIPS)[1])
    append(ais=write_ais("ais.csv", {211000001: SHIPS[0]}), structures=write_file(Path("rigs.csv"), structures))
    assert len(searched_files) == 1
    append(write_scene("in/b.tif", day=1))
    rows = read_layer("a.gpkg")
    assert [find_row(rows[:2], pixel)["mmsi"] for pixel in SHIPS] == [211000001, None]
    assert [find_row(pair, pixel)["is_fixed"] for pair in (rows[:2], rows[2:]) for pixel in SHIPS] == [False, True] * 2


def test_ais_for_the_rest_of_a_partly_covered_scene_completes_it(append):
    def write_clipped_ais(name, first_mmsi, ship):
        undetected_ships = {first_mmsi + index: (ship[0], 5 * index) for index in range(1, 12)}
        return write_ais(name, {first_mmsi: ship} | undetected_ships)

    ships = [(30, 140), (370, 140)]
    append(write_scene("in/a.tif", ships), ais=(west := write_clipped_ais("west.csv", 211000100, ships[0])))
    assert read_layer("a.gpkg", "scenes")[0]["ais_coverage"] == "partial"
    append(ais=west)
    append(ais=write_clipped_ais("east.csv", 211000200, ships[1]))
    assert [find_row(read_layer("a.gpkg"), ship)["mmsi"] for ship in ships] == [211000100, 211000200]
    assert read_layer("a.gpkg", "scenes")[0]["ais_coverage"] == "covered"
    assert len(read_layer("a.gpkg", "ais_unmatched")) == 22


def test_interrupted_append_leaves_the_file_and_resumes(append, searched_files, monkeypatch):
    write_passes("in", range(2))
    append()
    content, insert_layers = Path("a.gpkg").read_bytes(), geopackage.insert_layers
    write_passes("in", [2, 3])

    def insert_and_interrupt(*arguments):
        insert_layers(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(geopackage, "insert_layers", insert_and_interrupt)
        append()
    assert Path("a.gpkg").read_bytes() == content
    assert len(append()) == 2 and len(searched_files) == 4 and len(read_layer("a.gpkg")) == 8
    assert sorted(os.listdir()) == ["a.gpkg", "in"]


def test_edit_during_the_append_is_not_lost(append, monkeypatch):
    append(write_scene("a.tif"))
    monkeypatch.setattr(
        geopackage, "insert_layers", lambda *_: edit_geopackage("a.gpkg", "UPDATE detections SET verdict = 'ship'")
    )
    with pytest.raises(UserError, match="was modified"):
        append(write_scene("b.tif", day=1))
    assert [row["verdict"] for row in read_layer("a.gpkg")] == ["ship", "ship"]


def test_omitted_append_does_not_discard_earlier_scenes(predict, append):
    paths = write_passes("in", range(2))
    for path in paths:
        append(path)
    with pytest.raises(UserError, match="1 scene that the inputs do not include"):
        predict(paths[1], "a.gpkg")
    assert len(predict("in", "a.gpkg")) == 2


def test_foreign_file_is_refused(append):
    scene = write_scene("a.tif")
    pyogrio.raw.write("a.gpkg", shapely.to_wkb([shapely.Point(0, 0)]), [], [], geometry_type="Point", crs="EPSG:4326")
    with pytest.raises(UserError, match="has no layer detections"):
        append(scene)
    write_file(Path("a.gpkg"), "text")
    with pytest.raises(UserError, match=r"Cannot read a\.gpkg"):
        append(scene)
