import pytest
import torch
from torch import nn
from torch.nn import functional

from sarprep import UserError
from sarprep.features.registry import FEATURES
from sartrain.models.feature_stem import FeatureStem
from sartrain.models.folding import optimize_for_inference
from tests.sartrain.support import create_batch, create_test_detector


@pytest.mark.parametrize("backbone", ["swin_tiny_patch4_window7_224", "pvt_v2_b0"])
def test_transformer_backbones_support_attention_and_features(backbone):
    model = create_test_detector(backbone=backbone, attention="bdam", features="gre").backbone.eval()
    inputs, _ = create_batch((1,), side=96, features=["gre"])
    maps = model(inputs)
    assert [level.shape[1:] for level in maps] == [
        (c, 96 // s, 96 // s) for c, s in zip(model.channels, (4, 8, 16, 32), strict=True)
    ]
    assert not torch.equal(maps[-1], model(inputs._replace(prior=1 - inputs.prior))[-1])


@pytest.mark.parametrize(
    ("backbone", "position"),
    [
        ("resnet18", 32),
        ("resnet18", "block"),
        ("convnext_atto", 4),
        ("convnext_atto", "block"),
        ("mobilenetv3_small_050", 32),
        ("mobilenetv3_small_050", "block"),
        ("cs3darknet_s", 4),
        ("cs3darknet_s", "block"),
        ("regnetx_002", 4),
        ("regnetx_002", "block"),
    ],
)
def test_attention_applies_to_timm_backbones(backbone, position):
    model = create_test_detector(
        backbone=backbone, attention="bdam", attention_at=position, features="gre,hog"
    ).backbone.eval()
    inputs, _ = create_batch(side=64, features=["gre", "hog"])
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.weight)  # timm starts residual branches at zero
    assert (len(model.gates) > 4) == (position == "block")
    last = model(inputs)[-1]
    assert not torch.equal(last, model(inputs._replace(prior=1 - inputs.prior))[-1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone": "resnet9000"}, "no model"),
        ({"weights": "missing.safetensors"}, "no file"),
        ({"backbone": "convnext_atto", "attention": "cam", "attention_at": 2}, "no stage of stride 2"),
        ({"backbone": "test_vit"}, "another --backbone"),
        ({"backbone": "sarconv", "weights": "imagenet"}, "sarconv has no pretrained weights"),
    ],
)
def test_invalid_backbone_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        create_test_detector(**overrides)


def test_pretrained_stem_is_summed_and_feature_weights_start_at_zero(tmp_path):
    import timm
    from safetensors.torch import save_file

    rgb_weights = timm.create_model("resnet18").state_dict()
    save_file(rgb_weights, file := str(tmp_path / "weights.safetensors"))
    plain, with_features = (
        create_test_detector(backbone="resnet18", weights=file, features=names).backbone for names in ("none", "wst")
    )
    torch.testing.assert_close(with_features.body.conv1.weight, rgb_weights["conv1.weight"].sum(dim=1, keepdim=True))
    inputs, _ = create_batch(side=64, features=["wst"])
    torch.testing.assert_close(with_features(inputs), plain(inputs))


@pytest.mark.parametrize("name", ["gre", "haar", "hog"])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(7, 2, 3), (3, 2, 1), (4, 4, 0), (3, 1, 1)])
def test_feature_stem_equals_convolution_of_upsampled_feature(name, kernel, stride, padding):
    stem, feature = FeatureStem(nn.Conv2d(1, 6, kernel, stride, padding), FEATURES[name]), FEATURES[name]
    nn.init.normal_(stem.weight)
    values = torch.randn(2, *feature.get_shape(32, 64))
    expected = functional.conv2d(
        functional.interpolate(values, (32, 64)), stem.weight * stem.scale, None, stride, padding
    )
    torch.testing.assert_close(stem(values), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("attention_at", [2, 8, "block"])
def test_sarconv_supports_attention_features_and_folding(attention_at):
    model = create_test_detector(
        backbone="sarconv", attention="bdam", attention_at=attention_at, features="wst", chip_size=48
    )
    inputs, targets = create_batch(features=["wst"])
    sum(model.losses(model(inputs), inputs.image, targets).values()).backward()
    assert len(model.backbone.gates) == (3 if attention_at == "block" else 1)
    assert model.backbone.stems["wst"].weight.grad.any()
    plain = create_test_detector(backbone="sarconv").eval()
    folded = optimize_for_inference(plain, "fp32")
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(inputs), plain(inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", ["test_resnet", "mobilenetv4_conv_small"])
@pytest.mark.parametrize(
    "overrides", [{}, {"attention": "bdam", "features": "gre"}, {"attention": "cam", "attention_at": "block"}]
)
def test_folded_model_matches_original(backbone, overrides):
    model, (inputs, _) = create_test_detector(backbone=backbone, **overrides), create_batch(features=["gre"])
    for parameter in model.parameters():
        parameter.data += 0.02
    model(inputs)  # gives batch norm statistics of its own
    folded = optimize_for_inference(model, "fp32")
    assert len(folded.state_dict()) < len(model.state_dict())
    assert (
        overrides
        or backbone == "test_resnet"
        or not any(isinstance(layer, nn.BatchNorm2d) for layer in folded.modules())
    )
    torch.testing.assert_close(folded(inputs), model.eval()(inputs), atol=1e-3, rtol=1e-3)
