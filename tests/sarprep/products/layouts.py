"""Writers of one acquisition in each product layout, with the ancillary files that real downloads have.

Each takes a directory and `sigma0`, a map from polarisation to (H, W) power in the order in which to store them.
"""

import io
import shutil
import struct
from datetime import timedelta

import numpy as np
import pyproj
import rasterio
from PIL import Image, TiffImagePlugin, TiffTags
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import Affine
from scipy.io import netcdf_file

from tests.sarprep.geo.support import FIRST_LINE_TIME, create_state_vectors
from tests.sarprep.raster.support import write_bands
from tests.support import write_file, write_tiff

UTM = "EPSG:32631"
TRANSFORM = Affine(10, 0, 600_000, 0, -10, 6_000_000)  # in the North Sea
MAP_GRID = {"crs": UTM, "transform": TRANSFORM}
TO_LONLAT = pyproj.Transformer.from_crs(UTM, "EPSG:4326", always_xy=True)
GRD_NAME = "S1A_IW_GRDH_1SDV_20220612T173329_20220612T173354_043633_05359A_EA25"
HYP3_NAME = "S1A_IW_20220612T173329_DVP_RTC10_G_g{}uned_ABCD"
OPERA_NAME = "OPERA_L2_RTC-S1_T069-147170-IW1_20220612T173329Z_20230912T000000Z_S1A_30_v1.0"
BROWSER_NAME = "2022-06-12-00_00_2022-06-12-23_59_Sentinel-1_IW_{}+{}"
PREVIEW = np.random.default_rng(0).integers(1, 255, (40, 40), np.uint8)
ENCODERS = {"amplitude": np.sqrt, "power": np.asarray, "db": lambda power: 10 * np.log10(power)}
LINE_INTERVAL_S = 0.0015


def compute_lonlat(pixels):
    return np.column_stack(TO_LONLAT.transform(*TRANSFORM @ np.transpose(pixels)))


def create_tie_points(sigma0):
    """Return rows of column, row, longitude and latitude."""
    height, width = next(iter(sigma0.values())).shape
    pixels = np.array([(x, y) for y in np.linspace(0, height, 5) for x in np.linspace(0, width, 5)])
    return np.hstack([pixels, compute_lonlat(pixels)])


def create_gcp_profile(sigma0):
    gcps = [GroundControlPoint(row, column, *lonlat, 0) for column, row, *lonlat in create_tie_points(sigma0)]
    return {"gcps": gcps, "crs": "EPSG:4326"}


def convert_to_digital_numbers(power):
    return np.rint(3000 * np.sqrt(power)).astype(np.uint16)


def format_elements(**children):
    return "".join(f"<{tag}>{content}</{tag}>" for tag, content in children.items())


def zip_directory(directory):
    """Replace `directory` with a zip archive that contains it."""
    shutil.make_archive(str(directory).removesuffix(".SAFE"), "zip", directory.parent, directory.name)
    shutil.rmtree(directory)


def write_safe(directory, sigma0, units=None, name=GRD_NAME, level="iw-grd"):
    product = directory / f"{name}.SAFE"
    for number, (polarisation, power) in enumerate(sigma0.items(), 1):
        stem = f"s1a-{level}-{polarisation.lower()}-20220612t173329-20220612t173354-043633-05359a-00{number}"
        write_tiff(
            product / f"measurement/{stem}.tiff", convert_to_digital_numbers(power), **create_gcp_profile(sigma0)
        )
    write_file(product / "preview/quick-look.png", PREVIEW)
    write_file(product / "manifest.safe", "<xfdu/>")
    return product


def write_annotations(product):
    """Add the orbit of `geo.support` and the line timing to a `.SAFE`."""
    orbit = ""
    for seconds, *state in create_state_vectors():
        position, velocity = (format_elements(**dict(zip("xyz", xyz, strict=True))) for xyz in (state[:3], state[3:]))
        time = (FIRST_LINE_TIME + timedelta(seconds=seconds)).isoformat()
        orbit += format_elements(orbit=format_elements(time=time, position=position, velocity=velocity))
    image = format_elements(productFirstLineUtcTime=FIRST_LINE_TIME.isoformat(), azimuthTimeInterval=LINE_INTERVAL_S)
    content = format_elements(
        adsHeader=format_elements(mode="IW"),
        generalAnnotation=format_elements(orbitList=orbit),
        imageAnnotation=format_elements(imageInformation=image),
    )
    for path in product.glob("measurement/*"):
        write_file(product / f"annotation/{path.stem}.xml", format_elements(product=content))
    return product


def write_zipped_safe(directory, sigma0, units):
    zip_directory(write_safe(directory, sigma0))


def write_safe_and_its_zip(directory, sigma0, units):
    write_zipped_safe(directory, sigma0, units)
    write_safe(directory / "extracted", sigma0)


def write_hyp3(directory, sigma0, units):
    name = HYP3_NAME.format(units[0])
    layers = {polarisation: ENCODERS[units](power).astype("f4") for polarisation, power in sigma0.items()}
    for suffix, values in (layers | {"ls_map": PREVIEW, "rgb": PREVIEW, "inc_map": PREVIEW}).items():
        write_tiff(directory / name / f"{name}_{suffix}.tif", values, **MAP_GRID)
    write_file(directory / name / f"{name}.png", PREVIEW)
    return directory / name


def write_zipped_hyp3(directory, sigma0, units):
    zip_directory(write_hyp3(directory, sigma0, units))


def write_opera(directory, sigma0, units):
    for suffix, values in (sigma0 | {"mask": PREVIEW}).items():
        write_tiff(directory / f"{OPERA_NAME}_{suffix}.tif", values.astype("f4"), nodata=np.nan, **MAP_GRID)
    write_file(directory / f"{OPERA_NAME}_BROWSE.png", PREVIEW)


def write_envi(path, values, **profile):
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "ENVI", *values.shape[::-1], 1, dtype="float32", **profile) as dataset:
        dataset.write(values.astype("f4"), 1)


def write_dimap(directory, sigma0, units, is_projected=True, extra_band_info=""):
    header = format_elements(PRODUCT_SCENE_RASTER_START_TIME="12-JUN-2022 17:33:29.000000")
    name_format, unit = {
        "amplitude": ("Amplitude_{}", "amplitude"),
        "power": ("Sigma0_{}", "intensity"),
        "db": ("Sigma0_{}_db", "intensity_db"),
    }[units]
    for polarisation, power in sigma0.items():
        name = name_format.format(polarisation)
        write_envi(directory / f"subset.data/{name}.img", ENCODERS[units](power), **MAP_GRID if is_projected else {})
        band_info = format_elements(BAND_NAME=name, PHYSICAL_UNIT=unit) + extra_band_info
        header += format_elements(Spectral_Band_Info=band_info)
    write_envi(directory / "subset.data/elevation.img", power[::-1])
    if not is_projected:
        lonlat = compute_lonlat([(0.5 + 50 * x, 0.5 + 40 * y) for y in range(9) for x in range(9)])
        for name, values in zip(("longitude", "latitude"), lonlat.T, strict=True):
            write_envi(directory / f"subset.data/tie_point_grids/{name}.img", values.reshape(9, 9))
            grid = format_elements(TIE_POINT_GRID_NAME=name, OFFSET_X=0.5, OFFSET_Y=0.5, STEP_X=50, STEP_Y=40)
            header += format_elements(Tie_Point_Grid_Info=grid)
    return write_file(directory / "subset.dim", format_elements(Dimap_Document=header))


def write_dimap_in_radar_geometry(directory, sigma0, units):
    write_dimap(directory, sigma0, units, is_projected=False)


def write_zipped_dimap(directory, sigma0, units):
    zip_directory(write_dimap(directory / "subset", sigma0, units).parent)


def write_snap_geotiff(directory, sigma0, units, tie_points=None, is_big_tiff=False):
    """Big-endian, with tie points, and with the band names only in the DIMAP header."""
    values = ENCODERS[units](np.dstack(list(sigma0.values()))).astype(">f4")
    (height, width, count), header = values.shape, ""
    for index, polarisation in enumerate(sigma0):
        band_info = format_elements(BAND_INDEX=index, BAND_NAME=f"Sigma0_{polarisation}", PHYSICAL_UNIT=units)
        header += format_elements(Spectral_Band_Info=band_info)
    production = format_elements(PRODUCT_SCENE_RASTER_START_TIME="12-JUN-2022 17:33:29.000000")
    header = format_elements(Dimap_Document=format_elements(Production=production, Image_Interpretation=header))
    tie_points = create_tie_points(sigma0) if tie_points is None else tie_points
    tags = TiffImagePlugin.ImageFileDirectory_v2(b"II+\0" + bytes(12) if is_big_tiff else b"MM\0*" + bytes(4), b"MM")
    # Pillow adds the end of the directory to the strip offset, tag 273.
    tags.update({256: width, 257: height, 258: (32,) * count, 259: 1, 262: 1, 273: 0, 277: count, 278: height})
    tags.update({279: values.nbytes, 339: (3,) * count})
    for tag, tag_type, value in (
        (33550, TiffTags.DOUBLE, (1.0, 1.0, 0.0)),
        (33922, TiffTags.DOUBLE, tuple(np.insert(tie_points, [2, 4], 0, axis=1).ravel())),
        (34735, TiffTags.SHORT, (1, 1, 2, 3, 1024, 0, 1, 2, 1025, 0, 1, 1, 2048, 0, 1, 4326)),
        (65000, TiffTags.ASCII, f'<?xml version="1.0"?>{header}'),
    ):
        tags.tagtype[tag], tags[tag] = tag_type, value
    file = io.BytesIO()
    tags.save(file)
    return write_file(directory / "subset_Cal.tif", file.getvalue() + values.tobytes())


def write_snap_big_tiff(directory, sigma0, units):
    write_snap_geotiff(directory, sigma0, units, is_big_tiff=True)


def write_browser(directory, sigma0, units):
    prefix = BROWSER_NAME.format(*sigma0)
    for polarisation, power in sigma0.items():
        bands = np.array([power, np.ones_like(power)], "f4")
        write_tiff(directory / f"{prefix}_{polarisation}_(Raw).tiff", bands, **MAP_GRID)
        write_tiff(directory / f"{prefix}_{polarisation}_-_decibel_gamma0.tiff", PREVIEW, **MAP_GRID)
    write_tiff(directory / f"{prefix}_RGB_ratio.tiff", np.stack([PREVIEW] * 3), **MAP_GRID)


def write_geotiff(directory, sigma0, units):
    bands = [ENCODERS[units](power) for power in sigma0.values()]
    names = [*(f"{units}_{polarisation}" for polarisation in sigma0), "angle"]
    write_bands([*bands, np.full_like(bands[0], 39)], names, path=directory / f"{GRD_NAME}.tif", **MAP_GRID)


def write_geotiff_per_polarisation(directory, sigma0, units):
    for polarisation, power in sigma0.items():
        write_bands([ENCODERS[units](power)], [units], path=directory / f"{polarisation}/{GRD_NAME}.tif", **MAP_GRID)
    write_tiff(directory / f"{GRD_NAME}_incidence_angle.tif", PREVIEW, **MAP_GRID)


def write_earth_engine_tiles(directory, sigma0, units, tile_side=100):
    bands = np.rint([100 * ENCODERS["db"](power) for power in sigma0.values()])
    for top in range(0, bands.shape[1], tile_side):
        for left in range(0, bands.shape[2], tile_side):
            path, transform = (
                directory / f"{GRD_NAME}-{top:010}-{left:010}.tif",
                TRANSFORM @ Affine.translation(left, top),
            )
            tile = bands[:, top : top + tile_side, left : left + tile_side]
            write_bands(tile, list(sigma0), "i2", path, crs=UTM, transform=transform, nodata=-32768)


def write_netcdf(directory, sigma0, units, days=(11850,)):
    """Day 11,850 is 12 June 2022. Each later time step is shifted by one more row."""
    directory.mkdir(exist_ok=True)
    height, width = next(iter(sigma0.values())).shape
    x, y = TRANSFORM.c + 10 * (np.arange(width) + 0.5), TRANSFORM.f - 10 * (np.arange(height) + 0.5)
    with netcdf_file(directory / "openEO.nc", "w") as file:
        file.Conventions = "CF-1.9"
        for name, values in (("t", days), ("y", y), ("x", x)):
            file.createDimension(name, len(values))
            variable = file.createVariable(name, "d", (name,))
            variable[:], variable.units = values, "days since 1990-1-1" if name == "t" else "m"
            variable.standard_name = "time" if name == "t" else f"projection_{name}_coordinate"
        file.createVariable("crs", "c", ()).spatial_ref = CRS.from_string(UTM).to_wkt()
        for polarisation, power in sigma0.items():
            variable = file.createVariable(polarisation, "f", ("t", "y", "x"))
            variable[:] = [np.roll(ENCODERS[units](power), step, axis=0) for step in range(len(days))]
            variable.grid_mapping, variable.units = "crs", units
    return directory / "openEO.nc"


def _format_geolocation_grid(sigma0):
    points = ""
    for column, row, longitude, latitude in create_tie_points(sigma0):
        image = format_elements(line=row - 0.5, pixel=column - 0.5)
        geodetic = format_elements(latitude=latitude, longitude=longitude, height=0)
        points += format_elements(imageTiePoint=format_elements(imageCoordinate=image, geodeticCoordinate=geodetic))
    ellipsoid = format_elements(ellipsoidName="WGS84", semiMajorAxis=6378137, semiMinorAxis=6356752.314245)
    return points, ellipsoid


def write_radarsat2(directory, sigma0, units):
    """The images have no GCPs, so the positions must come from `product.xml`."""
    product, images = directory / f"RS2_OK1_PK2_DK3_W2_20220612_173329_{'_'.join(sigma0)}_SGF", ""
    for polarisation, power in sigma0.items():
        write_tiff(product / f"imagery_{polarisation}.tif", convert_to_digital_numbers(power))
        images += f'<fullResolutionImageData pole="{polarisation}">imagery_{polarisation}.tif</fullResolutionImageData>'
    write_tiff(product / "BrowseImage.tif", PREVIEW)
    raster = format_elements(dataType="Magnitude Detected", bitsPerSample=16)
    raster += format_elements(numberOfLines=len(power), numberOfSamplesPerLine=power.shape[1])
    points, ellipsoid = _format_geolocation_grid(sigma0)
    geography = format_elements(geolocationGrid=points, referenceEllipsoidParameters=ellipsoid)
    content = format_elements(
        sourceAttributes=format_elements(rawDataStartTime="2022-06-12T17:33:29.000000Z"),
        imageGenerationParameters=format_elements(generalProcessingInformation=format_elements(productType="SGF")),
        imageAttributes=format_elements(rasterAttributes=raster, geographicInformation=geography) + images,
    )
    write_file(product / "product.xml", f'<product xmlns="http://www.rsi.ca/rs2/prod/xml/schemas">{content}</product>')
    return product


def write_zipped_radarsat2(directory, sigma0, units):
    zip_directory(write_radarsat2(directory, sigma0, units))


def write_rcm(directory, sigma0, units):
    product = directory / f"RCM1_OK1_PK2_1_SC30MA_20220612_173329_{'_'.join(sigma0)}_GRD"
    for polarisation, power in sigma0.items():
        path = product / f"imagery/2_1_{polarisation}.tif"
        write_tiff(path, convert_to_digital_numbers(power), **create_gcp_profile(sigma0))
    write_file(product / "preview/productOverview.png", PREVIEW)
    write_file(product / "metadata/product.xml", "<product/>")


def write_iceye(directory, sigma0, units):
    prefix = directory / "ICEYE_U1ABCD_20220612T173329Z_1000000_X42_SM"
    bands = list(map(convert_to_digital_numbers, sigma0.values()))
    write_bands(bands, list(sigma0), "u2", f"{prefix}_GRD.tif", **create_gcp_profile(sigma0))
    for suffix in ("SLC.tif", "QLK.tif", "CSI.tif", "THM.png"):
        write_file(prefix.with_name(f"{prefix.name}_{suffix}"), PREVIEW)


def write_alos2(directory, sigma0, units):
    for polarisation, power in sigma0.items():
        name = f"{polarisation}-ALOS2434561080-220612-FBDR2.1GUA"
        write_tiff(directory / f"IMG-{name}.tif", convert_to_digital_numbers(power), **MAP_GRID)
        write_file(directory / f"BRS-{name}.jpg", PREVIEW)
    write_file(directory / "summary.txt", 'Img_SceneStartDateTime="20220612 17:33:29.000"\n')


def write_ceos_image(path, amplitude):
    """Write a CEOS SAR image file: a 720-byte descriptor, and a record with a 192-byte prefix for each line."""
    (height, width), descriptor = amplitude.shape, bytearray(b" " * 720)
    record_size = 192 + 2 * width
    descriptor[:12] = struct.pack(">I4BI", 1, 50, 192, 18, 18, 720)
    fields = {180: f"{height:6}{record_size:6}", 216: f"{16:4}{1:4}{2:4}", 232: f"{1:4}{height:8}{0:4}{width:8}"}
    fields |= {256: f"{0:4}{0:4}{0:4}BSQ {1:2}{1:2}{192:4}{2 * width:8}{0:4}", 428: "IU2 "}
    for offset, text in fields.items():
        descriptor[offset : offset + len(text)] = text.encode()
    records = (
        struct.pack(">I4BI", row + 2, 50, 11, 18, 20, record_size).ljust(192, b"\0") + line.astype(">u2").tobytes()
        for row, line in enumerate(amplitude)
    )
    return write_file(path, bytes(descriptor) + b"".join(records))


def write_gaofen3(directory, sigma0, units):
    """Level 1A: I and Q, and RPCs in RPB syntax."""
    tie_points = create_tie_points(sigma0)
    offsets, scales = tie_points.mean(axis=0), np.ptp(tie_points, axis=0)
    normalised = (tie_points - offsets) / scales
    longitude, latitude = normalised[:, 2:].T
    terms = np.column_stack([longitude**0, longitude, latitude, 0 * latitude, longitude * latitude])
    rpb = ""
    for axis, offset, scale in zip(("samp", "line", "long", "lat"), offsets - (0.5, 0.5, 0, 0), scales, strict=True):
        rpb += f"\t{axis}Offset = {offset};\n\t{axis}Scale = {scale};\n"
    for axis, numerator in zip(("samp", "line"), np.linalg.lstsq(terms, normalised[:, :2])[0].T, strict=True):
        for part, coefficients in (("Num", np.pad(numerator, (0, 15))), ("Den", np.eye(20)[0])):
            rpb += f"\t{axis}{part}Coef = (\n" + ",\n".join(f"\t\t{value:+.15e}" for value in coefficients) + ");\n"
    rpb = (
        f'satId = "GF3";\nBEGIN_GROUP = IMAGE\n{rpb}\theightOffset = 0;\n\theightScale = 500;\nEND_GROUP = IMAGE\nEND;'
    )
    for polarisation, power in sigma0.items():
        prefix = f"{directory}/GF3_KAS_FSII_030000_E4.5_N54.1_20220612_L1A_{polarisation}_L10006000000"
        values = 3000 * np.sqrt(power) * np.exp(2j * np.pi * np.random.default_rng(0).random(power.shape))
        write_bands(np.rint([values.real, values.imag]), dtype="i2", path=f"{prefix}.tiff")
        write_file(directory.parent / f"{prefix}.rpc", rpb)
        Image.fromarray(PREVIEW).save(f"{prefix}.thumb.jpg")


LAYOUT_WRITERS = (
    *(write_safe, write_zipped_safe, write_safe_and_its_zip, write_hyp3, write_zipped_hyp3, write_opera),
    *(write_dimap, write_dimap_in_radar_geometry, write_zipped_dimap, write_browser, write_earth_engine_tiles),
    *(write_geotiff, write_geotiff_per_polarisation, write_netcdf, write_radarsat2, write_zipped_radarsat2),
    *(write_rcm, write_iceye, write_alos2, write_gaofen3, write_snap_geotiff, write_snap_big_tiff),
)
