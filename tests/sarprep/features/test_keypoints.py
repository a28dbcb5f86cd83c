import cv2
import numpy as np
import pytest

from sarprep.features.keypoints import find_keypoints, find_overlaps
from tests.support import create_speckled_image, format_voc, write_file


def orient_image(image, orientation):
    """Return one of the eight flips and 90° rotations of `image`."""
    return np.rot90(image[:, ::-1] if orientation >= 4 else image, orientation)


@pytest.mark.parametrize("orientation", range(8))
def test_overlap_is_found_in_every_orientation(orientation):
    scene = np.random.default_rng(orientation).rayleigh(40, (400, 500)).clip(0, 255).astype(np.uint8)
    jpeg = cv2.imencode(".jpg", orient_image(scene[37:290, 101:400], orientation), [cv2.IMWRITE_JPEG_QUALITY, 90])[1]
    chips = [create_speckled_image(seed)[0] for seed in range(40)]
    images = [
        scene[:256, :256],
        cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE),
        scene[300:],
        orient_image(chips[0], orientation),
    ]
    assert find_overlaps(list(map(find_keypoints, images + chips))).tolist() == [[0, 1], [3, 4]]


def test_images_without_keypoints_overlap_nothing():
    images = [np.zeros((64, 64), np.uint8)] * 2 + [create_speckled_image(0)[0][:8]] * 2
    assert find_overlaps(list(map(find_keypoints, images))).shape == find_overlaps([]).shape == (0, 2)


def test_flipped_and_rotated_test_images_are_leaks(tmp_path, build_cache):
    for seed in range(12):
        image, objects = create_speckled_image(seed)
        for name, pixels in ((f"train/{seed}", image), (f"test/{seed + 100}", orient_image(image, seed))):
            if seed < 8 or name.startswith("train"):
                write_file(tmp_path / f"set/{name}.png", pixels)
                write_file(tmp_path / f"set/{name}.xml", format_voc(objects))
    write_file(tmp_path / "set/test/200.png", create_speckled_image(200)[0])
    write_file(tmp_path / "set/test/200.xml", format_voc([]))
    cache = build_cache(tmp_path / "set")
    sources = {name: source for name, source in zip(cache.names, cache.get_column("leaks_from"), strict=True) if source}
    assert sources == {str(seed + 100): str(seed) for seed in range(8)}
