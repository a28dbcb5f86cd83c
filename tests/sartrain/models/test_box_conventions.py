import pytest
import torch

from sartrain.models.box_conventions import BoxMargins, relax_derived_box_loss
from sartrain.ops.iou_losses import compute_giou_loss
from tests.sartrain.support import FITTED, create_batch, create_test_detector

THREE_CONVENTIONS = FITTED.model_copy(update={"box_conventions": ["a", "b", "c"]})


def compute_losses(model, inputs, targets):
    return model.losses(model(inputs), inputs.image, targets)


def get_convention_parameters(model):
    return [parameter for name, parameter in model.named_parameters() if "convention" in name]


def test_default_fields_and_new_weights_leave_the_losses_unchanged():
    inputs, targets = create_batch()
    expected = compute_losses(create_test_detector(boxes="oriented"), inputs, targets)
    targets = targets.replace(datasets=torch.ones_like(targets.labels), has_box=torch.ones_like(targets.valid))
    for fitted in (FITTED, THREE_CONVENTIONS):
        assert compute_losses(create_test_detector(fitted, boxes="oriented"), inputs, targets) == expected


@pytest.mark.parametrize("dataset", [0, 1, 2])
def test_only_the_labelled_convention_gets_a_gradient(dataset):
    model, (inputs, targets) = create_test_detector(THREE_CONVENTIONS), create_batch()
    targets = targets.replace(datasets=torch.full_like(targets.labels, dataset))
    sum(compute_losses(model, inputs, targets).values()).backward()
    has_gradient = [parameter.grad.view(2, -1).any(dim=1).tolist() for parameter in get_convention_parameters(model)]
    assert has_gradient == [[dataset == 1, dataset == 2]] * 3


@torch.no_grad()
def test_prediction_uses_the_first_convention():
    model, (inputs, _) = create_test_detector(THREE_CONVENTIONS).eval(), create_batch()
    for head in model.heads:
        head.scores.bias.fill_(0)
    expected = model.detect(inputs, 0.01)
    for parameter in get_convention_parameters(model):
        parameter.fill_(1)
    assert expected.scores.any() and torch.equal(model.detect(inputs, 0.01).boxes, expected.boxes)


def test_margins_absorb_a_looser_convention():
    """Three quarters of the labels are 3 pixels looser, and the shared prediction still fits the others."""
    datasets, box = torch.tensor([0, 1, 1, 1]), torch.tensor([10.0, 10, 40, 30])
    labels = box + 3 * datasets[:, None] * torch.tensor([-1, -1, 1, 1])
    prediction, margins = (box + 2).requires_grad_(), BoxMargins(2)
    optimizer = torch.optim.Adam([{"params": [prediction], "lr": 0.05}, {"params": margins.parameters()}], 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        compute_giou_loss(margins(prediction.expand(4, 4), datasets), labels).mean().backward()
        optimizer.step()
    torch.testing.assert_close(prediction.detach(), box, atol=0.4, rtol=0)


def test_derived_box_penalizes_only_large_errors():
    losses = relax_derived_box_loss(torch.tensor([0.2, 0.2, 0.8]), torch.tensor([True, False, False]))
    assert losses.tolist() == pytest.approx([0.2, 0, 0.5])


def test_derived_boxes_keep_the_oriented_loss():
    model, (inputs, targets) = create_test_detector(boxes="oriented"), create_batch()
    labelled = compute_losses(model, inputs, targets)
    derived = compute_losses(model, inputs, targets.replace(has_box=torch.zeros_like(targets.valid)))
    assert derived["refiner_oriented"] == labelled["refiner_oriented"] > 0
    assert derived["refiner_box"] < labelled["refiner_box"] / 2 and derived["box"] < labelled["box"]
