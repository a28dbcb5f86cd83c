"""The radar's viewing geometry, and the along-track displacements that follow from it."""

import math
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from sarprep.geo.geodesy import compute_local_axes, convert_to_ecef

SENTINEL_1_WAVELENGTH_M = 0.05546576
SENTINEL_1_INCLINATION = math.radians(98.18)
SENTINEL_1_ORBIT_RADIUS_M = 7_073_000
SENTINEL_1_INERTIAL_SPEED_M_S = 7_507
EARTH_ROTATION_RAD_S = 7.292115e-5
NOMINAL_INCIDENCE_DEG = 39  # at the centre of the IW swath
INCIDENCE_STEP_DEG = 0.5  # between hypotheses; an ambiguity's offset changes by about 30 m
SWATH_EDGE_TOLERANCE_DEG = 0.3
ZERO_DOPPLER_ITERATIONS = 5


class Swath(NamedTuple):
    prf_hz: float
    min_incidence_deg: float
    max_incidence_deg: float


IW_SWATHS = (Swath(1717.13, 30.0, 36.5), Swath(1451.63, 35.8, 41.8), Swath(1685.82, 41.1, 46.1))


class _Look(NamedTuple):
    """The satellite as seen from n points at zero Doppler. Horizontal vectors are (n, 2) east and north."""

    seconds: np.ndarray  # after the reference time
    slant_range_m: np.ndarray
    speed_m_s: np.ndarray  # Earth-fixed
    along_track: np.ndarray  # a unit vector
    line_of_sight: np.ndarray  # the horizontal part of the unit vector towards the satellite


@dataclass(frozen=True)
class ViewingGeometry:
    """An annotated orbit or, without `state_vectors`, Sentinel-1's nominal orbit at dawn or dusk.

    Attributes:
        reference_time: A naive UTC time within the acquisition.
        state_vectors: Rows of the seconds after `reference_time`, the Earth-fixed position and the velocity.
        swaths: The sub-swaths, from near to far range; none if their pulse repetition frequencies are unknown.
        wavelength_m: The radar's wavelength.
    """

    reference_time: datetime
    state_vectors: tuple[tuple[float, ...], ...] = ()
    swaths: tuple[Swath, ...] = IW_SWATHS
    wavelength_m: float = SENTINEL_1_WAVELENGTH_M

    @property
    def is_exact(self) -> bool:
        return bool(self.state_vectors)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as values that JSON can hold."""
        return asdict(self) | {"reference_time": self.reference_time.isoformat()}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ViewingGeometry":
        return cls(
            datetime.fromisoformat(fields["reference_time"]),
            tuple(map(tuple, fields["state_vectors"])),
            tuple(map(Swath._make, fields["swaths"])),
            fields["wavelength_m"],
        )

    def _interpolate_orbit(self, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, 3) positions and velocities, by cubic Hermite interpolation."""
        table = np.array(self.state_vectors)
        rows = (np.searchsorted(table[:, 0], seconds) - 1).clip(0, len(table) - 2)
        (t0, p0, v0), (t1, p1, v1) = (np.split(table[index], [1, 4], axis=1) for index in (rows, rows + 1))
        duration, t = t1 - t0, seconds[:, None] - t0
        mean_velocity = (p1 - p0) / duration
        quadratic, cubic = (3 * mean_velocity - 2 * v0 - v1) / duration, (v0 + v1 - 2 * mean_velocity) / duration**2
        return p0 + t * (v0 + t * (quadratic + t * cubic)), v0 + t * (2 * quadratic + 3 * t * cubic)

    def _compute_exact_look(self, lonlat: np.ndarray) -> _Look:
        targets, seconds = convert_to_ecef(lonlat), np.zeros(len(lonlat))
        for _ in range(ZERO_DOPPLER_ITERATIONS):
            positions, velocities = self._interpolate_orbit(seconds)
            # The zero-Doppler plane sweeps the ground more slowly than the satellite moves.
            ground_speed_ratio = np.vecdot(targets, positions) / np.vecdot(positions, positions)
            sweep_rate = ground_speed_ratio * np.vecdot(velocities, velocities)
            seconds = seconds + np.vecdot(targets - positions, velocities) / sweep_rate
        positions, velocities = self._interpolate_orbit(seconds)
        horizontal_axes, slant_range_m = compute_local_axes(lonlat)[:, :2], np.linalg.norm(positions - targets, axis=1)
        along_track = np.matvec(horizontal_axes, velocities)
        return _Look(
            seconds,
            slant_range_m,
            np.linalg.norm(velocities, axis=1),
            along_track / np.linalg.norm(along_track, axis=1, keepdims=True),
            np.matvec(horizontal_axes, positions - targets) / slant_range_m[:, None],
        )

    def _compute_nominal_look(self, lonlat: np.ndarray, incidence_deg: float) -> _Look:
        """Place a circular orbit so that the right-looking radar sees each point at `incidence_deg`."""
        incidence, latitudes = math.radians(incidence_deg), np.radians(lonlat[:, 1])
        earth_radii = np.linalg.norm(convert_to_ecef(lonlat), axis=1)
        central_angles = incidence - np.arcsin(earth_radii / SENTINEL_1_ORBIT_RADIUS_M * math.sin(incidence))
        utc_hours = self.reference_time.hour + self.reference_time.minute / 60
        is_ascending = (utc_hours + lonlat[:, 0] / 15) % 24 >= 12  # Sentinel-1 flies north at dusk

        # The orbit's normal points left of the track, and its polar component is the cosine of the inclination.
        polar_component = math.cos(SENTINEL_1_INCLINATION) + np.sin(central_angles) * np.sin(latitudes)
        east = (polar_component / (np.cos(central_angles) * np.cos(latitudes))).clip(-1, 1)
        north = np.sqrt(1 - east**2) * np.where(is_ascending, 1, -1)
        velocities = SENTINEL_1_INERTIAL_SPEED_M_S * np.column_stack([east, north])
        velocities[:, 0] -= EARTH_ROTATION_RAD_S * SENTINEL_1_ORBIT_RADIUS_M * np.cos(latitudes)
        speeds = np.linalg.norm(velocities, axis=1)
        along_track = velocities / speeds[:, None]
        return _Look(
            np.zeros(len(lonlat)),
            SENTINEL_1_ORBIT_RADIUS_M * np.sin(central_angles) / math.sin(incidence),
            speeds,
            along_track,
            math.sin(incidence) * along_track[:, ::-1] * (-1, 1),
        )

    def _compute_look(self, lonlat: np.ndarray) -> _Look:
        if self.is_exact:
            return self._compute_exact_look(lonlat)
        return self._compute_nominal_look(lonlat, NOMINAL_INCIDENCE_DEG)

    def compute_zero_doppler_times(self, lonlat: np.ndarray) -> np.ndarray:
        """Return the (n,) datetime64 at which each point was imaged; on the nominal orbit, `reference_time`."""
        microseconds = np.rint(self._compute_look(lonlat).seconds * 1e6)
        return np.datetime64(self.reference_time, "us") + microseconds.astype("timedelta64[us]")

    def compute_doppler_displacement(self, lonlat: np.ndarray, velocities_m_s: np.ndarray) -> np.ndarray:
        """Return the (n, 2) metres east and north from each moving target to where it appears in the image.

        A target that approaches the radar reaches zero Doppler late, so it appears further along the track.

        Args:
            lonlat: (n, 2) true positions.
            velocities_m_s: (n, 2) velocities east and north.
        """
        look = self._compute_look(lonlat)
        distances_m = look.slant_range_m / look.speed_m_s * np.vecdot(velocities_m_s, look.line_of_sight)
        return distances_m[:, None] * look.along_track

    def compute_height_displacement(self, lonlat: np.ndarray, heights_m: np.ndarray) -> np.ndarray:
        """Return the (n, 2) metres east and north to the points, `heights_m` higher, that have the same pixel."""
        line_of_sight = self._compute_look(lonlat).line_of_sight
        squared_sines = np.vecdot(line_of_sight, line_of_sight)
        return -line_of_sight * (heights_m * np.sqrt(1 - squared_sines) / squared_sines)[:, None]

    def compute_ambiguity_offsets_m(self, lonlat: np.ndarray) -> np.ndarray:
        """Return (n, k, 2) hypotheses, in metres east and north, of the offset of the first azimuth ambiguity.

        It lies at wavelength × slant range × PRF / (2 × speed) before and behind its source. On an exact orbit the two
        hypotheses differ only at the edge of a sub-swath. On the nominal one they span every sub-swath.
        """
        if self.is_exact:
            look = self._compute_exact_look(lonlat)
            incidence_deg = np.degrees(np.arcsin(np.linalg.norm(look.line_of_sight, axis=1)))
            prfs_hz, near_edges, far_edges = np.array(self.swaths).T
            swath_indices = (
                np.searchsorted(far_edges[:-1], incidence_deg - SWATH_EDGE_TOLERANCE_DEG),
                np.searchsorted(near_edges[1:], incidence_deg + SWATH_EDGE_TOLERANCE_DEG),
            )
            hypotheses = [(look, prfs_hz[indices]) for indices in swath_indices]
        else:
            hypotheses = [
                (self._compute_nominal_look(lonlat, incidence), prf_hz)
                for prf_hz, near_edge, far_edge in self.swaths
                for incidence in np.arange(near_edge, far_edge + INCIDENCE_STEP_DEG / 2, INCIDENCE_STEP_DEG)
            ]
        offsets_m = [
            (self.wavelength_m * look.slant_range_m * prf_hz / (2 * look.speed_m_s))[:, None] * look.along_track
            for look, prf_hz in hypotheses
        ]
        return np.stack(offsets_m, axis=1)
