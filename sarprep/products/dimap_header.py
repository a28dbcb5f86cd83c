"""SNAP's DIMAP header, which is a `.dim` file or a tag of SNAP's GeoTIFF."""

from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sarprep.products.metadata import ProductMetadata, parse_utc_time
from sarprep.raster.archives import open_file

if TYPE_CHECKING:
    from sarprep.raster.gdal_bands import GdalBand

DIMAP_TIFF_TAG, TIE_POINT_TIFF_TAG = 65000, 33922
MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")  # in every locale


def _parse_time(text: str) -> datetime | None:
    """Parse a time such as 12-JUN-2022 17:33:29.123456."""
    if not text.strip():
        return None
    date, time_of_day = text.split()
    day, month, year = date.upper().split("-")
    return parse_utc_time(f"{year}-{MONTHS.index(month) + 1:02}-{day:0>2}T{time_of_day}")


def apply_dimap_header(metadata: ProductMetadata, header: Any) -> ProductMetadata:
    """Return `metadata` updated from the header's root element."""

    def get_attribute(name: str) -> str:
        return header.findtext(f".//MDATTR[@name='{name}']", "").strip().upper()

    start_time = _parse_time(header.findtext(".//PRODUCT_SCENE_RASTER_START_TIME", ""))
    return metadata._replace(
        start_time=start_time or metadata.start_time,
        is_sentinel_1=metadata.is_sentinel_1 or get_attribute("MISSION").startswith("SENTINEL-1"),
        mode=get_attribute("ACQUISITION_MODE") or metadata.mode,
        # Debursting empties these lists.
        has_bursts=len(header.findall(".//MDElem[@name='burstList']/MDElem")) > 1,
    )


def apply_band_info(band: "GdalBand", name: str, info: Any) -> "GdalBand":
    """Return `band` with the fields of its Spectral_Band_Info element, which may be None."""
    if info is None:
        return replace(band, name=name)
    has_nodata = info.findtext("NO_DATA_VALUE_USED", "").strip().lower() == "true"
    return replace(
        band,
        name=name,
        units_description=info.findtext("PHYSICAL_UNIT", ""),
        scale=float(info.findtext("SCALING_FACTOR", band.scale)),
        offset=float(info.findtext("SCALING_OFFSET", band.offset)),
        nodata=float(info.findtext("NO_DATA_VALUE", 0)) if has_nodata else None,
    )


class EmbeddedHeader(NamedTuple):
    root: Any
    tie_points: np.ndarray | None  # (n, 4) column, row, longitude and latitude, in radar geometry


def read_embedded_header(path: str) -> EmbeddedHeader | None:
    """Return the header in a TIFF file, if SNAP wrote it. GDAL's driver reads only uncompressed single-band files."""
    from lxml import etree
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    with open_file(path) as file:
        signature = file.read(16)
        if signature[:4] in (b"II+\0", b"MM\0+"):  # BigTIFF, which Pillow detects only by the little-endian form
            directory = ImageFileDirectory_v2(b"II+\0" + signature[4:], prefix=signature[:2])
        else:
            directory = ImageFileDirectory_v2(signature[:8])
        file.seek(directory.next)
        directory.load(file)
        text = directory.get(DIMAP_TIFF_TAG)
        if not isinstance(text, str) or "<Dimap_Document" not in text:
            return None
        tie_points = np.reshape(directory.get(TIE_POINT_TIFF_TAG, ()), (-1, 6))[:, [0, 1, 3, 4]]
    parser = etree.XMLParser(resolve_entities=False, huge_tree=True, recover=True)
    return EmbeddedHeader(etree.fromstring(text.encode("latin-1"), parser), tie_points if len(tie_points) > 1 else None)


def apply_embedded_band_infos(bands: "list[GdalBand]", header: Any) -> "list[GdalBand]":
    """Return the bands of a GeoTIFF with their names and units, if the header describes as many as it stores."""
    infos = list(header.iter("Spectral_Band_Info"))
    if len(infos) != len(bands):
        infos = [info for info in infos if info.findtext("VIRTUAL_BAND", "").strip() != "true"]
    if len(infos) != len(bands):
        return bands
    return [
        apply_band_info(band, info.findtext("BAND_NAME", ""), info) for band, info in zip(bands, infos, strict=True)
    ]
