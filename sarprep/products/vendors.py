"""The products of other satellites, as their vendors deliver them. Their unsigned integers are amplitudes."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

from sarprep.products.base import Product, ProductContents
from sarprep.products.metadata import ProductMetadata, parse_utc_time
from sarprep.raster.archives import is_file, read_file
from sarprep.raster.xml import parse_xml


class VendorProduct(Product):
    HAS_FIXED_NAMES = True

    def get_units(self, dataset: Any) -> str:
        return "amplitude" if dataset.dtypes[0] == "uint16" else ""


class Radarsat2(VendorProduct):
    """If `product.xml` has a denser geolocation grid than the images, GDAL's driver for the mission reads it."""

    NAME = "RADARSAT-2"
    FILE_PATTERN = re.compile(r"/imagery_[HV]{2}\.(tif|ntf)$|/BrowseImage\.tif$")
    MEASUREMENT_PATTERN = re.compile(r"/imagery_[^/]*$")
    TIME_PATTERN = re.compile(r"/R(?:S2|CM\d)_[^/]*_(20\d{6})_(\d{6})_")
    DRIVER: ClassVar[str] = "RS2"
    HEADER_PATH: ClassVar[str] = "product.xml"  # relative to the images

    def list_metadata_files(self) -> list[str]:
        header_path = os.path.normpath(os.path.join(os.path.dirname(self.path), self.HEADER_PATH))
        return [header_path] if is_file(header_path) else []

    def open_contents(self, stack: ExitStack) -> ProductContents:
        from sarprep.raster.gdal_io import open_local_dataset

        bands, dataset, metadata = super().open_contents(stack)
        for header_path in self.list_metadata_files():
            header = parse_xml(header_path)
            start_time = parse_utc_time(header.findtext(".//{*}rawDataStartTime", ""))
            metadata = metadata._replace(start_time=start_time or metadata.start_time)
            if dataset.transform.is_identity and len(header.findall(".//{*}imageTiePoint")) > len(dataset.gcps[0]):
                for element in header.iter("{*}fullResolutionImageData", "{*}ipdf"):
                    if is_file(path := os.path.normpath(f"{os.path.dirname(header_path) or '.'}/{element.text}")):
                        # The driver would accept any format here, including those that name a server.
                        stack.enter_context(open_local_dataset(path))
                dataset = stack.enter_context(open_local_dataset(header_path, [self.DRIVER]))
        return ProductContents(bands, dataset, metadata)


class Rcm(Radarsat2):
    """The RADARSAT Constellation Mission. Of a compact-polarimetric product, CH is read."""

    NAME = "RCM"
    FILE_PATTERN = re.compile(r"/RCM\d_[^/]*/(imagery|preview|support|metadata)/")
    MEASUREMENT_PATTERN = re.compile(r"/imagery/[^/]*(?<!_XC)\.\w+$")
    DRIVER = "RCM"
    HEADER_PATH = "../metadata/product.xml"

    @classmethod
    def get_acquisition_key(cls, path: str) -> str:
        return super().get_acquisition_key(re.sub(r"_C[HV](?=\.\w+$)", "", path))

    @classmethod
    def select_files(cls, paths: Sequence[str]) -> list[str]:
        return list(paths[:1] if re.search(r"_C[HV]\.\w+$", paths[0]) else paths)


class Iceye(VendorProduct):
    """A bundle holds one acquisition as GRD and SLC, with a quick-look, a thumbnail and other renderings."""

    NAME = "ICEYE"
    FILE_PATTERN = re.compile(r"/ICEYE_([^/]*_)?(GRD|SLC|ORT|QLK|QUICKLOOK|THM|THUMBNAIL|CSI|VID)[_.][^/]*$")
    MEASUREMENT_PATTERN = re.compile(r"/(?![^/]*_(QLK|QUICKLOOK|THM|THUMBNAIL)[_.])[^/]*_(GRD|SLC|ORT)[^/]*\.tiff?$")
    TIME_PATTERN = re.compile(r"_(\d{8})T(\d{6})[^/]*$")

    @classmethod
    def get_acquisition_key(cls, path: str) -> str:
        return re.sub(r"_(GRD|SLC|ORT)(?=[_.][^/]*$)", "", path)

    @classmethod
    def select_files(cls, paths: Sequence[str]) -> list[str]:
        return [min(paths)]  # GRD sorts first


class Alos2(VendorProduct):
    """JAXA's PALSAR-2 scenes, in GeoTIFF or CEOS, and the tiles of its annual mosaic."""

    NAME = "ALOS-2"
    FILE_PATTERN = re.compile(
        r"/(IMG|BRS)-[HV]{2}-ALOS[^/]*$|/[NS]\d\d[EW]\d{3}_\d+_(sl_[HV]{2}|date|linci|mask)[^/]*$"
    )
    MEASUREMENT_PATTERN = re.compile(r"(/IMG-|_sl_)[HV]{2}[^/]*(?<!\.jpg)(?<!\.png)$")
    CEOS_IMAGE_PATTERN: ClassVar[re.Pattern[str]] = re.compile(r"(^|/)IMG-[HV]{2}-ALOS[^/]*\d\.\d[A-Z_]{3}(-[BF]\d)?$")

    def list_metadata_files(self) -> list[str]:
        directory, name = os.path.split(self.path)
        scene_name = re.sub(r"^IMG-[HV]{2}-|\.tif$|-[BF]\d$", "", name)
        names = ("summary.txt", *(f"{kind}-{scene_name}" for kind in ("LED", "VOL", "TRL")))
        return list(filter(is_file, (os.path.join(directory, name) for name in names)))

    def read_metadata(self, dataset: Any) -> ProductMetadata:
        metadata = super().read_metadata(dataset)
        summary_path = os.path.join(os.path.dirname(self.path), "summary.txt")
        summary = read_file(summary_path).decode("latin-1") if is_file(summary_path) else ""
        if match := re.search(r'Img_SceneStartDateTime="(\d{8}) ([\d:.]+)"', summary):
            return metadata._replace(start_time=parse_utc_time(f"{match[1]}T{match[2].replace(':', '')}"))
        return metadata


class Gaofen3(VendorProduct):
    """A TIFF and a `.rpc` file for each polarisation. Level 1A has I and Q as two bands."""

    NAME = "Gaofen-3"
    FILE_PATTERN = re.compile(r"/GF3[A-Z]?_[^/]*_L\d[AB]?_[^/]*L\d{11}(\.thumb)?\.\w+$")
    MEASUREMENT_PATTERN = re.compile(r"\.(?i:tiff?)$")
    TIME_PATTERN = re.compile(r"_(20\d{6})_L\d[^/]*$")
