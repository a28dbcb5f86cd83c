"""Images of a searched scene: the `--picture` file, and the report's overview and chips."""

import base64
import io
from typing import Any

import cv2
import numpy as np
from PIL import Image

from sarprep.report.drawing import DETECTION_COLOR, draw_outlines
from sartrain.scenes.result import Chip, Overview, SceneResult

COASTLINE_COLOR = (64, 200, 255)
MAX_OVERVIEW_SIDE = 2000
MAX_CHIP_SIDE = 128
OVERVIEW_GAMMA_TABLE = np.rint(255 * np.linspace(0, 1, 256) ** 0.65).astype(np.uint8)  # the sea must show on a dark map
JPEG_QUALITY = 75
WARP_GRID_SIZE = 33  # nodes along each side of the grid on which the Mercator warp is evaluated
MAX_WARP_LATITUDE = 89
DATA_URL_PREFIX = "data:image/jpeg;base64,"


def encode_picture(result: SceneResult, suffix: str) -> bytes:
    """Return a PNG or JPEG file of the scene's overview, with its coastline and detections."""
    overview, instances = result.overview, result.instances
    assert overview
    pixels = cv2.cvtColor(overview.pixels, cv2.COLOR_GRAY2RGB)
    if overview.land_mask is not None:
        land = overview.land_mask.view(np.uint8)
        pixels[land > cv2.erode(land, np.ones((3, 3), np.uint8))] = COASTLINE_COLOR
    prefixes = [f"{name} " if len(result.classes) > 1 else "" for name in result.classes]
    captions = [
        f"{prefixes[label]}{score:.2f}" for label, score in zip(instances.labels, instances.scores, strict=True)
    ]
    picture = Image.fromarray(pixels)
    draw_outlines(picture, (instances.outlines - overview.origin) * overview.scale, DETECTION_COLOR, captions)
    picture.save(buffer := io.BytesIO(), "PNG" if suffix.lower() == ".png" else "JPEG", compress_level=1)
    return buffer.getvalue()


def _limit_size(pixels: np.ndarray, max_side: int) -> np.ndarray:
    scale = max_side / max(pixels.shape)
    if scale >= 1:
        return pixels
    size = [max(round(scale * side), 1) for side in pixels.shape[::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def _encode_data_url(pixels: np.ndarray, max_side: int) -> str:
    options = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    _, data = cv2.imencode(".jpg", _limit_size(pixels, max_side), options)
    return DATA_URL_PREFIX + base64.b64encode(data.tobytes()).decode()


def downsample_data_url(url: str, max_side: int) -> str:
    data = np.frombuffer(base64.b64decode(url.removeprefix(DATA_URL_PREFIX)), np.uint8)
    pixels = cv2.imdecode(data, cv2.IMREAD_GRAYSCALE)
    assert pixels is not None
    return url if max(pixels.shape) <= max_side else _encode_data_url(pixels, max_side)


def _convert_to_lonlat(result: SceneResult, pixels: np.ndarray) -> np.ndarray:
    """As `Georeference.to_lonlat`, with longitudes that are continuous across the antimeridian."""
    assert result.georeference
    lonlat = result.georeference.to_lonlat(pixels)
    lonlat[:, 0] -= 360 * np.round((lonlat[:, 0] - lonlat[0, 0]) / 360)
    return lonlat


def _compute_flips(result: SceneResult) -> np.ndarray:
    """Return -1 for x and for y if that axis must be mirrored to put east to the right and north up, and else 1."""
    if not result.georeference:
        return np.ones(2, int)
    origin, right, below = _convert_to_lonlat(result, np.array([[0, 0], [result.width, 0], [0, result.height]]))
    (east_x, north_x), (east_y, north_y) = right - origin, below - origin
    is_mirrored = east_x * north_y - north_x * east_y > 0
    y_flip = -1 if north_y > 0 else 1
    return np.array([-y_flip if is_mirrored else y_flip, y_flip])


def _encode_chip(chip: Chip, outline: np.ndarray, flips: np.ndarray) -> tuple[str, str]:
    """Return the chip's data URL, and the outline as SVG points in a view box of 100 units that holds the chip."""
    size = np.array(chip.pixels.shape[::-1])
    points = 50 + 100 * flips * ((outline - chip.origin) * chip.scale - size / 2) / size.max()
    url = _encode_data_url(np.ascontiguousarray(chip.pixels[:: flips[1], :: flips[0]]), MAX_CHIP_SIDE)
    return url, " ".join(f"{value:.1f}" for value in points.ravel().tolist())


def _create_grid(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(xs, ys), axis=2).reshape(-1, 2)


def _warp_to_mercator(result: SceneResult, overview: Overview, corners: np.ndarray) -> dict[str, Any] | None:
    """Return the overview on a north-up Mercator grid, or None for a scene at a pole."""
    assert result.georeference
    lonlat = _convert_to_lonlat(result, _create_grid(*np.linspace(corners[0], corners[1], WARP_GRID_SIZE).T))
    (west, south), (east, north) = lonlat.min(axis=0), lonlat.max(axis=0)
    if max(-south, north) > MAX_WARP_LATITUDE or east - west > 180:
        return None
    top, bottom = np.arcsinh(np.tan(np.radians([north, south])))
    extent = np.array([np.radians(east - west), top - bottom])
    pixels = _limit_size(overview.pixels, MAX_OVERVIEW_SIDE)
    width, height = np.ceil(max(pixels.shape) * extent / extent.max()).astype(int).tolist()

    longitudes = np.linspace(west, east, WARP_GRID_SIZE)
    latitudes = np.degrees(np.arctan(np.sinh(np.linspace(top, bottom, WARP_GRID_SIZE))))
    file_pixels = result.georeference.to_pixels(_create_grid(longitudes, latitudes))
    nodes = (file_pixels - corners[0]) / (corners[1] - corners[0]) * pixels.shape[::-1] - 0.5
    nodes = nodes.reshape(WARP_GRID_SIZE, WARP_GRID_SIZE, 2).astype(np.float32)
    rows, columns = (_create_interpolation_matrix(length) for length in (height, width))
    map_x, map_y = (rows @ nodes[..., axis] @ columns.T for axis in (0, 1))
    warped = cv2.remap(cv2.LUT(pixels, OVERVIEW_GAMMA_TABLE), map_x, map_y, cv2.INTER_LINEAR)
    return {"url": _encode_data_url(warped, MAX_OVERVIEW_SIDE), "corners": [[west, north], [east, south]]}


def _create_interpolation_matrix(length: int) -> np.ndarray:
    """Return the (length, WARP_GRID_SIZE) linear weights of the grid's nodes at the centres of `length` pixels."""
    positions = (np.arange(length) + 0.5) / length * (WARP_GRID_SIZE - 1)
    return (1 - np.abs(positions[:, None] - np.arange(WARP_GRID_SIZE))).clip(0).astype(np.float32)


def _encode_overview(result: SceneResult) -> dict[str, Any] | None:
    """Return its data URL, and its top left and bottom right corners in degrees or else in the file's pixels."""
    overview = result.overview
    assert overview
    corners = np.array([overview.origin, overview.origin + overview.pixels.shape[::-1] / overview.scale])
    if result.georeference:
        return _warp_to_mercator(result, overview, corners)
    return {"url": _encode_data_url(overview.pixels, MAX_OVERVIEW_SIDE), "corners": corners.tolist()}


def create_preview(result: SceneResult, keep_overview: bool) -> dict[str, Any]:
    """Return JSON values: `overview` or None, and `chips`, with a data URL and an outline for each detection."""
    flips, outlines = _compute_flips(result), result.instances.outlines
    return {
        "overview": _encode_overview(result) if keep_overview else None,
        "chips": [
            _encode_chip(chip, outline, flips) for chip, outline in zip(result.chips or [], outlines, strict=True)
        ],
    }
