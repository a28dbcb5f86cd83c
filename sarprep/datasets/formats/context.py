"""Directory-level context for text label files: class names and column layout."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from sarprep.datasets.files import get_directory, open_label_file
from sarprep.datasets.formats.parsers import has_coordinates, parse_rows
from sarprep.datasets.yolo_config import YoloConfig, YoloConfigIndex
from sarprep.products.listing import EXPORT_MARKER
from sarprep.utils.errors import UserError

SAMPLED_FILES = 100
RowPredicate = Callable[[list[list[str]]], bool]


class FormatContext:
    def __init__(self, root: str, text_files: list[str], configs: YoloConfigIndex) -> None:
        self._root, self._configs = root, configs
        self.is_export = os.path.exists(os.path.join(root, EXPORT_MARKER))
        self._files = defaultdict(list)
        for file in text_files:
            self._files[get_directory(file)].append(file)
        self._rows: dict[str, list[list[str]]] = {}
        self._config_by_directory: dict[str, YoloConfig | None] = {}
        self._predicate_results: dict[tuple[str, RowPredicate], bool] = {}

    def sample_directory_rows(self, file: str) -> list[list[str]]:
        """Return label rows from a sample of the files in the directory of `file`."""
        directory = get_directory(file)
        if directory not in self._rows:
            self._rows[directory] = rows = []
            files = self._files[directory]
            for other in files[:: len(files) // SAMPLED_FILES + 1]:
                with suppress(UserError), open_label_file(self._root, other) as data:  # reported when it is read
                    rows += [fields for _, fields in parse_rows(data) if has_coordinates(fields)]
        return self._rows[directory]

    def evaluate_for_directory(self, file: str, predicate: RowPredicate) -> bool:
        """Return `predicate` of the sampled rows, cached per directory: its files share one column layout."""
        key = get_directory(file), predicate
        if key not in self._predicate_results:
            self._predicate_results[key] = predicate(self.sample_directory_rows(file))
        return self._predicate_results[key]

    def get_config(self, file: str) -> YoloConfig | None:
        """Return the YAML file or class list that names the classes of `file`."""
        directory = get_directory(file)
        if directory not in self._config_by_directory:
            class_indices = [int(fields[0]) for fields in self.sample_directory_rows(file) if fields[0].isdecimal()]
            self._config_by_directory[directory] = self._configs.find_config(
                directory, max(class_indices, default=-1) + 1
            )
        return self._config_by_directory[directory]

    def get_class_name(self, file: str, field: str) -> str:
        """Return the name of the class index `field`, or the index itself if there is no class list."""
        config, label = self.get_config(file), float(field)
        if label < 0 or not label.is_integer():
            raise ValueError(f"the class {field} is not a whole number")
        if config and label not in config.names:
            raise ValueError(f"the class {field} is not in the class list of {config.file}")
        return config.names[int(label)] if config else str(int(label))

    def get_classes(self, file: str) -> list[str]:
        config = self.get_config(file)
        return config.classes if config else []
