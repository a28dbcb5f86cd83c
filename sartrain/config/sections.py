"""The four sections of a run's settings. Each default is that of `sartrain fit` on a CPU, with no option."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from sarprep.features.registry import parse_features

CANVAS_MULTIPLE = 32
GREY_BANDS = "grey"  # the value of `bands` for the single grey image
BUILT_IN_NAMES = {
    "model": (
        *("sarnet", "faster-rcnn", "retinanet", "ssd", "yolov4", "fcos"),
        *("cascade-rcnn", "reasoning-rcnn", "yolox", "detr"),
    ),
    "attention": ("none", "bdam", "bdsm", "cam", "cbam", "ca", "bca"),
}
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
PositiveInt = Annotated[int, Field(ge=1)]


def _parse_digits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdigit() else value


def split_names(value: Any) -> Any:
    """Return a comma-separated string as a tuple of names."""
    return tuple(name.strip() for name in value.split(",") if name.strip()) if isinstance(value, str) else value


def _replace_infinity(value: Any) -> Any:
    """Return None for an infinite `value`, which JSON cannot store."""
    return None if str(value).lower() in ("inf", "infinity", "none") else value


class Plugin(BaseModel, frozen=True):
    """A run's record of a user-defined class. The excluded fields are never stored: a run contains no code."""

    name: str
    role: Literal["model", "attention"]
    file: str | None
    digest: str | None  # of the file
    class_digest: str  # of the class's source
    uses_prior: bool = False
    code: type | None = Field(None, exclude=True)
    source: bytes | None = Field(None, exclude=True, repr=False)
    path: str | None = Field(None, exclude=True)  # absolute; None if the user passed the class itself


class Section(BaseModel):
    """A group of settings. The manual's table is generated from the fields' descriptions."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )


class ModelSettings(Section):
    model_plugin: Plugin | None = Field(None, description="The record of a plug-in detector")
    attention_plugin: Plugin | None = Field(None, description="The record of a plug-in attention module")
    model: str = Field("sarnet", description="The detector: a built-in name or a plug-in's")
    attention: str = Field("none", description="The backbone's attention module: a built-in name or a plug-in's")
    attention_at: Annotated[Literal[2, 4, 8, 16, 32, "block"], BeforeValidator(_parse_digits)] = Field(
        8, description="The stride at which attention is applied, or `block` for inside every block"
    )
    prior: Literal["paper", "contrast"] = Field("paper", description="The prior map that `bdam` and `bdsm` read")
    boxes: Literal["upright", "oriented"] = Field(
        "upright", description="`oriented` adds a rotated bounding box to each axis-aligned one"
    )
    features: Annotated[tuple[str, ...], BeforeValidator(parse_features)] = Field(
        (), description="Filter features that are added as input channels"
    )
    bands: str = Field(
        GREY_BANDS, description="The input bands, such as `VV,VH`, or `grey`. By default, all that the cache names"
    )
    backbone: str = Field("mobilenetv4_conv_small.e2400_r224_in1k", description="`sarconv`, or a timm model's name")
    weights: str = Field("imagenet", description="The backbone's initial weights: `imagenet`, `none` or a file")
    init: str | None = Field(None, description="The run to fine-tune or transfer from")
    width: int = Field(32, ge=32, multiple_of=32, description="The number of channels in the neck")
    anchor_size: float = Field(32, gt=0, description="The side of the smallest anchor, in canvas pixels")
    regions: int = Field(512, ge=8, description="The number of regions that an R-CNN samples from each canvas")
    mish: bool = Field(True, description="CSPDarknet53 uses Mish, instead of the leaky ReLU of timm's weights")
    finest_stride: Annotated[Literal[4, 8], BeforeValidator(_parse_digits)] = Field(
        8, description="The stride of the finest level of `sarnet`'s finder"
    )
    refiner_width: int = Field(
        32, ge=0, multiple_of=16, description="The number of channels in `sarnet`'s refiner; 0 removes it"
    )
    chip_size: int = Field(64, ge=32, le=128, multiple_of=16, description="The side of the refiner's input")
    chips: int = Field(12, ge=1, le=48, description="The number of candidates per canvas that the refiner trains on")
    image_size: int = Field(
        800, ge=64, le=8192, description="The longer side that the median image is resized to; all share that zoom"
    )
    resize_each: bool = Field(False, description="Resize every image to `image_size` instead")

    @field_validator("model", "attention")
    @classmethod
    def _validate_name(cls, name: str, info: ValidationInfo) -> str:
        plugin, choices = info.data.get(f"{info.field_name}_plugin"), BUILT_IN_NAMES[str(info.field_name)]
        if name not in ([plugin.name] if plugin else choices):
            raise PydanticCustomError("choice", f"Choose from {', '.join(choices)}, or pass its file with --plugin")
        return name

    @property
    def plugins(self) -> list[Plugin]:
        return [plugin for plugin in (self.model_plugin, self.attention_plugin) if plugin]

    @property
    def is_oriented(self) -> bool:
        return self.boxes == "oriented"

    @property
    def uses_prior(self) -> bool:
        return self.attention in ("bdam", "bdsm") or any(plugin.uses_prior for plugin in self.plugins)


class AugmentationSettings(Section):
    crop: int = Field(
        256, ge=64, le=8192, multiple_of=CANVAS_MULTIPLE, description="The side of a training canvas, a multiple of 32"
    )
    turns: bool = Field(True, description="Add vertical flips and 90° rotations to horizontal flips")
    turn_share: Fraction = Field(0.4, description="The fraction of crops that `turns` applies to")
    scale_jitter: Fraction = Field(0.3, description="The largest random change of zoom, as a natural logarithm")
    gain_jitter: Fraction = Field(0.2, description="The largest random change of brightness, as a natural logarithm")
    degrade: Fraction = Field(
        0.25, description="The fraction of canvases that get speckle, up to single-look, or a blur of up to 1.5 px"
    )
    crowds: Fraction = Field(
        0.15, description="The fraction of crops with copy-paste of small, dim objects; it requires `clutter`"
    )
    focus: Fraction = Field(0.8, description="The fraction of crops that are positioned on an object")
    clutter: bool = Field(
        True, description="Position the other crops on clutter, and weight mosaic images by objects and clutter"
    )
    mosaic: Fraction = Field(1, description="The fraction of canvases that are a mosaic of four crops")
    mixup: Fraction = Field(0, description="The fraction of canvases with MixUp")
    mosaic_until: Fraction = Field(1, description="The fraction of the run after which mosaic and MixUp stop")
    empty_share: Fraction = Field(0.2, description="The largest fraction of an epoch that has images without objects")
    train_share: float = Field(
        1, gt=0, le=1, description="The seeded fraction of the training images to use; statistics still use all"
    )
    train_on: Literal["train", "train+val"] = Field(
        "train", description="`train+val` keeps the last weights, and validates on images that it has trained on"
    )
    oriented_only: Annotated[tuple[str, ...], BeforeValidator(split_names)] = Field(
        (), description="Of several caches, those whose axis-aligned boxes are only derived and are not regressed"
    )

    @property
    def training_splits(self) -> list[str]:
        return self.train_on.split("+")


class OptimizerSettings(Section):
    recipe: Literal["fast", "paper"] = Field("fast", description="The rules that choose the settings not given")
    seed: int = Field(0, ge=0, description="The seed of initialisation, sampling and augmentation")
    epochs: PositiveInt = Field(25, description="The run's duration in epochs")
    steps: PositiveInt | None = Field(None, description="Its duration in steps, instead of `epochs`")
    minutes: PositiveFloat | None = Field(None, description="Its wall-clock duration, instead of `epochs`")
    batch_size: PositiveInt = Field(8, description="The number of canvases per step, over all processes")
    micro_batches: PositiveInt = Field(
        1, description="The number of gradient accumulation steps; on CUDA, the fewest that fit in memory"
    )
    optimizer: Literal["adamw", "sgd", "muon"] = Field("muon", description="The optimiser")
    learning_rate: float = Field(3e-3, gt=0, description="The peak of a linear warm-up followed by cosine decay")
    backbone_rate: float = Field(0.6, ge=0, description="The factor on the backbone's learning rate")
    frozen_norm: bool = Field(False, description="Freeze the backbone's batch norm statistics")
    frozen_head_norm: bool = Field(False, description="Freeze the batch norm statistics of all other layers")
    momentum: float = Field(0.9, gt=0, lt=1, description="SGD's momentum, or AdamW's β₁")
    weight_decay: float = Field(0.05, ge=0, description="Weight decay; biases and norms have none")
    clip_norm: Annotated[PositiveFloat | None, BeforeValidator(_replace_infinity)] = Field(
        10, description="The maximum gradient norm; `inf` disables clipping"
    )
    averaging: Fraction = Field(0.05, description="The window of the weights' moving average, as a fraction of the run")
    validations: PositiveInt = Field(4, description="The number of evenly spaced validations")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "auto", description="`auto` is `bf16` where the hardware has it, `fp16` on GPUs such as the T4, or `fp32`"
    )
    speedup: Literal["auto", "none", "graphs", "compile"] = Field(
        "auto", description="CUDA graphs or `torch.compile`; it may change on resuming"
    )


class SceneSettings(Section):
    maritime: bool = Field(
        False, description="The objects are at sea, so `predict` masks land. By default, true if the classes are ships"
    )
    pixel_size: PositiveFloat | None = Field(
        None, description="The pixel spacing in metres that scenes are resampled to. By default, the cache's"
    )
    skip: bool = Field(True, description="Let prediction skip empty sea, if the training objects are bright")
    open_water_threshold: Fraction | None = Field(None, description="The score threshold in open water")
    shore_threshold: Fraction | None = Field(None, description="The score threshold beside land")


SECTIONS: dict[str, type[Section]] = {
    "model": ModelSettings,
    "augmentation": AugmentationSettings,
    "optimizer": OptimizerSettings,
    "scene": SceneSettings,
}
