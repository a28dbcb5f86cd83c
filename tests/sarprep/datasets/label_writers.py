"""Format label files as each tool writes them. An object is a class name and a (4, 2) array of its corners."""

import csv
import io
import json
import math

import numpy as np

from tests.support import CLASSES, format_coco, format_voc, format_yolo


def compute_box(corners):
    return (*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist())


def convert_to_upright(objects):
    return [(name, compute_box(corners)) for name, corners in objects]


def convert_to_cxcywha(corners):
    """Return the centre, the two side lengths, and the first side's clockwise angle in radians."""
    (dx, dy), second = corners[1] - corners[0], corners[2] - corners[1]
    return *corners.mean(axis=0).tolist(), math.hypot(dx, dy), math.hypot(*second), math.atan2(dy, dx)


def convert_to_xywh_degrees(corners):
    x, y, width, height, angle = convert_to_cxcywha(corners)
    return x - width / 2, y - height / 2, width, height, math.degrees(angle) % 360


def format_corners(corners):
    return " ".join(map(str, corners.ravel().tolist()))


def format_tags(**values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in values.items())


def make_xml_formatter(format_shape):
    return lambda objects, size: format_tags(
        annotation="".join(format_tags(object=format_tags(name=n) + format_shape(c)) for n, c in objects)
    )


def format_rolabelimg(corners):
    return format_tags(
        robndbox=format_tags(**dict(zip(("cx", "cy", "w", "h", "angle"), convert_to_cxcywha(corners), strict=True)))
    )


def format_rsdd(corners, order=("cx", "cy", "h", "w")):
    x, y, length, beam, angle = convert_to_cxcywha(corners)
    values = {"cx": x, "cy": y, "h": length, "w": beam}
    return format_tags(robndbox=format_tags(**{name: values[name] for name in order}, angle=angle))


def format_numbered_corners(corners):
    return format_tags(
        rbox=format_tags(**{f"{a}{n}": v for n, p in enumerate(corners, 1) for a, v in zip("xy", p, strict=True)})
    )


def format_air_sarship(objects, size):
    def format_object(name, corners):
        points = "".join(format_tags(point=f"{x}, {y}") for x, y in (*corners, corners[0]))
        return format_tags(object=format_tags(coordinate="pixel", possibleresult=format_tags(name=name), points=points))

    return format_tags(annotation=format_tags(objects="".join(format_object(*item) for item in objects)))


def make_line_formatter(format_line):
    return lambda objects, size: "".join(f"{format_line(name, corners, size)}\n" for name, corners in objects)


def format_yolo_obb(name, corners, size):
    return f"{CLASSES.index(name)} {format_corners((corners / size[::-1]).round(7))}"


def make_yolo_formatter(columns):
    return lambda objects, size: format_yolo(convert_to_upright(objects), *size).replace("\n", f"{columns}\n")


def make_labelme_formatter(label_format, points):
    def format_file(objects, size):
        shapes = [{"label": n, "shape_type": label_format, "points": c[points].tolist()} for n, c in objects]
        return json.dumps({"shapes": shapes, "imagePath": "..\\other.png", "imageData": None}, indent=1)

    return format_file


def make_coco_formatter(format_shape):
    def format_file(images):
        document = json.loads(format_coco({file: convert_to_upright(objects) for file, objects in images.items()}))
        shapes = [format_shape(corners) for objects in images.values() for _, corners in objects]
        document["annotations"] = [row | fields for row, fields in zip(document["annotations"], shapes, strict=True)]
        return json.dumps(document, indent=1)

    return format_file


def format_cvat(images):
    def format_box(name, corners):
        x, y, width, height, degrees = convert_to_xywh_degrees(corners)
        return f'<box label="{name}" xtl="{x}" ytl="{y}" xbr="{x + width}" ybr="{y + height}" rotation="{degrees}"/>\n'

    items = (f'<image name="{f}">\n{"".join(format_box(*o) for o in objects)}</image>' for f, objects in images.items())
    return format_tags(annotations=format_tags(version=1.1) + "".join(items))


def format_csv(images):
    rows = [(file, name, *box) for file, objects in images.items() for name, box in convert_to_upright(objects)]
    rows += [(file, *[""] * 5) for file, objects in images.items() if not objects]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [("filename", "class", "xmin", "ymin", "xmax", "ymax"), *rows]
    )
    return text.getvalue()


def make_degree_bbox(corners, sign=1):
    *box, angle = convert_to_cxcywha(corners)
    return {"bbox": [*box, sign * math.degrees(angle)]}


def format_normalized_voc(objects, size):
    return format_voc(convert_to_upright([(name, corners / np.array(size[::-1])) for name, corners in objects]))


# name: (suffix, supports rotated boxes, formatter)
PER_IMAGE_FORMATS = {
    "voc": ("xml", False, lambda objects, size: format_voc(convert_to_upright(objects))),
    "voc normalized": ("xml", False, format_normalized_voc),
    "rolabelimg": ("xml", True, make_xml_formatter(format_rolabelimg)),
    "rsdd": ("xml", True, make_xml_formatter(format_rsdd)),
    "rsdd with w first": (
        "xml",
        True,
        make_xml_formatter(lambda corners: format_rsdd(corners, ("cx", "cy", "w", "h"))),
    ),
    "numbered corners": ("xml", True, make_xml_formatter(format_numbered_corners)),
    "air-sarship": ("xml", True, format_air_sarship),
    "yolo": ("txt", False, make_yolo_formatter("")),
    "yolo with scores": ("txt", False, make_yolo_formatter(" 0.83")),
    "yolo with tracks": ("txt", False, make_yolo_formatter(" 0.83 1")),
    "yolo with keypoints": ("txt", False, make_yolo_formatter(" .5 .5 2 0 0 0")),
    "yolo-obb": ("txt", True, make_line_formatter(format_yolo_obb)),
    "yolo-obb with tracks": ("txt", True, make_line_formatter(lambda *item: f"{format_yolo_obb(*item)} 0.9 1")),
    "dota": ("txt", True, make_line_formatter(lambda name, corners, _: f"{format_corners(corners)} {name} 0")),
    "dota with scores": (
        "txt",
        True,
        make_line_formatter(lambda name, corners, _: f"{format_corners(corners)} {name} 0.93"),
    ),
    "dota with commas": (
        "txt",
        True,
        make_line_formatter(lambda name, corners, _: f"{format_corners(corners)} {name} 0".replace(" ", ", ")),
    ),
    "class first": (
        "txt",
        True,
        make_line_formatter(lambda name, corners, _: f"{CLASSES.index(name)} {format_corners(corners)}"),
    ),
    "labelme": ("json", False, make_labelme_formatter("rectangle", [2, 0])),
    "labelme rotation": ("json", True, make_labelme_formatter("rotation", [0, 1, 2, 3])),
}
# The same, for formats with one file for many images.
MULTI_IMAGE_FORMATS = {
    "coco": ("json", False, make_coco_formatter(lambda corners: {})),
    "coco in radians": ("json", True, make_coco_formatter(lambda corners: {"bbox": convert_to_cxcywha(corners)})),
    "coco in degrees": ("json", True, make_coco_formatter(make_degree_bbox)),
    "coco anticlockwise": ("json", True, make_coco_formatter(lambda corners: make_degree_bbox(corners, -1))),
    "coco from the corner": (
        "json",
        True,
        make_coco_formatter(lambda corners: {"bbox": convert_to_xywh_degrees(corners)}),
    ),
    "coco of cvat": (
        "json",
        True,
        make_coco_formatter(
            lambda c: {
                "bbox": convert_to_xywh_degrees(c)[:4],
                "attributes": {"rotation": convert_to_xywh_degrees(c)[4]},
            }
        ),
    ),
    "cvat": ("xml", True, format_cvat),
    "csv": ("csv", False, format_csv),
}
