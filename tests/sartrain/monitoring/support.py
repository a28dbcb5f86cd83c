"""Small georeferenced scenes with ships at known pixels, and readers of the outputs."""

import csv
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyogrio
import rasterio

from tests.sartrain.scenes.support import OPEN_SEA, UTM, convert_to_lonlat, simulate_sea
from tests.support import write_file, write_tiff

HEIGHT, WIDTH = 200, 400
PLATFORM = (60, 60)
SHIPS = [(100, 140), (300, 100)]
FIRST_TIME = datetime(2022, 6, 12, 17, 33, 29)


def write_scene(path, ships=SHIPS, day=0, transform=OPEN_SEA, crs=UTM):
    """Write a GeoTIFF of amplitudes that was acquired `day` days after `FIRST_TIME`."""
    path = write_tiff(Path(path), simulate_sea(HEIGHT, WIDTH, ships), crs=crs, transform=transform)
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(ACQUISITION_START_TIME=(FIRST_TIME + timedelta(day)).isoformat())
    return path


def write_passes(directory, indices):
    """Write passes that are 30 days apart. Each shows `PLATFORM`, and a ship at a position of its own."""
    return [
        write_scene(f"{directory}/pass{index}.tif", [PLATFORM, (130 + 45 * index, 140)], 30 * index)
        for index in indices
    ]


def write_ais(path, pixels_by_mmsi, day=0):
    """Write NOAA's columns for stationary ships that report every two minutes around the acquisition."""
    lines = ["MMSI,BaseDateTime,LAT,LON,SOG,COG,Heading,VesselName,Length"]
    for mmsi, pixel in pixels_by_mmsi.items():
        ((longitude, latitude),) = convert_to_lonlat(OPEN_SEA, [pixel])
        times = (FIRST_TIME + timedelta(day, minutes=minutes) for minutes in range(-30, 31, 2))
        lines += [f"{mmsi},{time.isoformat()},{latitude:.6f},{longitude:.6f},0,0,511,<b>{mmsi},300" for time in times]
    return write_file(Path(path), "\n".join(lines))


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def read_layer(path, name="detections"):
    return pyogrio.read_arrow(path, layer=name)[1].to_pylist()


def find_row(rows, pixel):
    """Return the only row whose box is centred within 8 pixels of `pixel`."""
    centres = [[(float(row[f"{axis}0"]) + float(row[f"{axis}1"])) / 2 for axis in "xy"] for row in rows]
    (index,) = np.flatnonzero(np.linalg.norm(np.subtract(centres, pixel), axis=1) < 8)
    return rows[index]


def connect_as_editor(path):
    connection = sqlite3.connect(path, isolation_level=None)
    for name in ("ST_IsEmpty", "ST_MinX", "ST_MaxX", "ST_MinY", "ST_MaxY"):  # as GDAL registers them
        connection.create_function(name, 1, lambda _: 0)
    return connection


def edit_geopackage(path, script):
    with closing(connect_as_editor(path)) as connection:
        connection.executescript(script)
