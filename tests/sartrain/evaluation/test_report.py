from pathlib import Path

import lxml.html
import numpy as np
from PIL import ImageColor

import sartrain
from sarprep.report.drawing import ERROR_COLOR, LABEL_COLOR
from sartrain.evaluation.chips import draw_chip
from sartrain.evaluation.external.records import ExternalResults
from sartrain.evaluation.sources import evaluate_source
from tests.sartrain.evaluation.support import create_perfect_results, write_json
from tests.support import create_speckled_image, format_dota, write_file

MARKUP_CLASSES = {"harbor": "<script>document.title=1;<b>$x^$", "ship": "=1+1"}


def test_each_error_type_has_a_gallery_that_states_its_size(demo_cache):
    rows = create_perfect_results(demo_cache, "train")[30:]
    results = write_json("a.json", [*rows, rows[0] | {"score": 0.6}])
    page = lxml.html.parse(sartrain.evaluate(results, demo_cache, "train", report=True)["report"])
    galleries = {
        gallery.getprevious().text.partition(",")[0]: len(gallery) for gallery in page.xpath("//*[@class='gallery']")
    }
    assert galleries == {"Missed: 21 of 30 shown": 21, "Duplicate: 1 of 1 shown": 1}


def test_report_of_a_run_has_its_training_curves(oriented_run):
    page = lxml.html.parse(sartrain.evaluate(oriented_run, report="a.html")["report"])
    assert {"Precision and recall", "Loss", "Validation"} <= set(page.xpath("//img/@alt"))


def test_missed_label_is_drawn_in_one_color(demo_cache):
    result = evaluate_source(ExternalResults(write_json("a.json", [])), demo_cache, "train", None)
    images = result.matches.ground_truth.images
    row = int(np.argmax(np.bincount(images)[images] == 1))  # the only object of its image
    colors = {color for _, color in draw_chip(result, object_row=row).getcolors(1 << 16)}
    assert ImageColor.getrgb(ERROR_COLOR) in colors and ImageColor.getrgb(LABEL_COLOR) not in colors


def test_names_stay_text_in_pages_and_tables(build_cache):
    for seed in range(10):
        image, objects = create_speckled_image(seed)
        name = f"=<img src=x onerror=document.title=1>{seed}"
        write_file(Path(f"data/{name}.png"), image)
        write_file(Path(f"data/{name}.txt"), format_dota([(MARKUP_CLASSES[kind], box) for kind, box in objects]))
    cache = build_cache("data")
    rows = create_perfect_results(cache, "train")
    results = write_json(
        "<script>.json", [row | {"category_name": cache.classes[1 - row["category_id"]]} for row in rows]
    )
    sartrain.evaluate(results, cache, "train", report="report.html", per_image="images.csv")
    sartrain.audit(results, cache, "audit.csv", split="train")
    for path in ("report.html", "audit.html"):
        page = lxml.html.fromstring(Path(path).read_text(encoding="utf-8"))
        assert not page.xpath("//script | //b | //*[@onerror]") and "<script>" in page.findtext(".//title")
        assert all(name in page.text_content() for name in [*MARKUP_CLASSES.values(), "onerror=document"])
        assert len(page.xpath("//img")) >= 4 and all(url.startswith("data:") for url in page.xpath("//@src"))
    for path in ("images.csv", "audit.csv"):
        assert all(line.startswith("'=") for line in Path(path).read_text().splitlines()[1:])
