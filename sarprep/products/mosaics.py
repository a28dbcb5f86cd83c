"""Joining the tiles of one export into one product, by their georeferences, so that a ship on a seam is whole."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sarprep.products.base import Product
from sarprep.products.measurements import drop_ancillary_images, filter_image_files, group_by_acquisition
from sarprep.raster.base import MAX_GRID_ERROR_PIXELS, MAX_PIXELS
from sarprep.raster.names import get_polarisation_rank, parse_path_polarisation
from sarprep.utils.errors import ImageError

DATE_PATTERN = re.compile(r"(?:19|20)\d\d[-_]?[01]\d[-_]?[0-3]\d(?:T\d{6})?")
MAX_TILE_COUNT = 256  # all are open at once


class _Tile(NamedTuple):
    product: Product
    acquisition_key: tuple[object, ...]
    bounds: np.ndarray  # x0 y0 x1 y1 in pixels, from the origin of the CRS


def _is_plain_tiff(product: Product) -> bool:
    return type(product) is Product and product.path.lower().endswith((".tif", ".tiff"))


def _read_tile(product: Product) -> _Tile | None:
    """Return None unless `product` holds measurements on a north-up grid. An 8-bit tile is usually a dataset's."""
    from sarprep.raster.gdal_io import open_local_dataset

    with suppress(ImageError), open_local_dataset(product.path) as dataset:  # the search reports an error
        x_step, x_skew, west, y_skew, y_step, north = dataset.transform[:6]
        if dataset.crs and dataset.dtypes[0] != "uint8" and x_step and y_step and not (x_skew or y_skew):
            origin = np.array([west / x_step, north / y_step])
            key = dataset.crs.to_wkt(), f"{x_step:.7g} {y_step:.7g}", dataset.dtypes, dataset.descriptions
            bounds = np.append(origin, origin + dataset.shape[::-1])
            return _Tile(product, (*key, product.read_metadata(dataset).start_time), bounds)
    return None


def _find_mosaics(tiles: Sequence[_Tile]) -> Iterator[list[Product]]:
    """Yield each set of `tiles` that is connected by shared edges. Overlapping tiles may be several acquisitions."""
    import shapely

    bounds = np.array([tile.bounds for tile in tiles])
    if len(np.unique(bounds, axis=0)) < len(bounds):  # the pairs of copies would be quadratic in number
        return
    first, second = shapely.STRtree(boxes := shapely.box(*bounds.T)).query(boxes, "dwithin", MAX_GRID_ERROR_PIXELS)
    overlaps = np.minimum(bounds[first, 2:], bounds[second, 2:]) - np.maximum(bounds[first, :2], bounds[second, :2])
    offsets = bounds[first, :2] - bounds[second, :2]
    is_aligned = (np.abs(offsets - offsets.round()) <= MAX_GRID_ERROR_PIXELS).all(axis=1)
    dimension_counts = (overlaps > MAX_GRID_ERROR_PIXELS).sum(axis=1)  # 1 for a shared edge, and 2 for a shared area
    is_edge = is_aligned & (dimension_counts == 1)
    if not is_edge.any():
        return
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(is_edge.sum()), (first[is_edge], second[is_edge])), (len(tiles), len(tiles)))
    _, labels = connected_components(graph)
    is_conflict = (dimension_counts == 2) & (first != second) & (labels[first] == labels[second])
    for label in np.setdiff1d(labels[first[is_edge]], labels[first[is_conflict]]):
        rows = np.flatnonzero(labels == label)
        if len(rows) <= MAX_TILE_COUNT and np.ptp(bounds[rows].reshape(-1, 2), axis=0).prod() <= MAX_PIXELS:
            yield [tiles[row].product for row in rows.tolist()]


def merge_abutting_products(products: Sequence[Product]) -> list[Product]:
    """Return `products` with each set of abutting GeoTIFFs of one directory, date and format as one product."""
    candidates, groups = defaultdict(list), defaultdict(list)
    for product in products:
        if _is_plain_tiff(product):
            directory, name = os.path.split(os.path.abspath(product.path))
            polarisations = tuple(map(parse_path_polarisation, product.measurement_paths))
            candidates[directory, *DATE_PATTERN.findall(name), polarisations].append(product)
    for name_key, members in candidates.items():
        for tile in filter(None, map(_read_tile, members if len(members) > 1 else ())):
            groups[name_key, tile.acquisition_key].append(tile)
    mosaics: dict[Product, Product] = {}
    for parts in (parts for tiles in groups.values() if len(tiles) > 1 for parts in _find_mosaics(tiles)):
        paths = [path for part in parts for path in part.measurement_paths]
        paths.sort(key=lambda path: (get_polarisation_rank(parse_path_polarisation(path)), path))
        mosaics |= dict.fromkeys(parts, Product(tuple(paths)))
    return list(dict.fromkeys(mosaics.get(product, product) for product in products)) if mosaics else list(products)


def find_mosaic(product: Product) -> Product:
    """Return the product that `merge_abutting_products` names after `product`, from the files of its directory."""
    directory, name = os.path.split(product.path)
    if not (_is_plain_tiff(product) and os.path.isdir(directory)):
        return product
    names = [each for each in os.listdir(directory) if DATE_PATTERN.findall(each) == DATE_PATTERN.findall(name)]
    paths = [os.path.join(directory, each) for each in drop_ancillary_images(directory, filter_image_files(names))]
    mosaics = merge_abutting_products(group_by_acquisition(paths))
    return next((mosaic for mosaic in mosaics if mosaic.path == product.path), product)
