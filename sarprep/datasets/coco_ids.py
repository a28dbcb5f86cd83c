"""Read the ids of a COCO file, for writing results that match it."""

import json
import os
from typing import Any

from sarprep.datasets.files import decode_text, fold_case, make_image_key, open_label_file


def read_coco_ids(path: os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the image ids by `make_image_key`, and the category ids by case-folded name."""
    with open_label_file("", os.fspath(path)) as data:
        document = json.loads(decode_text(data))
        images = {make_image_key(row["file_name"]): row["id"] for row in document["images"]}
        return images, {fold_case(row["name"]): row["id"] for row in document["categories"]}
