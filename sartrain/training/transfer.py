"""`--init`: loading a previous run's weights into a model that may have other classes or other layers."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sarprep import UserError
from sartrain.config.settings import Fitted, Settings
from sartrain.data.training_data import match_classes
from sartrain.models.registry import get_detector_class

BACKBONE_SETTINGS = ("attention", "attention_at", "prior", "features", "bands", "backbone", "mish")


def get_inherited_settings(previous: Settings, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that give a new run the architecture of `previous`, apart from `overrides`."""
    names = list(BACKBONE_SETTINGS)
    if overrides.get("attention", previous.attention) == previous.attention:
        names.append("attention_plugin")
    if overrides.get("model", previous.model) == previous.model:
        names += ["model", "model_plugin", *get_detector_class(previous).architecture]
    return {name: getattr(previous, name) for name in names}


def inherit_fitted(fitted: Fitted, previous: Fitted) -> Fitted:
    """Return `fitted` with the normalisation and anchors that the previous weights were trained with."""
    if max(len(fitted.bands), 1) != max(len(previous.bands), 1):
        raise UserError(
            f"The run of --init has {max(len(previous.bands), 1)} input band(s), so its weights cannot read --bands "
            f"{','.join(fitted.bands) or 'grey'}. Omit --bands or --init."
        )
    normalisation = {name: previous.normalisation.get(name, values) for name, values in fitted.normalisation.items()}
    anchors = previous.anchors if fitted.anchors and previous.anchors else fitted.anchors
    return fitted.model_copy(update={"normalisation": normalisation, "anchors": anchors})


def describe_changed_settings(settings: Settings, previous: Settings) -> list[str]:
    """Return a note on the architecture settings, such as `anchor_size`, that the user has overridden."""
    changes = [
        f"{name} {getattr(settings, name)}, was {getattr(previous, name)}"
        for name in get_detector_class(settings).architecture
        if settings.model == previous.model and getattr(settings, name) != getattr(previous, name)
    ]
    return [f"settings that the weights depend on: {'; '.join(changes)}"] if changes else []


def _copy_class_rows(
    target: Tensor, source: Tensor, background_rows: int, source_labels: list[int], source_class_count: int
) -> bool:
    """Copy the rows of the background and of shared classes. Return False if the layers differ otherwise.

    Args:
        target, source: A weight or bias, with rows for anchors × classes.
        background_rows: The number of rows before those of the classes: 0 or 1.
        source_labels: For each class of `target`, its label in `source`, or -1.
        source_class_count: The number of classes in `source`.
    """
    source_rows = background_rows + source_class_count
    if len(source) % source_rows:
        return False
    target = target.unflatten(0, (-1, background_rows + len(source_labels)))
    source = source.unflatten(0, (-1, source_rows))
    if target[:, 0].shape != source[:, 0].shape:
        return False
    target[:, :background_rows] = source[:, :background_rows]
    for label, source_label in enumerate(source_labels):
        if source_label >= 0:
            target[:, background_rows + label] = source[:, background_rows + source_label]
    return True


def _summarize_modules(tensor_names: list[str]) -> str:
    counts = Counter(".".join(name.split(".")[: 2 if name.startswith("backbone") else 1]) for name in tensor_names)
    return ", ".join(f"{module} ({count} tensors)" for module, count in counts.items())


@torch.no_grad()
def load_matching_weights(
    model: nn.Module, classes: list[str], weights: Mapping[str, Tensor], source_classes: list[str]
) -> list[str]:
    """Copy the `weights` that match by name and shape, and class rows by class name. Return notes on the rest."""
    source_labels = match_classes(classes, source_classes).tolist()
    state, missing = model.state_dict(), []
    for name, tensor in state.items():
        source = weights.get(name)
        background_rows = getattr(model.get_submodule(name.rpartition(".")[0]), "background_rows", None)
        if source is not None and background_rows is not None:
            if not _copy_class_rows(tensor, source, background_rows, source_labels, len(source_classes)):
                missing.append(name)
        elif source is not None and source.shape == tensor.shape:
            tensor.copy_(source)
        else:
            missing.append(name)
    unexpected = [name for name in weights if name not in state]
    if any(name.startswith("backbone.body.") for name in missing + unexpected):
        raise UserError("The run of --init has another backbone. Omit --backbone to use the same one.")
    new_classes = [name for name, label in zip(classes, source_labels, strict=True) if label < 0]
    removed_classes = [name for label, name in enumerate(source_classes) if label not in source_labels]
    notes = {
        "new classes, which start untrained": ", ".join(new_classes),
        "classes that this cache lacks": ", ".join(removed_classes),
        "layers that start untrained": _summarize_modules(missing),
        "layers that this model lacks": _summarize_modules(unexpected),
    }
    return [f"{title}: {names}" for title, names in notes.items() if names]
