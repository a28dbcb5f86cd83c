"""`sarprep build`: an incremental build of a cache from a dataset's files."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from sarprep.datasets.classes import parse_class_renames
from sarprep.datasets.presets import PRESETS, Preset
from sarprep.datasets.records import Dataset, ReadOptions
from sarprep.datasets.splits import SplitContext
from sarprep.products.opening import require_applicable_options
from sarprep.raster.radiometry import GreyRule, apply_band_and_units
from sarprep.stages.derived_layers import write_derived_layers
from sarprep.stages.fitting import fit_contrast_prior, fit_priors
from sarprep.stages.headers import ImageHeader, find_common_bands, fit_grey_rule, get_image_source, read_headers
from sarprep.stages.images import Slot, assign_origins, get_image_slots, plan_images, require_training_boxes
from sarprep.stages.ingest import find_reusable_slots, plan_packs, store_packs
from sarprep.stages.label_checks import describe_dark_labels
from sarprep.stages.options import NO_DATASET_MESSAGE, BuildOptions, resolve_options
from sarprep.stages.safeguards import check_no_loss, is_other_dataset
from sarprep.stages.splits import find_overlapping_images, read_previous_splits
from sarprep.stages.tables import compute_counts, make_tables
from sarprep.store.cache import Cache
from sarprep.store.location import Location, get_default_location
from sarprep.store.manifest import Manifest, Source, read_root_metadata, recover_manifest
from sarprep.store.shards import Pack, estimate_bytes_per_pixel, make_feature_layer, make_pixel_layers
from sarprep.store.tables import group_sizes_by_pack, make_table
from sarprep.store.training_split import TrainingSplit
from sarprep.store.writer import Writer, check_writable, open_writer
from sarprep.utils.errors import UserError, require_choice
from sarprep.utils.executor import Executor, open_executor


def build(
    dataset: str | None = None,
    source: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    *,
    features: str | Sequence[str] | None = None,
    eps: float | None = None,
    min_pts: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    split: str | None = None,
    seed: int | None = None,
    units: str | None = None,
    band: int | str | None = None,
    tile_size: int | None = None,
    keep_unlabelled: bool | None = None,
    skip_unlabelled: bool | None = None,
    rename: str | Sequence[str] | Mapping[str, str] | None = None,
    verdicts: str | os.PathLike[str] | None = None,
    cut_at_max: bool | None = None,
    reset: str | Sequence[str] | None = None,
    prune: bool = False,
    overwrite: bool = False,
) -> Cache:
    """Build a cache, or incrementally update, resume or repair one.

    A cache stores its options. An argument that is None keeps its stored value, or its default in a new cache.

        cache = sarprep.build("ssdd", "downloads/Official-SSDD-OPEN", features="gre,wst")

    Args:
        dataset: A preset: "ssdd", "hrsid", "rsdd", "dssdd", "lsssdd", "sardet100k" or "demo".
        source: The dataset's directory, or a GeoPackage of reviewed detections; by default data/<dataset>.
        cache: A path or fsspec URL; by default cache/<the name of dataset or source>.zarr.
        features: "all", "none", or names, as a list or comma-separated. They are added to the stored features.
        eps: With `min_pts`, DBSCAN's parameters for the BDAM paper's prior, which are otherwise tuned.
        min_pts: See `eps`.
        scheduler: The address of a dask.distributed cluster to run on.
        device: Where features are computed; by default CUDA if available.
        split: "official", or "paper" for the BDAM paper's random split of HRSID.
        seed: The seed of the splits that the dataset does not define.
        units: The units of 16-bit and float images: "amplitude", "power" or "db".
        band: The only band to read: a number from 1, or a polarisation.
        tile_size: Larger images are split into tiles of this side length.
        keep_unlabelled: Treat images without labels as empty.
        skip_unlabelled: Exclude them, even where the format's convention is that they are empty.
        rename: New class names, as "OLD=NEW" strings or a mapping. Classes that get the same name are merged.
        verdicts: A CSV of verdicts on the detections in `source`, as the prediction report saves it.
        cut_at_max: Exclude pixels above the brightness interval from the BDAM paper's prior.
        reset: Stored options to return to their defaults, by name, or "all". "eps" returns to tuning.
        prune: Remove stored features that are not in `features`, and images that are no longer in `source`.
        overwrite: Replace another dataset's cache and its stored options. Random splits are assigned again.

    Returns:
        The finished cache, opened.

    Raises:
        UserError: For an invalid option, an unreadable file, or a loss of data that was not requested.
            An existing cache is then unchanged.
    """
    if dataset:
        require_choice("dataset", dataset, PRESETS)
    location = _resolve_location(dataset, source, cache)
    check_writable(location)
    grey_rule, units = apply_band_and_units(GreyRule(), band, units)
    arguments = {
        "dataset": dataset,
        "folder": source,
        "features": features,
        "eps": eps,
        "min_pts": min_pts,
        "split": split,
        "seed": seed,
        "units": units,
        "band": grey_rule.band,
        "tile_size": tile_size,
        "keep_unlabelled": keep_unlabelled,
        "skip_unlabelled": skip_unlabelled,
        "rename": parse_class_renames(rename) if rename else None,
        "verdicts": os.path.abspath(verdicts) if verdicts else None,
        "cut_at_max": cut_at_max,
    }
    stored = _read_stored_manifest(location, is_required=not (dataset or source))
    options = resolve_options(stored, arguments, reset or (), prune, overwrite)
    if device and options.features and not scheduler:
        from sarprep.features.devices import select_device

        select_device(device)  # fails before any work is done

    with _read_dataset(options.source) as data, open_executor(scheduler) as executor, open_writer(location) as writer:
        headers = read_headers(data, options.source, writer.read_previous_table("files"), executor)
        require_applicable_options(
            (get_image_source(data.root, entry) for entry in data.entries), grey_rule.band, units
        )
        digests = {file: header.digest for file, header in headers.items()}
        if previous := writer.previous:
            is_replacement = is_other_dataset(writer, options.source, data, digests)
            if is_replacement and not overwrite:
                raise UserError(
                    f"{location.url} holds another dataset ({previous.source.folder or previous.source.dataset}). "
                    "Choose another --cache, or pass --overwrite to replace it."
                )
            if not (prune or is_replacement):
                check_no_loss(writer, data, digests)
        previous_splits = {} if overwrite else read_previous_splits(writer, options.source, digests)
        split_context = SplitContext(options.source.seed, digests, previous_splits)
        writer.commit(_write_version(writer, executor, data, headers, split_context, options, device))
    return Cache(location)


def _resolve_location(
    dataset: str | None, source: str | os.PathLike[str] | None, cache: str | os.PathLike[str] | None
) -> Location:
    if cache:
        return Location(cache)
    if dataset:
        return get_default_location(dataset)
    if source:
        path = Path(os.path.abspath(source))
        return get_default_location(path.stem if path.is_file() else path.name)
    raise UserError(NO_DATASET_MESSAGE)


def _read_stored_manifest(location: Location, is_required: bool) -> Manifest | None:
    if recovered := recover_manifest(location):
        return recovered[0]
    if is_required:
        read_root_metadata(location)  # raises if there is no finished cache
        raise UserError(
            f"The manifest of {location.url} and its backup are damaged. Run `sarprep build --cache {location.url}` "
            "with the --dataset or --source and the other options that built it: its shards are reused."
        )
    return None


def _get_preset(source: Source) -> Preset:
    return PRESETS[source.dataset] if source.dataset else Preset()


@contextmanager
def _read_dataset(source: Source) -> Iterator[Dataset]:
    unlabelled = None
    if source.keep_unlabelled:
        unlabelled = "empty"
    elif source.skip_unlabelled:
        unlabelled = "skip"
    read_options = ReadOptions(unlabelled, source.rename, source.band, source.units, verdicts=source.verdicts)
    if source.folder:
        yield _get_preset(source).read(source.folder, read_options)
        return
    from sarprep.datasets.demo import write_demo_dataset

    with tempfile.TemporaryDirectory() as directory:
        write_demo_dataset(Path(directory))
        yield _get_preset(source).read(directory, read_options)


def _write_version(
    writer: Writer,
    executor: Executor,
    dataset: Dataset,
    headers: dict[str, ImageHeader],
    split_context: SplitContext,
    options: BuildOptions,
    device: str | None,
) -> Manifest:
    """Write every missing file of the new version, and return its manifest."""
    source, preset = options.source, _get_preset(options.source)
    images, band_names = plan_images(dataset, headers, source.tile_size), find_common_bands(headers.values())
    pixel_layers = make_pixel_layers(band_names)
    unfitted_layers = pixel_layers | {name: make_feature_layer(name) for name in options.features}

    def store_images(grey_rule: GreyRule) -> tuple[list[Slot], dict[str, Pack]]:
        assign_origins(images, headers, grey_rule, band_names)
        slots = find_reusable_slots(writer, images, pixel_layers)
        new_packs = plan_packs(images, slots)
        reused_sizes = group_sizes_by_pack(make_table("slots", map(Slot._asdict, slots)))
        packs = {key: Pack.from_sizes(key, sizes) for key, sizes in reused_sizes.items()}
        packs |= {pack.key: pack for pack, _ in new_packs}
        byte_counts = (
            shard.pack.pixel_count * estimate_bytes_per_pixel(name, layer)
            for name, layer in unfitted_layers.items()
            for shard in writer.find_missing_shards(layer, packs.values())
        )
        writer.require_space(sum(byte_counts))
        slots += store_packs(writer, executor, dataset.root, new_packs, pixel_layers, grey_rule, source.units)
        return sorted(slots, key=lambda slot: (slot.pack, slot.slot)), packs

    if any(header.units for header in headers.values()):  # the grey rule is fitted on a provisional training split
        preset.assign_splits(dataset.entries, split_context, source.split)
    require_training_boxes(dataset.root, images)
    grey_rule = fit_grey_rule(dataset, headers, source)
    slots, packs = store_images(grey_rule)

    # The final splits depend on which images overlap, and that is found from the stored pixels.
    overlapping_pairs = np.zeros((0, 2), np.int64)
    if preset.may_overlap:
        overlapping_pairs = find_overlapping_images(writer, executor, get_image_slots(images, slots), packs)
    file_pairs = [(images[first].entry.file, images[second].entry.file) for first, second in overlapping_pairs.tolist()]
    preset.assign_splits(dataset.entries, replace(split_context, overlaps=file_pairs), source.split)
    require_training_boxes(dataset.root, images)
    if (final_rule := fit_grey_rule(dataset, headers, source)) != grey_rule:
        grey_rule = final_rule
        slots, packs = store_images(grey_rule)

    tables = make_tables(dataset, headers, images, slots, overlapping_pairs)
    training = TrainingSplit(writer.location, tables["images"], tables["boxes"], packs)
    contrast = fit_contrast_prior(writer, executor, training)
    fit = fit_priors(writer, executor, training, options.cut_at_max, contrast, fixed_cell=options.fixed_cell)
    layers = unfitted_layers | fit.layers
    write_derived_layers(writer, executor, layers, group_sizes_by_pack(tables["slots"]), device)
    table_files, previous = writer.write_tables(tables), writer.previous
    if previous and (previous.tables, previous.source) == (table_files, source):
        dataset.notes = previous.counts["notes"]
    else:
        dataset.notes += describe_dark_labels(writer.location, images, get_image_slots(images, slots), packs)
    return Manifest(
        source=source,
        label_format=dataset.format,
        classes=dataset.classes,
        band_names=band_names,
        counts=compute_counts(dataset, headers, images, tables),
        grey=grey_rule,
        fit=fit,
        adjacency=training.compute_adjacency(len(dataset.classes)).tolist(),
        layers=layers,
        packs=dict(sorted(packs.items())),
        tables=table_files,
    )
