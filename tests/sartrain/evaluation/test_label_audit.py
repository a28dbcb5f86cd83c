import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sartrain
from sarprep import UserError
from sartrain.evaluation.suspects import find_suspects
from sartrain.structures.instances import Instances
from tests.sartrain.evaluation.support import create_ground_truth, create_perfect_results, invoke_cli, write_json
from tests.support import hash_files


def test_suspects_of_one_image():
    ships = np.array([[x, 20, x + 30, 32] for x in range(10, 500, 70)], float)
    prior = np.zeros((60, 520), bool)
    for x0, y0, x1, y1 in ships[:6].astype(int):
        prior[y0:y1, x0:x1] = True
    # Correct to a pixel, shifted off its ship, shrunk, of another class, ignored, and on empty sea. Ship 5 has none.
    boxes = [ships[0] + 1, ships[1] + (0, 14, 0, 14), ships[2] - (0, 0, 18, 0), ships[3], ships[4] + 5, ships[6]]
    labels = create_ground_truth(boxes, labels=[0, 0, 0, 1, 0, 0], ignored=np.arange(6) == 4)
    # The last detection is a fragment of the first ship.
    detections = Instances(np.vstack([ships[:6], ships[0] - (0, 0, 20, 0)]), np.linspace(0.9, 0.8, 7), np.zeros(7, int))
    image = np.where(prior, 200, 20).astype(np.uint8)
    suspects = find_suspects(labels, detections, image, prior)
    assert [(suspect.kind, suspect.label_row, suspect.detection_row) for suspect in suspects] == [
        ("misplaced", 1, 1),
        ("misplaced", 2, 2),
        ("misclassified", 3, 3),
        ("spurious", 5, -1),
        ("missing", -1, 5),
    ]
    scores_without_prior = {
        suspect.kind: suspect.score for suspect in find_suspects(labels, detections, image, prior & False)
    }
    assert scores_without_prior["missing"] < suspects[-1].score
    undetected = find_suspects(labels[[0, 5]], detections[:0], image, prior & False)
    assert undetected[0].score < 0.5 < undetected[1].score  # the first is visible
    assert find_suspects(labels[5], detections[:0], image, prior, recall=0.4)[0].score == pytest.approx(0.4)


def test_audit_ranks_corrupted_labels_first_and_changes_nothing(oriented_run, demo_cache, build_cache):
    directory = Path(shutil.copytree(demo_cache.manifest.source.folder, "data"))
    document = json.loads((directory / "annotations.json").read_text())
    deleted, moved = [row for row in document["annotations"] if row["category_id"] == 0][:60:30]
    x, y, width, height = moved["bbox"]
    document["annotations"].remove(deleted)
    moved |= {"bbox": [x + width / 2, y + height / 2, width, height], "segmentation": []}
    write_json(directory / "annotations.json", document)
    cache = build_cache(directory)
    digests = hash_files(directory), hash_files(cache.url)

    summary = json.loads(invoke_cli("audit", oriented_run.folder, "--cache", cache.url, "--out=audit.csv", "--json"))
    rows = list(csv.DictReader(Path("audit.csv").read_text().splitlines()))
    assert list(rows[0])[:7] == ["image", "x0", "y0", "x1", "y1", "kind", "score"]
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True) and summary["images"] == len(cache)
    # The tiny model confuses classes, so only the other kinds are ranked here.
    top_rows = [(int(row["image"]), row["kind"]) for row in rows if row["kind"] != "misclassified"][:10]
    assert {(deleted["image_id"], "missing"), (moved["image_id"], "misplaced")} <= set(top_rows)
    assert Path("audit.html").read_text().count("<img") == min(len(rows), 200)
    assert (hash_files(directory), hash_files(cache.url)) == digests


def test_correct_labels_have_no_suspects(demo_cache):
    results = write_json("a.json", create_perfect_results(demo_cache))
    assert sartrain.audit(results, demo_cache, "audit.csv")["rows"] == []
    Path("audit.csv").write_text("the user's notes")
    with pytest.raises(UserError, match="--overwrite"):
        sartrain.audit(results, demo_cache, "audit.csv")
    with pytest.raises(UserError, match=r"with \.csv"):
        sartrain.audit(results, demo_cache, "audit.xlsx")
