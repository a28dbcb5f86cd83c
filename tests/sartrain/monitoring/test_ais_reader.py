import gzip
import io
import zipfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

from sarprep import UserError
from sarprep.geo.geodesy import convert_to_ecef
from sartrain.monitoring import ais_files
from sartrain.monitoring.ais_reader import AisQuery, check_ais_files, read_ais
from sartrain.monitoring.ais_values import parse_times
from tests.sartrain.monitoring.ais_support import CENTRE, NOAA_HEADER, format_report
from tests.support import write_file

TIME = datetime(2024, 2, 1, 10, tzinfo=UTC)
QUERY = AisQuery(TIME.timestamp(), convert_to_ecef(np.array([CENTRE]))[0], 100_000)
NOAA_ROW = "219000001,2024-02-01T10:00:00,54.1,4.2,12.5,270.0,511,SØRINE,90"
NOAA = f"{NOAA_HEADER}\n{NOAA_ROW}\n"
DANISH_HEADER = (
    "# Timestamp,Type of mobile,MMSI,Latitude,Longitude,Navigational status,ROT,SOG,COG,Heading,IMO,Callsign,Name,"
    "Ship type,Cargo type,Width,Length,Type of position fixing device,Draught,Destination,ETA,Data source type"
)
DANISH_ROW = (
    "01/02/2024 10:00:00,Class A,219000001,54.1,4.2,Moored,,12.5,270.0,,Unknown,,SØRINE,Cargo,,14,90,GPS,,,,AIS"
)


def read_reports(name, content):
    return read_ais([write_file(Path(name), content)], [QUERY]).reports[0]


def create_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def create_parquet(**position):
    columns = {"mmsi": [219000001], "base_date_time": [TIME], "sog": [12.5], "cog": [270.0], "length": [90]}
    pq.write_table(pa.table(columns | {"vessel_name": ["SØRINE"]} | position), buffer := io.BytesIO())
    return buffer.getvalue()


FILES = {
    "noaa.csv": NOAA,
    "noaa.csv.gz": gzip.compress(NOAA.encode()),
    "noaa.csv.zst": pa.compress(NOAA.encode(), "zstd", asbytes=True),
    "noaa.zip": create_zip({"a/AIS.CSV": NOAA, "__MACOSX/a/._AIS.CSV": "\0", "README.txt": "text"}),
    "negative-course.csv": NOAA.replace("270.0", "-139.6"),
    "heading-only.csv": NOAA.replace("270.0,511", "360.0,270"),
    "columns.parquet": create_parquet(longitude=[4.2], latitude=[54.1]),
    "geometry.parquet": create_parquet(geometry=[shapely.Point(4.2, 54.1).wkb]),
    "danish.csv": f"{DANISH_HEADER}\r\n{DANISH_ROW}\r\n",
    "danish-headerless.csv": DANISH_ROW.replace(",", ";").replace(".", ",") + "\r\n",
    "spreadsheet.csv": "\ufeffExport\r\n\r\n" + NOAA.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "utf-16.csv": NOAA.replace(",", "\t").encode("utf-16"),
    "windows-1252.csv": NOAA.encode("cp1252"),
    "concatenated.csv": NOAA + NOAA,
    "other.csv": "ssvid,lon,lat,timestamp,speed (kn),course,shipname,length_m\n"
    "219000001.0,4.2,54.1,2024-02-01 10:00:00 UTC,12.5,270,SØRINE,90\n",
}


@pytest.mark.parametrize("name", FILES)
def test_file_formats_give_the_same_report(name):
    (report,) = read_reports(name, FILES[name])

    check_ais_files([name])
    assert (report["mmsi"], report["time"], report["lonlat"].tolist()) == (219000001, TIME.timestamp(), [4.2, 54.1])
    assert report[["speed_kn", "course_deg", "length_m", "name", "is_ship"]].item() == (12.5, 270, 90, "SØRINE", True)


@pytest.mark.parametrize(
    "text",
    [
        *("2024-01-31T14:08:57", "2024-01-31 14:08:57Z", "2024-01-31T15:38:57+01:30", "2024-01-31 09:08:57.000-05"),
        *("2024/1/31 14:08:57", "31.01.2024 14:08:57", "31/01/2024 14:08:57", "1/31/2024 2:08:57 PM"),
        *(" 2024-01-31 15:08:57 +0100", "1706710137", "1706710137000", "1.706710137e9"),
    ],
)
def test_time_formats_are_parsed_as_utc(text):
    expected = datetime(2024, 1, 31, 14, 8, 57, tzinfo=UTC).timestamp()

    assert parse_times(pa.array([text]), is_day_first=False).tolist() == [expected]
    np.testing.assert_equal(parse_times(pa.array([text, "", None]), is_day_first=False), [expected, np.nan, np.nan])


def test_sentinel_values_are_unknown_and_stations_are_not_ships():
    rows = [
        DANISH_ROW.replace("12.5,270.0,", "102.3,360.0,511").replace(",90,", ",0,"),
        DANISH_ROW.replace("219000001,54.1,4.2", "219000002,91.0,181.0"),
        DANISH_ROW.replace("Class A,219000001", "AtoN,219000003"),
        DANISH_ROW.replace("219000001", "992190001"),
        DANISH_ROW.replace("219000001", "002190001"),
    ]

    reports = read_reports("ais.csv", "\n".join([DANISH_HEADER, *rows]))

    (ship,) = reports[reports["is_ship"]]
    assert len(reports) == 4 and ship["mmsi"] == 219000001
    assert np.isnan(ship[["speed_kn", "course_deg", "length_m"]].item()).all()


def test_reports_are_selected_and_subsampled_across_batches(monkeypatch):
    monkeypatch.setattr(ais_files, "CSV_BLOCK_BYTES", 4096)
    seconds = np.random.default_rng(0).permutation(np.arange(-5001, 5000, 10))
    rows = [NOAA_ROW.replace("2024-02-01T10:00:00", str(np.datetime64("2024-02-01T10:00:00") + s)) for s in seconds]

    reports = read_reports("ais.csv", "\n".join([NOAA_HEADER, *rows, format_report(219000002, (150_000, 0))]))

    offsets = reports["time"] - TIME.timestamp()
    assert set(reports["mmsi"]) == {219000001} and {-1, 9} < set(offsets)
    assert len(reports) < 45 and abs(offsets).max() <= 3600


def test_truncated_last_line_is_reported():
    selection = read_ais([write_file(Path("ais.csv"), NOAA + NOAA_ROW[:25])], [QUERY])

    assert len(selection.reports[0]) == 1 and "ais.csv, 1 lines" in selection.warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", NOAA.replace("LAT", "Y"), "no latitude column"),
        ("a.csv", "", "no mmsi"),
        ("a.csv", NOAA.replace("2024-02-01T", "01/02/2024 "), "BaseDateTime.*day/month or month/day"),
        ("a.csv", NOAA.replace("10:00:00", "10:00"), "time with seconds"),
        ("a.csv", NOAA.replace("2024-02-01T10:00:00", "45323.4167"), "45323.4167 is not a Unix time"),
        ("a.csv", NOAA.replace("54.1", "54N"), "LAT.*54N"),
        ("a.csv", NOAA + "1,2\n" * 3, "3 lines"),
        ("a.zip", create_zip({"a.gdb/table": ""}), "no .csv file"),
        ("a.zip", FILES["noaa.zip"][:100], "not a zip"),
        ("a.csv.gz", FILES["noaa.csv.gz"][:60], "Truncated"),
        ("a.parquet", NOAA, "Parquet"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_invalid_file_error_names_file_and_cause(name, content, message):
    with pytest.raises(UserError, match=f"{name}: .*{message}"):
        read_reports(name, content)
