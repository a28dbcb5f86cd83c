"""Classify and decode a dataset's files. Paths are relative to the dataset root, with forward slashes."""

import csv
import os
import stat
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from sarprep.datasets.records import TAGS
from sarprep.raster.base import IMAGE_SUFFIXES
from sarprep.raster.names import split_words
from sarprep.utils.errors import UserError

MAX_LABEL_BYTES = 64_000_000
MAX_DOCUMENT_BYTES = 1_000_000_000  # for JSON and CSV files, which label whole datasets
PARSE_ERRORS = (OSError, ValueError, TypeError, AttributeError, SyntaxError, RecursionError, csv.Error)
ENCODINGS = ["gb2312", "windows-1252", "gb18030"]  # fallbacks after UTF-8, strictest first
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
GENERIC_SPLIT_WORDS = (
    *("set", "sets", "data", "dataset", "split", "list"),
    *("image", "images", "img", "imgs", "label", "labels"),
)
SPLIT_WORDS = SPLIT_NAMES | {
    compound: split
    for name, split in SPLIT_NAMES.items()
    for word in GENERIC_SPLIT_WORDS
    for compound in (name + word, word + name)
}
CHINESE_SPLITS = {"训练": " train ", "验证": " val ", "测试": " test "}
PREDICTION_WORDS = {
    "runs",
    "predict",
    "predicted",
    "prediction",
    "predictions",
    "pred",
    "preds",
    "detections",
    "results",
}


def get_directory(path: str) -> str:
    return path.rpartition("/")[0]


def get_stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def is_inside(path: str, directory: str) -> bool:
    return not directory or f"{path}/".startswith(f"{directory}/")


def fold_case(text: str) -> str:
    """Normalise `text` for comparison, as Windows and macOS compare file names."""
    return unicodedata.normalize("NFC", text).casefold()


def make_image_key(reference: str) -> str:
    """Return the case-folded stem that an image path and every reference to it share."""
    name = fold_case(reference.replace("\\", "/").rpartition("/")[2].strip())
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name


def _look_up_words(name: str, vocabulary: dict[str, str]) -> set[str]:
    return {vocabulary[word] for word in split_words(name) if word in vocabulary}


def _match_innermost(path: str, vocabulary: dict[str, str]) -> str | None:
    for part in reversed(path.split("/")):
        # `TrainVal` is one word, and `shipsTrain` two.
        if matches := _look_up_words(part.lower(), vocabulary) or _look_up_words(part, vocabulary):
            return matches.pop() if len(matches) == 1 else None
    return None


@cache
def infer_split(path: str) -> str | None:
    """Return the split that `path` names: "train" for `images/train2017`, None for `train_test2017.json`."""
    for chinese, english in CHINESE_SPLITS.items():
        path = path.replace(chinese, english)
    return _match_innermost(path, SPLIT_WORDS)


@cache
def infer_tag(path: str) -> str | None:
    return _match_innermost(path, {tag: tag for tag in TAGS})


@cache
def is_prediction_path(directory: str) -> bool:
    """Return True if `directory` is named like a detector's output directory."""
    return bool(split_words(directory) & PREDICTION_WORDS)


@contextmanager
def translate_parse_errors(path: str, *other_errors: type[Exception]) -> Iterator[None]:
    """Convert the errors of reading and parsing the label file `path` to a UserError that names it."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"The file {path} lacks a field {error}. Fix or remove it.") from None
    except PARSE_ERRORS + other_errors as error:
        raise UserError(f"Cannot read {path}: {error}. Fix or remove it.") from None


@contextmanager
def open_label_file(root: str, file: str) -> Iterator[bytes]:
    """Yield the file's bytes, and convert parse errors in the block to a UserError that names the file."""
    path = os.path.join(root, file)
    limit = MAX_DOCUMENT_BYTES if file.lower().endswith((".json", ".geojson", ".csv")) else MAX_LABEL_BYTES
    with translate_parse_errors(path):
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a FIFO would block
            raise ValueError("it is not a regular file")
        if status.st_size > limit:
            raise ValueError(f"its size exceeds the limit of {limit // 10**6:,} MB")
        with open(path, "rb", buffering=0) as stream:
            yield stream.readall()


def decode_text(data: bytes) -> str:
    """Decode a label file. A byte order mark or an XML declaration takes precedence over ENCODINGS."""
    if data.isascii():  # avoids the slow import below
        return data.decode()
    from bs4.dammit import EncodingDetector, UnicodeDammit

    declared = EncodingDetector.find_declared_encoding(data) or "utf-8"
    return UnicodeDammit(data, user_encodings=["utf-8", declared, *ENCODINGS]).unicode_markup or ""


def decode_lines(data: bytes) -> list[str]:
    return [line.strip() for line in decode_text(data).splitlines()]
