"""A small sea area, with AIS files and detections given in metres east and north of its centre."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyproj
import shapely

from sartrain.monitoring.ais_matching import match_ais
from sartrain.monitoring.searched_scene import SearchedScene
from tests.support import write_file

SCENE_TIME = np.datetime64("2024-02-01T10:00:00")
CENTRE = (4.0, 54.0)
NOAA_HEADER = "MMSI,BaseDateTime,LAT,LON,SOG,COG,Heading,VesselName,Length"


def to_lonlat(offsets, centre=CENTRE):
    projection = pyproj.Proj(proj="aeqd", lon_0=centre[0], lat_0=centre[1], ellps="WGS84")
    return np.column_stack(projection(*np.reshape(offsets, (-1, 2)).T.astype(float), inverse=True))


def create_scene(time=SCENE_TIME, viewing_geometry=None, centre=CENTRE, bounds=(-2e4, -2e4, 2e4, 2e4)):
    outline = to_lonlat(shapely.get_coordinates(shapely.box(*bounds)), centre)
    return SearchedScene("scene", time, shapely.Polygon(np.unwrap(outline, period=360, axis=0)), viewing_geometry)


def create_detections(offsets, lengths=None, centre=CENTRE):
    longitude, latitude = to_lonlat(offsets, centre).T
    return pa.table({"longitude": longitude, "latitude": latitude} | ({"length_m": lengths} if lengths else {}))


def format_report(mmsi, offset, seconds=0, speed=0, course=0, length="", centre=CENTRE):
    longitude, latitude = to_lonlat(offset, centre)[0]
    time = SCENE_TIME + np.timedelta64(int(seconds), "s")
    return f"{mmsi},{time},{latitude:.6f},{longitude:.6f},{speed},{course},511,SHIP {mmsi},{length}"


def match_reports(reports, offsets, lengths=None, scene=None, centre=CENTRE):
    path = write_file(Path("ais.csv"), "\n".join([NOAA_HEADER, *reports, ""]))
    detections = create_detections(offsets, lengths, centre)
    return match_ais(detections, np.zeros(len(detections), int), [scene or create_scene(centre=centre)], [path])
