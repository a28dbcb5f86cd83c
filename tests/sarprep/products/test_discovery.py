import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil

from sarprep import UserError
from sarprep.products.discovery import find_product, find_products, group_product_files
from sarprep.products.listing import list_files
from sarprep.products.measurements import select_measurements
from sarprep.products.opening import open_product
from sarprep.utils.outputs import write_output
from tests.sarprep.products.layouts import (
    GRD_NAME,
    HYP3_NAME,
    LAYOUT_WRITERS,
    PREVIEW,
    write_annotations,
    write_dimap,
    write_netcdf,
    write_radarsat2,
    write_safe,
    write_zipped_safe,
)
from tests.sarprep.raster.support import VH, VV, get_full_window
from tests.support import write_file, write_tiff

SIGMA0 = {"VV": VV, "VH": VH}
HYP3_PREFIX = HYP3_NAME.format("p")
SAFE_MEASUREMENT = "S1A.SAFE/measurement/s1a-iw-grd-{}-20240101t050000-00{}.tiff"


def find_paths(*arguments, **options):
    return [product.path for product in find_products(*arguments, **options)]


def get_open_error(product):
    with pytest.raises(UserError) as error, open_product(product):
        pass
    return str(error.value)


@pytest.mark.parametrize(
    ("measurements", "other_files"),
    [
        ([f"{HYP3_PREFIX}_VV.tif"], [HYP3_PREFIX + end for end in ("_VH.tif", ".png", "_rgb.png", "_ls_map.tif")]),
        ([SAFE_MEASUREMENT.format("vv", 1)], [SAFE_MEASUREMENT.format("vh", 2), "S1A.SAFE/preview/a.png", "S1A.png"]),
        (["a/VV_dB.tif", "b/VH_dB.tif"], ["a/VH_dB.tif", "a/bathymetry.tif", "a/owiWindSpeed.tif"]),
        (["1_HH.tif", "2.png", "2_x.png", "3.tif"], ["1_HV.tif", "1.png", "masks/2.png", "3.jpg", "3_mask.tif"]),
        (["VV_VH/a_VV.tif", "VV_VH/b.tif"], ["VV_VH/a_VH.tif", "VV_VH/quick_look.tif"]),
        (["dem_study/" + SAFE_MEASUREMENT.format("vv", 1), "x.tif"], []),
        (["harbour_preview.png"], []),
    ],
)
def test_one_measurement_represents_each_acquisition(measurements, other_files):
    for name in measurements + other_files:
        write_file(Path("set", name), b"")
    assert find_paths("set") == [f"set/{name}" for name in measurements]
    assert select_measurements("set", list_files("set")) == measurements


def test_dataset_keeps_each_tile_of_a_split_export():
    tiles = [
        f"a_{polarisation}-0000000000-000000{left}.tif" for polarisation in ("VV", "VH") for left in ("0000", "0256")
    ]
    assert select_measurements("set", tiles) == tiles[:2]


def test_band_option_selects_a_polarisation_file():
    (product,) = find_products(write_safe(Path(), SIGMA0), "VH")
    assert ["-vh-" in path for path in product.measurement_paths] == [True]
    assert find_product(product.path) == product


def test_shell_glob_is_filtered_and_keeps_its_order():
    names = ["b.tif", "a_VH.tif", "a_VV.tif", "a_mask.tif", "b.png", "b.tif", "./b.png"]
    assert find_paths([write_file(Path(name), b"") for name in names]) == ["b.tif", "a_VV.tif", "b.png"]
    assert find_paths("a_mask.tif") == ["a_mask.tif"] and find_paths("a_VH.tif") == ["a_VH.tif"]


def test_header_file_stands_for_its_product():
    safe, radarsat2 = write_safe(Path("safe"), SIGMA0), write_radarsat2(Path("rs2"), SIGMA0, None)
    for header_path in (safe / "manifest.safe", radarsat2 / "product.xml", write_dimap(Path("dimap"), SIGMA0, "power")):
        assert find_products(header_path) == find_products(header_path.parts[0]) == [find_product(header_path)]


@pytest.mark.parametrize("damage", ["none", "truncated", "missing file", "only manifest"])
def test_zip_replaces_its_extracted_copy_only_if_that_is_incomplete(damage):
    write_zipped_safe(Path("set"), SIGMA0, None)
    shutil.copy(f"set/{GRD_NAME}.zip", f"set/{GRD_NAME} (1).zip")
    measurement_paths = sorted(write_safe(Path("set"), SIGMA0).glob("measurement/*"))
    if damage == "truncated":
        os.truncate(measurement_paths[1], 1000)
    for path in measurement_paths[: {"missing file": 1, "only manifest": 2}.get(damage, 0)]:
        path.unlink()
    (path,) = find_paths("set")
    assert (".zip/" in path) == (damage != "none")


def test_invalid_inputs_are_returned_and_fail_when_opened():
    write_tiff(Path("set/good.tif"), PREVIEW)
    write_zipped_safe(Path("other"), SIGMA0, None)
    write_file(Path("set/july.zip"), Path(f"other/{GRD_NAME}.zip").read_bytes()[:5000])
    write_file(Path("set/empty.SAFE/manifest.safe"), "")
    write_file(Path("set/empty.dim"), "")
    write_file(Path("set/broken.vrt"), "<VRTDataset><")
    write_file(Path("set/broken.nc"), "text")
    Path("set/loop.tif").symlink_to("loop.tif")
    shutil.make_archive("set/shapefile", "zip", write_file(Path("vectors/land.shp"), "").parent)
    products = {os.path.basename(each.path): each for each in find_products(["set", "missing.tif", "vectors"])}
    with open_product(products.pop("good.tif")) as product:
        assert product.raster.height == len(PREVIEW)
    expected = {"july.zip": "not a complete zip", "empty.SAFE": "no measurement", "empty.data": "no measurement"}
    expected |= dict.fromkeys(["broken.vrt", "broken.nc", "loop.tif"], "Cannot read")
    expected |= {"missing.tif": "no file or directory", "vectors": "no images"}
    assert products.keys() == expected.keys()
    for name, product in pickle.loads(pickle.dumps(products)).items():
        assert name in get_open_error(product) and expected[name] in get_open_error(product)


def test_vrt_replaces_its_sources():
    rasterio.shutil.copy(write_tiff(Path("set/part.tif"), PREVIEW), "set/mosaic.vrt", driver="VRT")
    assert find_paths("set") == ["set/mosaic.vrt"]


def test_own_pictures_and_excluded_paths_are_skipped():
    for name in ("a.png", "pictures/b.png", "pictures2/b.png", "land.tif"):
        write_file(Path("set", name), PREVIEW)
    with write_output("set/a-detections.png") as temporary_path:
        write_file(temporary_path, PREVIEW)
    assert find_paths("set", exclude=["set/pictures", "set/land.tif", "set"]) == ["set/a.png", "set/pictures2/b.png"]


def test_each_netcdf_time_step_is_a_product():
    path = write_netcdf(Path("set"), SIGMA0, "power", days=(11850, 11862.25))
    products = find_products("set")
    assert [product.path for product in products] == [f"{path}#1", f"{path}#2"]
    assert [find_product(product.path) for product in products] == products
    for step, expected_time in enumerate(["2022-06-12T00:00", "2022-06-24T06:00"]):
        with open_product(products[step]) as product:
            assert product.start_time.isoformat().startswith(expected_time) and product.has_time_of_day == bool(step)
            power = product.raster.read_power(get_full_window(product.raster))
            np.testing.assert_allclose(power, np.roll([VV, VH], step, axis=1), rtol=1e-6)
    assert "contains 2 acquisitions" in get_open_error(path)


@pytest.mark.parametrize("write_layout", LAYOUT_WRITERS)
def test_listed_files_and_name_groups_suffice_to_reopen_a_product(write_layout):
    write_layout(Path("set").absolute(), SIGMA0, "power")
    for safe in Path("set").rglob("*.SAFE"):
        write_annotations(safe)
    (product,) = find_products("set")
    assert find_product(product.path) == product
    files = {os.path.relpath(path, "set") for path in product.list_files()}
    assert any(files <= set(group) for group in group_product_files(list_files("set")))

    def describe_product():
        with open_product(product) as opened:
            pixels = np.array([[5.0, 7]])
            power = opened.raster.read_power(get_full_window(opened.raster))
            return power.tolist(), opened.georeference.to_lonlat(pixels).tolist(), opened.compute_times(pixels).tolist()

    expected = describe_product()
    for file in set(list_files("set")) - files:
        Path("set", file).unlink()
    assert describe_product() == expected
