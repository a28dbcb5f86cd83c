import numpy as np
import onnxruntime
import torch

from sartrain.simulation import networks, training


def test_hull_loss_is_lowest_at_the_quantiles_of_the_length():
    targets = torch.zeros(1001, 6)
    targets[:, 0] = torch.linspace(0, 1, 1001)
    outputs = torch.tensor([0.5, 0.05, 0.95, 0, 0, 0, 0, 0], requires_grad=True)
    training.compute_hull_loss(outputs.expand(1001, 8), targets).backward()
    assert outputs.grad.abs().max() < 0.005


def test_seeded_classifier_training_is_reproducible():
    weights = []
    for _ in range(2):
        torch.manual_seed(0)
        weights.append(training.train_classifier(np.random.default_rng(0), step_count=4).state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_command_writes_a_graph_that_equals_the_trained_network(tmp_path):
    training.main(["hull", "--steps", "4", "--out", str(tmp_path)])
    torch.manual_seed(0)
    network, inputs = training.train_hull_network(np.random.default_rng(0), step_count=4), torch.rand(3, 4, 48, 48)
    (outputs,) = onnxruntime.InferenceSession(tmp_path / networks.HULL_FILE).run(None, {"chips": inputs.numpy()})
    np.testing.assert_allclose(outputs, network(inputs).detach(), atol=1e-4)
