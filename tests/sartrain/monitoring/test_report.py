"""The review report, in Chromium."""

import base64
import io
import json
from pathlib import Path

import lxml.html
import numpy as np
import pytest
import shapely
from PIL import Image
from rasterio.transform import Affine

import sartrain
from sartrain.monitoring.predictor import FailedInputsError
from tests.sartrain.monitoring.support import (
    HEIGHT,
    SHIPS,
    WIDTH,
    edit_geopackage,
    read_csv,
    read_layer,
    write_ais,
    write_passes,
    write_scene,
)
from tests.sartrain.scenes.support import DOVER, OPEN_SEA, simulate_sea
from tests.support import write_file

MARKUP_NAME = "=<img src=x onerror=alert(1)><!--<script>,'.tif"


def open_report(page, path="a.html"):
    page.goto(Path(path).resolve().as_uri())
    page.wait_for_function("document.querySelector('#scale').textContent")


def list_row_ids(page):
    return page.eval_on_selector_all("#detections tr[data-id]", "rows => rows.map(row => row.dataset.id)")


def list_cells(page, table):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.eval_on_selector_all(f"{table} tbody tr", script)


def save_verdicts(page):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as("verdicts.csv")
    return read_csv("verdicts.csv")


def read_data(path="a.html"):
    return json.loads(lxml.html.parse(path).getroot().get_element_by_id("data").text)


def decode_image(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


@pytest.fixture(scope="module")
def area_directory(ships_run, tmp_path_factory):
    """Five passes and a failed scene, of which the first two were searched by an earlier call without a report."""
    directory = tmp_path_factory.mktemp("area")
    options = {"out": directory / "a.gpkg", "append": True, "land": "none"}
    ais = write_ais(directory / "ais.csv", {211000001: (130, 140), 211000002: (350, 30)})
    sartrain.predict(ships_run, write_passes(directory, range(2)), ais=ais, **options)
    with pytest.raises(FailedInputsError):
        inputs = [*write_passes(directory, range(2, 5)), "missing.tif"]
        sartrain.predict(ships_run, inputs, report=directory / "a.html", **options)
    return directory


def test_table_sorts_and_filters(page, area_directory):
    rows = read_layer(area_directory / "a.gpkg")
    open_report(page, area_directory / "a.html")
    rows_by_id = {row["id"]: row for row in rows}
    assert page.locator("#detections image").count() == len(rows) == 10
    for title, name, is_descending in (
        ("Length", "length_m", True),
        ("Length", "length_m", False),
        ("Date", "time", True),
    ):
        page.click(f"#detections th:text-is('{title}')")
        values = [rows_by_id[detection_id][name] for detection_id in list_row_ids(page)]
        assert values == sorted(values, reverse=is_descending)

    score, length = (sorted(row[name] for row in rows)[5] for name in ("score", "length_m"))
    for name, value, predicate in (
        ("minScore", score, lambda row: row["score"] >= score),
        ("maxLength", length, lambda row: row["length_m"] <= length),
        ("aisStatus", "matched", lambda row: row["mmsi"]),
        ("isFixed", "false", lambda row: not row["is_fixed"]),
        ("lastDate", "2022-07-12", lambda row: row["time"] < "2022-08"),
    ):
        control = page.locator(f"[name={name}]")
        control.select_option(value) if isinstance(value, str) else control.fill(str(value))
        assert set(list_row_ids(page)) == {row["id"] for row in rows if predicate(row)} != set(), name
        page.click("[type=reset]")
        page.wait_for_selector("#row-count:text('10 of 10')")


def test_counts_by_date_follow_the_filters(page, area_directory):
    open_report(page, area_directory / "a.html")
    counts = list_cells(page, "#counts")
    assert counts[0][:5] == ["2022-06-12", "1", "8", "2", "0.250"] and counts[5][:3] == ["unknown", "1 (1 failed)", "0"]
    page.select_option("[name=isFixed]", "false")
    assert [row[4] for row in list_cells(page, "#counts")[:5]] == ["0.125"] * 5
    assert "missing.tif" in list_cells(page, "#scenes")[5][3] and "AIS, not detected" in page.inner_text("#legend")


def test_verdicts_survive_a_reload_and_are_saved(page, predict):
    scenes = [write_scene(MARKUP_NAME), write_scene("b.tif", day=1)]
    predict(scenes, "a.gpkg", report="a.html")
    open_report(page)
    ids = list_row_ids(page)
    for key in ("a", "R", "a", "ArrowUp", "u"):
        page.keyboard.press(key)
    page.click(f"[data-id='{ids[3]}'] [value=false]")
    page.reload()
    assert page.inner_text("#review-status") == "1 accepted, 2 rejected, 1 unreviewed"
    rows = save_verdicts(page)
    assert {row["id"]: row["verdict"] for row in rows} == {ids[0]: "ship", ids[1]: "false", ids[3]: "false"}
    assert {row["file"] for row in rows} == {f"'{MARKUP_NAME}", "b.tif"}
    assert list_cells(page, "#scenes")[0][0] == MARKUP_NAME and page.locator("img").count() == 0

    edit_geopackage("a.gpkg", f"UPDATE detections SET verdict = ' Ship' WHERE id = '{ids[1]}'")  # the newer verdict
    predict(scenes, "a.gpkg", report="a.html", append=True)
    page.reload()
    assert {row["id"]: row["verdict"] for row in save_verdicts(page)} == {
        ids[0]: "ship",
        ids[1]: "ship",
        ids[3]: "false",
    }


@pytest.mark.parametrize("kind", ["utm", "antimeridian", "pixels"])
def test_map_has_a_true_scale_and_selects_on_click(page, predict, kind):
    if kind == "pixels":
        scene = write_file(Path("a.png"), (simulate_sea(HEIGHT, WIDTH, SHIPS) // 2).clip(max=255).astype(np.uint8))
    elif kind == "utm":
        scene = write_scene("a.tif")
    else:
        scene = write_scene(
            "a.tif", transform=Affine(10, 0, -2000, 0, -10, 1000), crs="+proj=aeqd +lon_0=180 +lat_0=-30"
        )
    (prediction,) = predict(scene, report="a.html")
    open_report(page)

    def measure_screen_scale():
        """Return screen pixels per pixel of the scene, by the scale bar."""
        length, unit = page.inner_text("#scale").split()
        return page.locator("#scale").bounding_box()["width"] / (float(length) * {"px": 1, "m": 0.1, "km": 100}[unit])

    scale, box = measure_screen_scale(), page.locator("#symbols").bounding_box()
    for index in (1, 0):
        offset = (prediction.instances.centres[index] - (WIDTH / 2, HEIGHT / 2)) * scale
        page.mouse.click(box["x"] + box["width"] / 2 + offset[0], box["y"] + box["height"] / 2 + offset[1])
        assert prediction.rows()[index]["id"] in page.inner_text("#detail")
    page.click("#zoom-in")
    page.evaluate("new Promise(requestAnimationFrame)")
    assert measure_screen_scale() == pytest.approx(2 * scale, rel=0.02)


def test_report_without_detections_opens(page, predict):
    predict(write_scene("a.tif", []), report="a.html")
    open_report(page)
    page.keyboard.press("a")
    assert page.inner_text("#detail") == "No detections." and list_cells(page, "#counts")[0][3] == "0"


@pytest.mark.parametrize("orientation", [Affine.identity(), Affine.rotation(170) @ Affine.scale(-1, 1)])
def test_overview_and_chips_show_each_ship_at_its_position(predict, orientation):
    predict(write_scene("a.tif", transform=OPEN_SEA @ orientation), report="a.html")
    data = read_data()
    overview, detections = data["scenes"][0]["overview"], data["detections"]
    pixels, (top_left, bottom_right) = decode_image(overview["url"]), np.array(overview["corners"])
    lonlat = np.column_stack([detections["longitude"], detections["latitude"]])
    columns, rows = ((lonlat - top_left) / (bottom_right - top_left) * pixels.shape[::-1]).astype(int).T
    assert (pixels[rows, columns] > 2 * np.median(pixels[pixels > 10])).all()
    for url, outline in zip(detections["chip"], detections["outline"], strict=True):
        chip, corners = decode_image(url), np.array(outline.split(), float).reshape(4, 2)
        for end in (corners[[0, 3]].mean(axis=0), corners[[1, 2]].mean(axis=0)):  # the ends of the long axis
            x, y = ((0.6 * end + 0.4 * corners.mean(axis=0)) * len(chip) / 100).astype(int)
            assert chip[y, x] > 2 * np.median(chip)


def test_map_has_the_coastline(predict):
    predict(write_scene("a.tif", transform=DOVER @ Affine.translation(500, 500)), report="a.html")
    land = shapely.MultiPolygon([shapely.Polygon(ring) for ring in read_data()["land"]])
    assert shapely.contains_xy(land, [1.25, 1.45], [51.16, 51.05]).tolist() == [True, False]  # Kent; the strait
