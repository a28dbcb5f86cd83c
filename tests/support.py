"""Small generated datasets, and functions that run the commands and compare caches."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import rasterio
from PIL import Image
from typer.testing import CliRunner

from sarprep.store.cache import open_cache
from sarprep.utils.hashing import hash_bytes

ROOT = Path(__file__).parent.parent
LOOPBACK = "127.0.0.1"
CLASSES = ("harbor", "ship")


def create_speckled_image(seed, height=48, width=64):
    """Return an image and its (class, box) objects. Coordinates are multiples of 8, exact in every format."""
    rng = np.random.default_rng(seed)
    image = rng.rayleigh(25, (height, width))
    objects = []
    for x in (8, 32)[: 1 + seed % 2]:
        y = 8 * int(rng.integers(1, 4))
        image[y : y + 8, x : x + 16] = rng.normal(225, 25, (8, 16))
        objects.append((CLASSES[(seed + x // 32) % 2], (x, y, x + 16, y + 8)))
    return image.clip(0, 255).astype(np.uint8), objects


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_tiff(path, values, **profile):
    bands = values.reshape(-1, *values.shape[-2:])
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.open(path, "w", "GTiff", dtype=bands.dtype, **shape, **profile) as file:
        file.write(bands)
    return path


def format_voc(objects, extra=""):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    items = (f"<object>\n<name>{n}</name>{extra}<bndbox>{corners.format(*b)}</bndbox></object>" for n, b in objects)
    return f"<annotation>\n<filename>wrong.jpg</filename>{''.join(items)}</annotation>"


def format_coco(images, first_id=0):
    """`images` maps file names to objects."""
    rows = [(index, name, box) for index, objects in enumerate(images.values()) for name, box in objects]
    document = {
        "images": [{"id": first_id + index, "file_name": file} for index, file in enumerate(images)],
        "categories": [{"id": first_id + label, "name": name} for label, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": first_id + n, "category_id": first_id + CLASSES.index(c), "bbox": [x, y, r - x, b - y]}
            for n, c, (x, y, r, b) in rows
        ],
    }
    return json.dumps(document, indent=1)


def format_yolo(objects, height=48, width=64):
    return "".join(
        f"{CLASSES.index(n)} {(x + r) / 2 / width:.6f} {(y + b) / 2 / height:.6f} "
        f"{(r - x) / width:.6f} {(b - y) / height:.6f}\n"
        for n, (x, y, r, b) in objects
    )


def format_dota(objects):
    return "".join(f"{x} {y} {r} {y} {r} {b} {x} {b} {name} 0\n" for name, (x, y, r, b) in objects)


def make_dataset(root, label_format="voc", count=10, size=(48, 64)):
    labelled = {}
    for seed in range(count):
        image, labelled[f"im{seed}.png"] = create_speckled_image(seed, *size)
        write_file(root / f"images/im{seed}.png", image)
        if label_format != "coco":
            text = {"voc": format_voc, "yolo": format_yolo, "dota": format_dota}[label_format](
                labelled[f"im{seed}.png"]
            )
            write_file(root / f"labels/im{seed}.{'xml' if label_format == 'voc' else 'txt'}", text)
    if label_format == "coco":
        write_file(root / "labels/all.json", format_coco(labelled))
    if label_format == "yolo":
        write_file(root / "data.yaml", f"names: {list(CLASSES)}\n")
    return root


def read_cache_content(url):
    """Return everything that a reader of the cache can observe, except the source path."""
    cache = open_cache(url)
    layers = cache.manifest.layers
    samples = {
        sample.name: (
            sample.split,
            sample.boxes.tolist(),
            sample.labels.tolist(),
            {layer: hash_bytes(np.ascontiguousarray(cache.read_layer(layer, sample.index))) for layer in layers},
        )
        for sample in cache
    }
    return samples, cache.classes, cache.brightness, cache.dbscan.iou, cache.adjacency.tolist()


def hash_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(directory)): hash_bytes(path.read_bytes()) for path in paths}


def get_executable(name):
    return str(Path(sys.executable).with_name(name))


def start_command(name, *arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([get_executable(name), *map(str, arguments)], **pipes | options)


def run_command(name, *arguments, should_fail=False, **options):
    """Return standard output, or standard error if `should_fail`."""
    stdout, stderr = (process := start_command(name, *arguments, **options)).communicate()
    assert (process.returncode != 0) == should_fail and "Traceback" not in stderr, stderr
    return stderr if should_fail else stdout


def invoke_app(app, *arguments):
    """Run a Typer `app` in this process, and return its standard output. A `UserError` propagates."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def flip_byte(path, offset=10, keep_mtime=False):
    status, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    if keep_mtime:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def find_free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def create_rectangles(seed, count):
    """Return (count, 4, 2) corners of random rectangles, in OpenCV's order."""
    rng = np.random.default_rng(seed)
    shapes = zip(
        rng.uniform(40, 110, (count, 2)), rng.uniform(6, 60, (count, 2)), rng.uniform(0, 180, count), strict=True
    )
    return np.array([cv2.boxPoints((tuple(centre), tuple(sides), angle)) for centre, sides, angle in shapes])
