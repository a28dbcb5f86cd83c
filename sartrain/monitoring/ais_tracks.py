"""Estimate where each AIS ship was when the radar imaged it, and where it appears in the image."""

from typing import NamedTuple

import numpy as np

from sarprep.geo.geodesy import compute_local_axes, convert_to_ecef
from sartrain.monitoring.searched_scene import SearchedScene, convert_ecef_to_lonlat

METRES_PER_SECOND_PER_KNOT = 1852 / 3600
MIN_MOVING_SPEED_KN = 0.5  # below it, the reported course is noise
MAX_TRACK_SPEED_M_S = 30  # consecutive reports that imply more are from different ships, or corrupt
MAX_TRACK_JUMP_M = 500
MIN_VELOCITY_BASELINE_S = 10
# The bridge of a merchant ship, and so its antenna, is usually aft of its centre by this fraction of its length.
AFT_ANTENNA_FRACTION = 0.25
MIN_AFT_ANTENNA_LENGTH_M = 80
# Standard deviations of the predicted image position.
GEOLOCATION_SIGMA_M = 30
ANTENNA_SIGMA_FRACTION = 0.2  # of the ship's length
DEFAULT_LENGTH_M = 100
DRIFT_SIGMA_M_S = 0.1
VELOCITY_SIGMA_FRACTION = 0.15  # of the speed
UNKNOWN_VELOCITY_SIGMA_M_S = 2
# The Doppler displacement is the line-of-sight speed times slant range over platform speed, about 110 s.
DOPPLER_SECONDS = 70  # the same, per unit of ground speed in range


class ShipStates(NamedTuple):
    """One row per track."""

    reports: np.ndarray  # the report nearest in time, with the length and name of any report of the track
    times: np.ndarray  # Unix seconds at which the ship's line was imaged
    lonlat: np.ndarray  # the ship's position at that time
    imaged_points: np.ndarray  # the ship's centre with the Doppler displacement, Earth-centred
    sigmas_m: np.ndarray  # of `imaged_points`, per axis


def _is_reachable(offsets: np.ndarray, durations: np.ndarray) -> np.ndarray:
    return np.linalg.norm(offsets, axis=-1) <= MAX_TRACK_JUMP_M + MAX_TRACK_SPEED_M_S * abs(durations)


def _split_into_tracks(reports: np.ndarray) -> list[np.ndarray]:
    """Return the time-ordered reports of each ship. Ships that share an MMSI are separated by continuity."""
    reports = reports[np.lexsort([reports["time"], reports["mmsi"]])]
    points, times = convert_to_ecef(reports["lonlat"]), reports["time"]
    is_first = np.diff(reports["mmsi"], prepend=-1) != 0
    is_continuous = is_first | np.r_[True, _is_reachable(np.diff(points, axis=0), np.diff(times))]
    tracks = []
    for rows in np.split(np.arange(len(reports)), np.flatnonzero(is_first)[1:]):
        if is_continuous[rows].all():
            tracks.append(reports[rows])
            continue
        chains = [[rows[0]]]
        for row in rows[1:]:
            last_rows = [chain[-1] for chain in chains]
            offsets = points[last_rows] - points[row]
            is_reachable = _is_reachable(offsets, times[last_rows] - times[row])
            if is_reachable.any():
                chains[int(np.where(is_reachable, np.linalg.norm(offsets, axis=1), np.inf).argmin())].append(row)
            else:
                chains.append([row])
        # A lone report beside a longer track is a corrupt position.
        min_length = 2 if max(map(len, chains)) > 2 else 1
        tracks += [reports[chain] for chain in chains if len(chain) >= min_length]
    return tracks


def _compute_velocities(reports: np.ndarray, points: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Return Earth-centred velocities from speed and course, else from neighbouring reports, else NaN.

    `first` and `last` hold, for each report, the first and last row of its track.
    """
    course, speed = np.radians(reports["course_deg"]), METRES_PER_SECOND_PER_KNOT * reports["speed_kn"]
    east_north = speed[:, None] * np.column_stack([np.sin(course), np.cos(course)])
    east_north[reports["speed_kn"] < MIN_MOVING_SPEED_KN] = 0
    velocities = np.einsum("ni,nij->nj", east_north, compute_local_axes(reports["lonlat"])[:, :2])
    for step in (1, 3):
        rows = np.flatnonzero(np.isnan(velocities[:, 0]))
        before, after = np.maximum(rows - step, first[rows]), np.minimum(rows + step, last[rows])
        durations = reports["time"][after] - reports["time"][before]
        durations[durations < MIN_VELOCITY_BASELINE_S] = np.nan
        velocities[rows] = (points[after] - points[before]) / durations[:, None]
    return velocities


def _get_nearest_report(track: np.ndarray, time: float) -> np.ndarray:
    report = track[[abs(track["time"] - time).argmin()]]
    for name in ("length_m", "to_bow_m"):
        report[name] = np.fmax.reduce(track[name])
    report["name"] = next(filter(None, track["name"]), None)
    return report


def _compute_centre_offsets(reports: np.ndarray) -> np.ndarray:
    """Return the (n, 2) metres east and north from each antenna to its ship's centre; 0 without a heading or length."""
    length, heading = reports["length_m"], np.radians(reports["heading_deg"])
    typical = np.where(length >= MIN_AFT_ANTENNA_LENGTH_M, AFT_ANTENNA_FRACTION * length, 0)
    distance = np.where(np.isnan(reports["to_bow_m"]), typical, reports["to_bow_m"] - length / 2)
    return np.nan_to_num(distance[:, None] * np.column_stack([np.sin(heading), np.cos(heading)]))


def estimate_ship_states(reports: np.ndarray, scene: SearchedScene, scene_time: float) -> ShipStates:
    """Interpolate or extrapolate each track in the non-empty `reports` to the time of its own image line."""
    tracks, geometry = _split_into_tracks(reports), scene.viewing_geometry
    nearest = np.concatenate([_get_nearest_report(track, scene_time) for track in tracks])
    times = np.full(len(tracks), scene_time)
    if geometry is not None:
        line_times = geometry.compute_zero_doppler_times(nearest["lonlat"])
        times = np.where(np.isnat(line_times), times, line_times.astype("datetime64[us]").astype(np.int64) / 1e6)

    reports, counts = np.concatenate(tracks), np.array([len(track) for track in tracks])
    last = counts.cumsum() - 1
    first = last - counts + 1
    points = convert_to_ecef(reports["lonlat"])
    velocities = _compute_velocities(reports, points, first.repeat(counts), last.repeat(counts))
    has_velocity, velocities = ~np.isnan(velocities[:, 0]), np.nan_to_num(velocities)

    # Interpolate between the reports before and after by a cubic Hermite spline. At either end of a track, both are
    # the same report, `fraction` is 0, and the formula reduces to dead reckoning.
    next_rows = first + np.add.reduceat(reports["time"] <= times.repeat(counts), first, dtype=int)
    before, after = np.maximum(next_rows - 1, first), np.minimum(next_rows, last)
    elapsed, remaining = times - reports["time"][before], reports["time"][after] - times
    fraction = np.divide(elapsed, elapsed + remaining, out=np.zeros(len(tracks)), where=before != after)
    positions = (
        points[before]
        + (fraction**2 * (3 - 2 * fraction))[:, None] * (points[after] - points[before])
        + (elapsed * (1 - fraction) ** 2)[:, None] * velocities[before]
        - (remaining * fraction**2)[:, None] * velocities[after]
    )
    velocity = velocities[before] + fraction[:, None] * (velocities[after] - velocities[before])

    lonlat = convert_ecef_to_lonlat(positions)
    axes, imaged_points = compute_local_axes(lonlat)[:, :2], convert_to_ecef(lonlat)
    offsets = _compute_centre_offsets(nearest).astype(float)
    if geometry is not None:
        offsets += np.nan_to_num(geometry.compute_doppler_displacement(lonlat, np.einsum("nij,nj->ni", axes, velocity)))
    imaged_points += np.einsum("ni,nij->nj", offsets, axes)

    speed = np.maximum(np.linalg.norm(velocities[before], axis=1), np.linalg.norm(velocities[after], axis=1))
    unknown_sigma = np.fmax(METRES_PER_SECOND_PER_KNOT * nearest["speed_kn"], UNKNOWN_VELOCITY_SIGMA_M_S)
    velocity_sigma = np.where(has_velocity[before], DRIFT_SIGMA_M_S + VELOCITY_SIGMA_FRACTION * speed, unknown_sigma)
    errors = (
        np.full(len(tracks), GEOLOCATION_SIGMA_M),
        ANTENNA_SIGMA_FRACTION * np.nan_to_num(nearest["length_m"], nan=DEFAULT_LENGTH_M),
        velocity_sigma * abs(elapsed) * (1 - fraction),
        DOPPLER_SECONDS * (velocity_sigma if geometry is not None else np.maximum(speed, velocity_sigma)),
    )
    return ShipStates(nearest, times, lonlat, imaged_points, np.linalg.norm(errors, axis=0))
