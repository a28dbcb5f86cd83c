import pickle
from pathlib import Path

import numpy as np
import pytest
from rasterio import warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import Affine
from scipy.io import netcdf_file

from sarprep import UserError
from sarprep.geo.geoid import compute_geoid_heights
from sarprep.geo.georeference import measure_length_beam_axis, measure_sides_m
from sarprep.geometry.windows import Window
from sarprep.products.opening import open_product
from tests.sarprep.geo.support import GEOD, measure_distances_m
from tests.sarprep.products.layouts import write_snap_geotiff
from tests.support import write_file, write_tiff

PIXELS = np.random.default_rng(0).uniform(0, 256, (50, 2))
IMAGE = np.ones((256, 256), np.uint8)


def read_georeference(path):
    with open_product(path) as product:
        return product.georeference


def fit_gcps(rows):
    """`rows` are column, row, longitude, latitude and height."""
    gcps = [GroundControlPoint(row, column, *position) for column, row, *position in rows]
    return read_georeference(write_tiff(Path("a.tif"), IMAGE, gcps=gcps, crs="EPSG:4326"))


def assert_invertible_and_picklable(georeference):
    copy = pickle.loads(pickle.dumps(georeference))
    np.testing.assert_allclose(copy.to_pixels(georeference.to_lonlat(PIXELS)), PIXELS, atol=0.01)


@pytest.mark.parametrize(("crs", "origin"), [("EPSG:32633", (4e5, 4.6e6)), ("EPSG:3413", (6e5, -4e5))])
@pytest.mark.parametrize("water_height_m", [0, 400])
def test_terrain_heights_do_not_displace_the_water(crs, origin, water_height_m):
    def compute_lonlat(pixels, heights_m):
        shift_m = (heights_m - water_height_m) / np.tan(np.radians(30 + pixels[:, 0] / 16))
        x, y = origin[0] + 1000 * pixels[:, 0] + shift_m, origin[1] - 650 * pixels[:, 1]
        return np.array(warp.transform(crs, "EPSG:4326", x, y)).T

    grid = np.array([(x, y) for y in np.linspace(0, 256, 10) for x in np.linspace(0, 256, 21)])
    heights_m = water_height_m + np.random.default_rng(0).uniform(0, 1500, len(grid)) * (grid[:, 0] > 128)
    georeference = fit_gcps(np.column_stack([grid, compute_lonlat(grid, heights_m), heights_m]))
    assert measure_distances_m(georeference.to_lonlat(PIXELS), compute_lonlat(PIXELS, water_height_m)).max() < 20
    assert_invertible_and_picklable(georeference)


def test_leave_one_out_error_at_sea_on_a_real_grid(real_data):
    grid = np.loadtxt(real_data / "scenes/s1-grd-italy-grid.csv", delimiter=",", skiprows=1)[:, [1, 0, 2, 3, 4]]
    sea_indices = np.flatnonzero(abs(grid[:, 4]) < 1)
    lonlat = [fit_gcps(np.delete(grid, index, 0)).to_lonlat(grid[[index], :2])[0] for index in sea_indices]
    errors_m = measure_distances_m(lonlat, grid[sea_indices, 2:4])
    assert len(errors_m) > 40 and np.median(errors_m) < 20 and errors_m.max() < 150


def test_few_repeated_or_collinear_gcps():
    corners = [(x, y, 5 + x / 1000, 40 - y / 1000, x + y) for x in (0, 256) for y in (0, 256)]
    for rows in (corners, corners[:3], corners * 2, [*corners, (9, 9, np.nan, np.nan, 0)]):
        assert fit_gcps(rows).to_lonlat(PIXELS) == pytest.approx((5, 40) + PIXELS * (1e-3, -1e-3))
    assert fit_gcps([(x, x, 5 + x, 40, 0) for x in range(4)]) is None


def test_boxes_on_the_antimeridian_stay_in_one_piece():
    georeference = fit_gcps([(x, y, (359.95 + x / 1000) % 360 - 180, -y / 1000) for x in (0, 100) for y in (0, 100)])
    corners = georeference.transform_boxes(np.array([[10, 0, 20, 10], [45, 0, 55, 10], [80, 0, 90, 10]]))
    assert corners[:, 0, 0] == pytest.approx([179.96, 179.995, -179.97])
    np.testing.assert_allclose(measure_sides_m(corners), [[1113.2, 1105.7]] * 3, atol=0.2)
    assert georeference.to_pixels(np.array([[-179.97, -0.01]])) == pytest.approx(np.array([[80, 10]]))


@pytest.mark.parametrize("storage", ["tag", "rpb syntax"])
def test_rpcs_are_evaluated_on_the_geoid(storage):
    one, longitude, latitude, height = np.eye(20)[:4]
    offsets = {"long_off": 14.4, "lat_off": 36.2, "height_off": 250, "line_off": 128, "samp_off": 128}
    scales = {"long_scale": 0.0128, "lat_scale": 0.0128, "height_scale": 500, "line_scale": 128, "samp_scale": 128}
    terms = {"samp_num": longitude + height / 4, "samp_den": one, "line_num": -latitude, "line_den": one}
    rpcs = RPC(**offsets, **scales, **{f"{name}_coeff": values.tolist() for name, values in terms.items()})
    write_tiff(Path("a.tif"), IMAGE, rpcs=rpcs, rpb=storage != "tag")
    if storage != "tag":  # as Gaofen-3 delivers it
        Path("a.RPB").rename("b.rpc")
        write_tiff(Path("b.tif"), IMAGE)
    georeference = read_georeference("a.tif" if storage == "tag" else "b.tif")
    column_shift = 128 * (250 - compute_geoid_heights(np.array([[14.4, 36.2]]))[0]) / 500 / 4
    expected = (14.4, 36.2) + (PIXELS + np.array([column_shift, 0]) - 128.5) * (1e-4, -1e-4)
    assert measure_distances_m(georeference.to_lonlat(PIXELS), expected).max() < 0.1
    assert_invertible_and_picklable(georeference)


@pytest.mark.parametrize("polarisations", [["VV"], ["VH", "VV"]])  # GDAL has another driver for each
def test_snap_geotiff_uses_its_tie_point_grid_rather_than_its_corners(polarisations):
    def compute_lonlat(pixels):
        return (3, 54) + pixels * (4e-3, -2e-3) + 4e-7 * pixels[:, :1] ** 2

    grid = np.array([(x, y) for y in np.linspace(0.5, 255.5, 16) for x in np.linspace(0.5, 255.5, 16)])
    sigma0 = dict.fromkeys(polarisations, IMAGE)
    with open_product(write_snap_geotiff(Path(), sigma0, "power", np.hstack([grid, compute_lonlat(grid)]))) as product:
        assert measure_distances_m(product.georeference.to_lonlat(PIXELS), compute_lonlat(PIXELS)).max() < 1
        assert (product.raster.units, product.raster.band_names) == ("power", tuple(polarisations[::-1]))
        assert product.start_time.isoformat() == "2022-06-12T17:33:29+00:00"


def test_netcdf_with_longitude_and_latitude_arrays():
    rows, columns = np.indices((40, 50)) + 0.5
    arrays = {"lon": 3 + 1e-3 * columns + 2e-4 * rows, "lat": 54 + 1e-3 * rows, "VV": np.ones((40, 50))}
    arrays["VV"][5, 30] = 9
    with netcdf_file("a.nc", "w") as file:
        file.createDimension("y", 40)
        file.createDimension("x", 50)
        for (name, values), units in zip(arrays.items(), ("degrees_east", "degrees_north", "power"), strict=True):
            variable = file.createVariable(name, "d", ("y", "x"))
            variable[:], variable.units = values, units
        variable.coordinates = "lon lat"
    with open_product("a.nc") as product:
        pixels = np.argwhere(product.raster.read_power(Window(0, 0, 40, 50))[0] == 9)[:, ::-1] + 0.5
        assert product.georeference.to_lonlat(pixels)[0] == pytest.approx([arrays["lon"][5, 30], arrays["lat"][5, 30]])


@pytest.mark.parametrize(("image", "world_file"), [("a.png", "a.pgw"), ("a.jpg", "a.jgw"), ("a.tif", "a.tfw")])
@pytest.mark.parametrize("crs_file", ["prj", "aux"])
def test_georeference_in_sidecars(image, world_file, crs_file):
    path, crs = write_file(Path(image), IMAGE), CRS.from_epsg(32631)
    assert read_georeference(path) is None
    write_file(Path(world_file), "10\n0\n0\n-10\n500005\n4999995\n")
    if crs_file == "prj":
        write_file(Path("a.prj"), crs.to_wkt(version="WKT1_ESRI"))
    else:
        write_file(Path(f"{image}.aux.xml"), f"<PAMDataset><SRS>{crs.to_wkt()}</SRS></PAMDataset>")
    expected = np.transpose(warp.transform(crs, "EPSG:4326", *((5e5, 5e6) + PIXELS * (10, -10)).T))
    with open_product(path) as product:
        assert measure_distances_m(product.georeference.to_lonlat(PIXELS), expected).max() < 0.01
        assert product.transform == (10, 0, 5e5, 0, -10, 5e6) and len(product.raster.sidecar_paths) == 2
        assert_invertible_and_picklable(product.georeference)


@pytest.mark.parametrize("crs", ['LOCAL_CS["Arbitrary",UNIT["metre",1]]', "IAU_2015:49910", "EPSG:4326"])
def test_grid_without_a_position_on_earth_is_no_georeference(crs):
    path = write_tiff(Path("a.tif"), IMAGE, crs=crs, transform=Affine(10, 0, 0, 0, -10, 5e4))
    assert read_georeference(path) is None


@pytest.mark.parametrize(
    ("crs", "transform", "message"),
    [
        ("EPSG:32631", Affine(1e-4, 0, 3, 0, -1e-4, 54), "degrees under a projected CRS"),
        ("EPSG:32631", Affine(0, 0, 5e5, 0, 0, 6e6), "pixels of 0 × 0 m"),
        ("EPSG:32631", Affine(10, 10, 5e5, 10, 10, 6e6), "pixels with no area"),
        ("EPSG:4326", Affine(1, 0, -100, 0, -1, 128), "limits are"),
        ("EPSG:4326", Affine(0.04, 0, 0, 0, -0.04, 5), "spans 2,2"),
    ],
)
def test_georeference_beyond_the_limits_is_refused_for_search(crs, transform, message):
    with open_product(write_tiff(Path("a.tif"), np.tile(IMAGE, 2), crs=crs, transform=transform)) as product:
        assert product.georeference is None and product.pixel_size is None
        with pytest.raises(UserError, match=rf"a\.tif.*{message}"):
            product.validate_for_search()


@pytest.mark.parametrize("axis_deg", [0.5, 65, 125])
def test_length_beam_and_axis_of_a_rectangle_on_the_ground(axis_deg):
    offsets = np.array([150 + 20j, 150 - 20j, -150 - 20j, -150 + 20j]) * np.exp(1j * np.radians(axis_deg))
    corners = GEOD.fwd(np.full(4, 20), np.full(4, 70), np.angle(offsets, deg=True), abs(offsets))[:2]
    assert np.ravel(measure_length_beam_axis(np.transpose(corners)[None])) == pytest.approx(
        [300, 40, axis_deg], abs=0.01
    )
