import numpy as np
import pytest
import torch
from scipy.signal import correlate2d
from scipy.special import expit, softmax

from sartrain import BDAM
from sartrain.models.attention import CBAM, BidirectionalCoordinateAttention, CoordinateAttention
from sartrain.models.reasoning import Reasoning
from tests.sartrain.support import FITTED, create_batch, create_test_detector


def get_parameter_arrays(layer):
    return [parameter.detach().numpy() for parameter in layer.parameters()]


def convolve_maps(maps, layer):
    weight, bias = get_parameter_arrays(layer)
    return np.array(
        [sum(map(lambda m, k: correlate2d(m, k, "same"), maps, w)) + b for w, b in zip(weight, bias, strict=True)]
    )


def compute_channel_gate(features, gate):
    w1, b1, w0, b0 = get_parameter_arrays(gate)
    pooled = features.max(axis=(1, 2)), features.mean(axis=(1, 2))
    return expit(sum(w0 @ np.maximum(w1 @ values + b1, 0) + b0 for values in pooled))[:, None, None]


def compute_spatial_gate(maps, gate):
    return expit(convolve_maps([maps.max(axis=0), maps.mean(axis=0)], gate.conv))


def test_bdam_and_cbam_match_paper_equations():
    torch.manual_seed(0)
    features, prior = torch.randn(1, 8, 7, 9), torch.rand(1, 1, 28, 36) < 0.3
    values, bdam, cbam = features[0].numpy(), BDAM(8), CBAM(8)
    density = prior.numpy().reshape(1, 7, 4, 9, 4).sum(axis=(2, 4)) / 16
    encoded = convolve_maps(np.maximum(convolve_maps(density, bdam.bdsm.encoder[0]), 0), bdam.bdsm.encoder[2])
    expected = compute_channel_gate(values, bdam.channel) * compute_spatial_gate(encoded, bdam.bdsm.spatial) * values
    np.testing.assert_allclose(bdam(features, prior)[0].detach(), expected, atol=1e-5)
    assert not torch.allclose(bdam(features, prior), bdam(features, ~prior), atol=1e-3)
    gated = compute_channel_gate(values, cbam.channel) * values
    np.testing.assert_allclose(cbam(features)[0].detach(), gated * compute_spatial_gate(gated, cbam.spatial), atol=1e-5)


@pytest.mark.parametrize(
    ("module_class", "poolings"),
    [(CoordinateAttention, [np.mean]), (BidirectionalCoordinateAttention, [np.mean, np.max])],
)
def test_coordinate_attention_matches_definition(module_class, poolings):
    torch.manual_seed(0)
    module, features = module_class(320).eval(), torch.randn(1, 320, 5, 7)
    values, squeeze = features[0].numpy(), get_parameter_arrays(module.squeeze[0])[0][:, :, 0, 0]

    def gate(conv, axis):
        hidden = [squeeze @ pool(values, axis=axis) / np.sqrt(1 + 1e-5) for pool in poolings]
        weight, bias = get_parameter_arrays(conv)
        return expit(weight[:, :, 0, 0] @ sum(h * np.clip(h + 3, 0, 6) / 6 for h in hidden) + bias[:, None])

    expected = values * gate(module.by_row, 2)[:, :, None] * gate(module.by_column, 1)[:, None]
    assert len(squeeze) == 10
    np.testing.assert_allclose(module(features)[0].detach(), expected, atol=1e-5)


def test_reasoning_matches_paper_equations():
    torch.manual_seed(0)
    module = Reasoning(4, 128, FITTED.adjacency)
    image, pool, logits = (torch.randn(1, 4, 5, 5), torch.randn(3, 128, requires_grad=True), torch.randn(1, 6, 3))
    weights, summary = pool.detach().numpy(), convolve_maps(image[0].numpy(), module.squeeze).mean(axis=(1, 2))
    alpha = softmax(summary @ get_parameter_arrays(module.excite)[0].T @ weights.T)
    expected = (
        softmax(logits[0].numpy(), axis=1)
        @ (alpha[:, None] * (FITTED.adjacency @ weights))
        @ get_parameter_arrays(module.transform)[0].T
    )
    actual = module(image, pool, logits)
    np.testing.assert_allclose(actual[0].detach(), expected, atol=1e-5)
    actual.sum().backward()
    assert pool.grad is None


def test_reasoning_scores_depend_on_adjacency():
    inputs, _ = create_batch()
    models = [
        create_test_detector(FITTED.model_copy(update={"adjacency": a}), model="reasoning-rcnn")
        for a in (FITTED.adjacency, np.eye(3).tolist())
    ]
    first, second = (model.eval().candidates(model(inputs), inputs.image)[1] for model in models)
    assert not torch.equal(first, second)
