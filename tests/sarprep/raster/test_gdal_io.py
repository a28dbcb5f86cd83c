"""File formats, limits, and files that are incomplete or not local."""

import os
import shutil
import socket
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
from PIL import Image

from sarprep import UserError
from sarprep.products.discovery import find_products
from sarprep.products.opening import open_raster
from sarprep.raster.sidecars import list_dependencies
from tests.sarprep.raster.support import AMPLITUDE, assert_grey_of, read_grey
from tests.support import LOOPBACK, create_speckled_image, flip_byte, write_file, write_tiff

GREY = create_speckled_image(1)[0]
FORMATS = [
    ("a.jp2", "JP2OpenJPEG", {"reversible": True, "quality": 100}),
    ("a.dat", "ENVI", {}),
    ("a.tif", "GTiff", {"blockysize": 4}),
    ("a.tif", "COG", {}),
    ("a.nc", "netCDF", {"format": "NC4"}),
]


def write_format(name, driver, options):
    Path("set").mkdir()
    rasterio.shutil.copy(write_tiff(Path("source.tif"), AMPLITUDE).absolute(), f"set/{name}", driver=driver, **options)
    return Path("set", name)


def format_vrt(source):
    band = f"<SimpleSource><SourceFilename>{source}</SourceFilename></SimpleSource>"
    return f'<VRTDataset rasterXSize="64" rasterYSize="48"><VRTRasterBand>{band}</VRTRasterBand></VRTDataset>'


@pytest.mark.parametrize(("name", "driver", "options"), [*FORMATS, ("a.vrt", "VRT", {})])
def test_gdal_formats_are_found_and_read(name, driver, options):
    write_format(name, driver, options)
    (product,) = find_products("set")
    assert_grey_of(read_grey(product), AMPLITUDE.astype(float) ** 2)


@pytest.mark.parametrize(("name", "driver", "options"), FORMATS)
def test_truncated_file_is_refused_when_it_is_opened(name, driver, options):
    path = write_format(name, driver, options)
    os.truncate(path, path.stat().st_size * 8 // 10)
    with pytest.raises(UserError, match=name), open_raster(path):
        pass


def test_truncated_source_of_a_vrt_is_refused():
    os.truncate(write_format("a.dat", "ENVI", {}), 5000)
    with pytest.raises(UserError, match=r"a\.dat is truncated"):
        read_grey(write_file(Path("a.vrt"), format_vrt("set/a.dat")))


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp"])
def test_truncated_picture_is_refused(suffix):
    path = write_file(Path(f"a.{suffix}"), GREY)
    os.truncate(path, path.stat().st_size * 8 // 10)
    with pytest.raises(UserError, match=f"Cannot read a.{suffix}"):
        read_grey(path)


def test_zip_member_is_checked_again_after_the_archive_changes():
    write_tiff(Path("set/a.tif"), AMPLITUDE)
    archive_path = Path(shutil.make_archive("a", "zip", "set"))
    assert_grey_of(read_grey(archive_path), AMPLITUDE.astype(float) ** 2)
    flip_byte(archive_path, 3000)
    with pytest.raises(UserError, match=r"Cannot read .*a\.zip.*Download it again"):
        read_grey(archive_path)


def test_8_bit_pixels_are_used_unchanged():
    paths = write_tiff(Path("a.tif"), np.stack([GREY] * 3)), write_file(Path("a.bmp"), GREY)
    for path in (*paths, write_file(Path("a.png"), GREY).rename("misnamed.jpg")):
        assert np.array_equal(read_grey(path), GREY)


def test_min_is_white_tiff_is_inverted():
    with Image.open(path := write_tiff(Path("a.tif"), 255 - GREY, photometric="MINISWHITE")) as image:
        assert np.array_equal(read_grey(path), GREY) and np.array_equal(image, GREY)


def test_palette_tiff_is_read_as_luma():
    image = Image.fromarray(np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])).quantize()
    image.save("a.tif")
    assert abs(read_grey("a.tif") - np.asarray(image.convert("RGB").convert("L"))).max() <= 1


def test_size_limits_are_checked_from_the_header():
    data = bytearray(write_file(Path("a.png"), GREY).read_bytes())
    data[16:24] = struct.pack(">II", 100_000, 100_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    huge_vrt = format_vrt("a.png").replace('"64"', '"900000"').replace('"48"', '"900000"')
    for name, content, size in (
        ("b.png", bytes(data), "100000×100000"),
        ("c.png", np.ones((3, 500), np.uint8), "500×3"),
        ("d.vrt", huge_vrt, "900000×900000"),
    ):
        with pytest.raises(UserError, match=f"{name} is {size}"):
            read_grey(write_file(Path(name), content))


@pytest.mark.parametrize(
    ("fifo", "source"),
    [("b.tif", "b.tif"), ("b.zip", "b.zip"), ("b.nc", "b.nc"), ("a.tfw", "a.tif"), ("b.tif", "a.vrt")],
)
def test_fifo_is_refused_without_blocking(fifo, source):
    write_tiff(Path("a.tif"), AMPLITUDE)
    write_file(Path("a.vrt"), format_vrt("b.tif"))
    os.mkfifo(fifo)
    assert find_products(".")
    with pytest.raises(UserError, match=f"{fifo} is (a FIFO|missing or is not a local file)"):
        read_grey(source)


def test_no_file_causes_a_network_request():
    with socket.create_server((LOOPBACK, 0)) as server:
        url = f"http://{LOOPBACK}:{server.getsockname()[1]}/a.tif"
        write_file(Path("service.tif"), f"<GDAL_WMTS><GetCapabilitiesUrl>{url}</GetCapabilitiesUrl></GDAL_WMTS>")
        write_file(Path("inner.vrt"), format_vrt(url))
        for source in (url, f"/vsicurl/{url}", "inner.vrt", "service.tif", "a.vrt"):
            for path in (source, write_file(Path("a.vrt"), format_vrt(source))):
                with pytest.raises(UserError, match=r"Cannot read|There is no file"):
                    read_grey(path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "names",
    [
        ["a.tif", "a.tfw", "a.prj", "a.tif.aux.xml", "a.tif.msk", "a.RPB", "a_RPC.TXT"],
        ["a.img", "a.hdr"],
        ["a.shp", "a.shx", "a.dbf", "a.prj"],
        ["a.gpkg", "a.gpkg-wal"],
    ],
)
def test_dependencies_are_the_sidecars(names):
    for name in (*names, "a.csv", "b.tfw"):
        write_file(Path(name), "content")
    assert sorted(list_dependencies(names[0])) == sorted(names)


def test_dependencies_of_a_vrt_include_nested_sources_and_their_sidecars():
    contents = {"a.vrt": format_vrt("b.vrt"), "b.vrt": format_vrt("c.tif"), "c.tif": "", "c.tfw": ""}
    for name, content in contents.items():
        write_file(Path(name), content)
    assert [Path(path).name for path in list_dependencies("a.vrt")] == list(contents)
