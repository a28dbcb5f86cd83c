"""Decide whether an image without labels is empty or was never labelled."""

from collections import Counter, defaultdict
from collections.abc import Callable

from sarprep.datasets.files import get_directory, get_stem, make_image_key
from sarprep.datasets.matching import ImageIndex
from sarprep.datasets.records import ImageLabels, Problem, ReadOptions
from sarprep.products.measurements import select_measurements
from sarprep.raster.names import remove_polarisation
from sarprep.utils.errors import UserError

MAX_UNCONFIRMED_EMPTY_IMAGES = 2


def _check_empty_fraction(image_index: ImageIndex, empty_images: list[str], selected: dict[str, ImageLabels]) -> None:
    missing_counts, labelled_counts = Counter(map(get_directory, empty_images)), Counter(map(get_directory, selected))
    for directory, count in missing_counts.items():
        if count > labelled_counts[directory] and (
            count > MAX_UNCONFIRMED_EMPTY_IMAGES or len(empty_images) > len(selected)
        ):
            raise UserError(
                f"{count:,} of the {count + labelled_counts[directory]:,} images in {image_index.root}/{directory} "
                "have no label file. If they contain no objects, pass --keep-unlabelled. "
                "If they were never labelled, pass --skip-unlabelled."
            )


def select_empty_images(
    image_index: ImageIndex,
    selected: dict[str, ImageLabels],
    unread: list[str],
    is_listed: Callable[[str], bool],
    options: ReadOptions,
    problems: list[Problem],
) -> list[str]:
    """Return the unlabelled images to keep as empty. Every unlabelled image is appended to `problems`.

    Args:
        image_index: All images.
        selected: The labels of the labelled images.
        unread: The files that were not read.
        is_listed: Returns True if a split list names an image.
        options: Supplies `unlabelled` and `is_mostly_empty`.
        problems: Receives one row per unlabelled image.
    """
    images = [image for images in image_index.directories.values() for image in images]
    unlabelled = [image for image in images if image not in selected and image_index.find_canonical(image) == image]
    if not unlabelled:
        return []
    formats = defaultdict(set)
    for image, labels in selected.items():
        formats[get_directory(image)].add(labels.format)
    has_file_per_image = not all(labels.is_multi_image for labels in selected.values())
    unread_by_key = {make_image_key(get_stem(file)): file for file in unread}
    scenes = set(select_measurements(image_index.root, images))
    labelled_scenes = set(map(remove_polarisation, selected))

    empty_images = []
    for image in unlabelled:
        # In YOLO, a missing label file means an empty image; in other formats the image may be unlabelled.
        is_presumed_empty = formats[get_directory(image)] == {"yolo"} or (has_file_per_image and is_listed(image))
        if make_image_key(image) in unread_by_key:
            problems.append(
                Problem("image with unread labels", image, f"left out; see {unread_by_key[make_image_key(image)]}")
            )
        elif image not in scenes or remove_polarisation(image) in labelled_scenes:
            problems.append(Problem("preview, mask or second polarisation", image, "left out"))
        elif options.unlabelled == "empty" or (is_presumed_empty and not options.unlabelled):
            problems.append(Problem("image without labels", image, "kept as empty"))
            empty_images.append(image)
        else:
            problems.append(Problem("image without labels", image, "left out; --keep-unlabelled keeps it as empty"))
    if not options.unlabelled and not options.is_mostly_empty:
        _check_empty_fraction(image_index, empty_images, selected)
    return empty_images
