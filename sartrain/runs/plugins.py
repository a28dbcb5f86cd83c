"""User-defined attention modules and detectors. Their code is loaded only when the user passes it."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from sarprep import UserError
from sarprep.utils.hashing import hash_bytes
from sartrain.config.sections import BUILT_IN_NAMES, Plugin
from sartrain.config.settings import Settings

PluginSource = str | os.PathLike[str] | type | Plugin
PluginArgument = PluginSource | Sequence[PluginSource] | None
PLUGINS_DIRECTORY = "plugins"  # in a run: copies of the files that it was trained with


def _hash_source(source: bytes) -> str:
    return hash_bytes(source.replace(b"\r\n", b"\n"))  # git may convert line endings


def _get_role(plugin_class: type) -> Literal["attention", "model"] | None:
    from sartrain.models.attention import Attention
    from sartrain.models.detector import Detector

    if issubclass(plugin_class, Attention):
        return "attention"
    return "model" if issubclass(plugin_class, Detector) else None


def _create_plugin(plugin_class: type, source: bytes | None = None, path: Path | None = None) -> Plugin:
    """`source` and `path` are given for a class that was loaded from a plug-in file."""
    class_name, role = plugin_class.__name__, _get_role(plugin_class)
    name = vars(plugin_class).get("name", class_name.lower())
    if role is None:
        raise UserError(f"{class_name} is a subclass of neither sartrain.Attention nor sartrain.Detector.")
    if inspect.isabstract(plugin_class):
        raise UserError(f"{class_name} lacks the methods {', '.join(sorted(plugin_class.__abstractmethods__))}.")  # type: ignore[attr-defined]
    if name in BUILT_IN_NAMES[role]:
        raise UserError(f"{name!r} is a built-in name. Give the class {class_name} another `name`.")
    class_source = plugin_class.__qualname__
    with suppress(OSError, TypeError):  # a class that was defined at an interactive prompt has no source
        class_source = inspect.getsource(plugin_class)
    file_name = path.name if path else None
    if source is None and os.path.isfile(module_path := getattr(inspect.getmodule(plugin_class), "__file__", "") or ""):
        source, file_name = Path(module_path).read_bytes(), os.path.basename(module_path)
    return Plugin(
        name=name,
        role=role,
        file=file_name,
        digest=_hash_source(source) if source else None,
        class_digest=_hash_source(class_source.encode()),
        uses_prior=getattr(plugin_class, "uses_prior", False),
        code=plugin_class,
        source=source,
        path=str(path.resolve()) if path else None,
    )


def _load_plugin_file(path: Path) -> list[Plugin]:
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"There is no Python file {path}.")
    source = path.read_bytes()
    module_name = f"sartrain_plugin_{_hash_source(source)}"
    spec = importlib.util.spec_from_file_location(module_name, path.resolve())
    assert spec
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)  # pickle finds classes by module name
    try:
        exec(compile(source, path.resolve(), "exec"), vars(module))  # the hashed bytes, never a stale .pyc
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        line = f" on line {frames[-1].lineno}" if frames else ""
        raise UserError(f"The plug-in {path} failed{line}: {type(error).__name__}: {error}") from error
    defined = [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == module_name]
    subclasses = [value for value in defined if _get_role(value)]
    # Abstract classes are base classes. If there is no other, `_create_plugin` reports the missing methods.
    if not (classes := [value for value in subclasses if not inspect.isabstract(value)] or subclasses):
        raise UserError(f"{path} defines no subclass of sartrain.Attention or sartrain.Detector.")
    return [_create_plugin(plugin_class, source, path) for plugin_class in classes]


def load_plugins(sources: PluginArgument) -> list[Plugin]:
    """Execute each file in `sources`, and return a `Plugin` for each of its classes and each class in `sources`."""
    if sources is None:
        return []
    plugins = []
    for source in [sources] if isinstance(sources, str | os.PathLike | type | Plugin) else sources:
        if isinstance(source, str | os.PathLike):
            plugins += _load_plugin_file(Path(source))
        else:
            plugins.append(source if isinstance(source, Plugin) else _create_plugin(source))
    return plugins


def resolve_plugin_settings(overrides: dict[str, Any], plugins: Sequence[Plugin]) -> dict[str, Any]:
    """Return `overrides` with the `Plugin` of a `model` or `attention` that is a class or a plug-in's name."""
    resolved = dict(overrides)
    for role in BUILT_IN_NAMES:
        if isinstance(requested := overrides.get(role), type):
            matches = [_create_plugin(requested)]
        else:
            matches = [plugin for plugin in plugins if (plugin.role, plugin.name) == (role, requested)]
        if len({plugin.class_digest for plugin in matches}) > 1:
            raise UserError(f"Two plug-ins are named {requested!r}. Give one of them another `name`.")
        if matches:
            resolved |= {role: matches[0].name, f"{role}_plugin": matches[0]}
    return resolved


def get_plugin_defaults(plugins: Sequence[Plugin], overrides: dict[str, Any]) -> dict[str, str]:
    """Return the `model` and `attention` that `plugins` imply if `overrides` selects none of them."""
    if any(overrides.get(plugin.role) == plugin.name for plugin in plugins):
        return {}
    defaults = {}
    for role in BUILT_IN_NAMES.keys() - overrides.keys():
        names = sorted({plugin.name for plugin in plugins if plugin.role == role})
        if len(names) > 1:
            raise UserError(f"The plug-ins define {', '.join(names)}. Choose one with --{role}.")
        if names:
            defaults[role] = names[0]
    return defaults


def _is_same_code(loaded: Plugin, recorded: Plugin) -> bool:
    """A file is compared whole. A class is compared alone, because the script around it may be edited."""
    if (loaded.role, loaded.name) != (recorded.role, recorded.name):
        return False
    return loaded.digest == recorded.digest if loaded.path else loaded.class_digest == recorded.class_digest


def attach_plugins(settings: Settings, plugins: Iterable[Plugin], run_directory: Path) -> Settings:
    """Return a run's `settings` with the code of its plug-ins, which must be among `plugins`."""
    plugins = list(plugins)
    for recorded in settings.plugins:
        match = next((plugin for plugin in plugins if _is_same_code(plugin, recorded)), None)
        if match is None:
            is_changed = any(plugin.name == recorded.name for plugin in plugins)
            reason = "which has changed since" if is_changed else "and a run never loads code by itself"
            copy = run_directory / PLUGINS_DIRECTORY / Path(recorded.file or "").name
            hint = f" The run has a copy of the original in {copy}; review it before use." if copy.is_file() else ""
            raise UserError(
                f"{run_directory} was trained with the plug-in {recorded.name!r} of "
                f"{recorded.file or 'a Python session'}, {reason}. Pass it with --plugin.{hint}"
            )
        loaded = recorded.model_copy(update={"code": match.code})
        settings = settings.model_copy(update={f"{recorded.role}_plugin": loaded})
    return settings


def copy_plugin_files(settings: Settings, run_directory: Path) -> None:
    """Store each plug-in's file in the run, so that the run stays usable after the original is edited."""
    for plugin in settings.plugins:
        if plugin.path and plugin.file and plugin.source:
            (run_directory / PLUGINS_DIRECTORY).mkdir(exist_ok=True)
            (run_directory / PLUGINS_DIRECTORY / plugin.file).write_bytes(plugin.source)
