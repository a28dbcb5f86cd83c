"""Rational polynomial coefficients (RPCs)."""

import re
from typing import Any

import numpy as np
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer

from sarprep.geo.geoid import compute_geoid_heights
from sarprep.raster.archives import read_file
from sarprep.raster.base import translate_read_errors
from sarprep.raster.gdal_io import find_rpb_sidecar

RPB_SCALAR_FIELDS = {
    f"{axis}_{parameter}": f"{axis}{rpb_parameter}"
    for axis in ("line", "samp", "lat", "long", "height")
    for parameter, rpb_parameter in (("off", "Offset"), ("scale", "Scale"))
}
RPB_LIST_FIELDS = {
    f"{axis}_{part.lower()}_coeff": f"{axis}{part}Coef" for axis in ("line", "samp") for part in ("Num", "Den")
}


def read_rpcs(dataset: Any, path: str) -> RPC | None:
    """Return the RPCs of the image at `path`, from `dataset` or from a sidecar that GDAL cannot parse."""
    if (sidecar_path := find_rpb_sidecar(path)) is None:
        return dataset.rpcs
    with translate_read_errors(sidecar_path):
        entries = dict(re.findall(r"(\w+)\s*=\s*\(?([^;=()]*)\)?\s*;", read_file(sidecar_path).decode("latin-1")))
        if missing_keys := {*RPB_SCALAR_FIELDS.values(), *RPB_LIST_FIELDS.values()} - entries.keys():
            raise ValueError(f"it has no {min(missing_keys)}")
        scalars = {field: float(entries[key].split()[0]) for field, key in RPB_SCALAR_FIELDS.items()}
        lists = {field: list(map(float, entries[key].split(","))) for field, key in RPB_LIST_FIELDS.items()}
        return RPC(**scalars, **lists)


def apply_rpcs(rpcs: RPC, pixels: np.ndarray) -> np.ndarray:
    """Return the longitude and latitude of (n, 2) `pixels` on the geoid, or at the RPCs' nearest valid height."""
    (sea_level,) = compute_geoid_heights(np.array([[rpcs.long_off, rpcs.lat_off]]))
    height = np.clip(sea_level, rpcs.height_off - rpcs.height_scale, rpcs.height_off + rpcs.height_scale)
    with RPCTransformer(rpcs, RPC_PIXEL_ERROR_THRESHOLD=0.001, RPC_MAX_ITERATIONS=50) as transformer:
        return np.array(transformer.xy(pixels[:, 1], pixels[:, 0], np.full(len(pixels), height), offset="ul")).T
