"""YOLO's YAML files and class lists. A directory may contain those of other datasets, so each is validated."""

import posixpath
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sarprep.datasets.files import (
    decode_lines,
    decode_text,
    fold_case,
    get_basename,
    get_directory,
    get_stem,
    is_inside,
    open_label_file,
)
from sarprep.datasets.records import Problem
from sarprep.products.listing import filter_by_suffix
from sarprep.utils.errors import UserError

CLASS_LISTS = ("classes.txt", "class_names.txt", "labelmap.txt", "_darknet.labels")
CONVENTIONAL_STEMS = ("data", "dataset")
YAML_NULLS = ("", "~", "null", "Null", "NULL")
YAML_KEYS = (("train", "train"), ("val", "val"), ("test", "test"), ("val", "valid"))  # (split, YAML key)


@dataclass
class YoloConfig:
    file: str
    names: dict[int, str]
    is_yaml: bool = False
    has_keypoints: bool = False
    split_paths: dict[str, str] = field(default_factory=dict)  # split by existing directory or list
    missing_paths: dict[str, str] = field(default_factory=dict)  # split by declared path that does not exist

    @cached_property
    def classes(self) -> list[str]:
        return [self.names[label] for label in sorted(self.names)]

    @property
    def has_conventional_name(self) -> bool:
        return get_stem(self.file).lower() in (*CONVENTIONAL_STEMS, "classes", "obj")

    @property
    def is_plausible(self) -> bool:
        """False if none of the declared paths exists, unless the file has a conventional name."""
        return bool(self.split_paths) or not self.missing_paths or self.has_conventional_name

    def covers_directory(self, directory: str) -> bool:
        config_directory = get_directory(self.file)
        return is_inside(directory, config_directory) or not all(
            is_inside(split_path, config_directory) for split_path in self.split_paths
        )


def is_class_list(file: str) -> bool:
    name = get_basename(file).lower()
    return name in CLASS_LISTS or name.endswith(".names")


def _parse_class_names(declared: Any) -> dict[int, str]:
    """Return the class names by index. A class whose name is blank or null is named by its index."""
    if isinstance(declared, str):
        declared = [] if not declared or is_class_list(declared) else declared.strip(", ").split(",")
    pairs = declared.items() if isinstance(declared, dict) else enumerate(declared)
    return {int(key): str(int(key)) if name.strip() in YAML_NULLS else name.strip() for key, name in pairs}


def _resolve_path(base: str, path: str, existing: dict[str, str]) -> str | None:
    """Return the longest existing suffix of `path`: YAML files often hold paths from another machine."""
    path = path.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", ".", "..")]
    suffixes = (posixpath.join(base, *parts[start:]) for start in range(len(parts)))
    candidates = (*suffixes, posixpath.normpath(posixpath.join(base, path)))
    return next((existing[candidate] for candidate in map(fold_case, candidates) if candidate in existing), None)


def _read_yaml(root: str, file: str, existing: dict[str, str]) -> YoloConfig | None:
    import yaml

    with open_label_file(root, file) as data:
        try:
            settings = yaml.load(decode_text(data), yaml.BaseLoader)  # keeps values as strings: a class may be "no"
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None
        if not isinstance(settings, dict) or not {"names", "train"} & settings.keys():
            return None
        config = YoloConfig(
            file, _parse_class_names(settings.get("names", "")), is_yaml=True, has_keypoints="kpt_shape" in settings
        )
        for split, key in YAML_KEYS:
            declared = settings.get(key) or []
            for path in [declared] if isinstance(declared, str) else declared:
                if split_path := _resolve_path(get_directory(file), path, existing):
                    config.split_paths.setdefault(split_path, split)
                elif path not in YAML_NULLS:
                    config.missing_paths[path] = split
        return config


def _index_paths(files: list[str]) -> dict[str, str]:
    paths, directories = set(files), set(map(get_directory, files))
    while directories - paths:
        paths |= directories
        directories = set(map(get_directory, directories))
    return {fold_case(path): path for path in paths}


class YoloConfigIndex:
    def __init__(self, root: str, files: list[str], images: list[str]) -> None:
        self._root = root
        self._configs: list[YoloConfig] = []
        self._used: set[str] = set()
        self._errors: dict[str, str] = {}
        yaml_files = filter_by_suffix(files, ".yaml", ".yml")
        existing = _index_paths(files + images) if yaml_files else {}
        for file in yaml_files:
            try:
                if config := _read_yaml(root, file, existing):
                    self._configs.append(config)
            except UserError as error:
                if get_stem(file).lower() in CONVENTIONAL_STEMS and "/" not in file:
                    raise
                self._errors[file] = str(error)
        for file in filter(is_class_list, filter_by_suffix(files, ".txt", ".names", ".labels")):
            with open_label_file(root, file) as data:
                self._configs.append(YoloConfig(file, dict(enumerate(filter(None, decode_lines(data))))))

    def find_config(self, directory: str, class_count: int) -> YoloConfig | None:
        """Return the config that names the classes of the labels in `directory`, which use `class_count` indices."""

        def is_applicable(config: YoloConfig) -> bool:
            return config.is_plausible and config.covers_directory(directory)

        def rank_config(config: YoloConfig) -> tuple[int, ...]:
            # An applicable YAML file takes precedence over a class list; an inapplicable one does not.
            is_better_kind = config.is_yaml == is_applicable(config)
            common_path_length = len(posixpath.commonpath([directory, get_directory(config.file)]))
            return (
                is_applicable(config),
                is_better_kind,
                common_path_length,
                bool(config.split_paths),
                config.has_conventional_name,
            )

        candidates = [
            config
            for config in self._configs
            if config.names and (is_applicable(config) or not config.is_yaml or len(config.names) == class_count)
        ]
        if not candidates:
            return None
        best = max(candidates, key=rank_config)
        for other in candidates:
            if rank_config(other) == rank_config(best) and other.names != best.names:
                raise UserError(f"{best.file} and {other.file} in {self._root} name different classes. Remove one.")
        self._used.add(best.file)
        return best

    def collect_split_paths(self, problems: list[Problem]) -> dict[str, str]:
        """Return the split of each directory and list file, from the highest-ranked YAML file of each directory."""
        ranked = sorted(self._configs, key=lambda config: (bool(config.split_paths), config.has_conventional_name))
        best = {get_directory(config.file): config for config in ranked if config.split_paths or config.missing_paths}
        split_paths: dict[str, str] = {}
        for config in best.values():
            if config.is_plausible or config.file in self._used:
                self._used.add(config.file)
                split_paths = config.split_paths | split_paths
                for path, split in config.missing_paths.items():
                    problems.append(Problem("split not found", path, f"named as {split} by {config.file}"))
        return split_paths

    def list_unused(self) -> list[Problem]:
        unused = {
            config.file: "it applies to no label file"
            for config in self._configs
            if config.is_yaml and config.file not in self._used
        }
        return [Problem("file not read", file, cause) for file, cause in (self._errors | unused).items()]
