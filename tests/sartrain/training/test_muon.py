import pytest
import torch

from sartrain.training import muon


def test_muon_equals_the_reference_iteration_on_channels_last_weights():
    torch.manual_seed(0)
    shapes = [(16, 8, 3, 3), (16, 8, 3, 3), (40, 16, 1, 1), (24, 32, 1, 1)]
    weights = [torch.randn(shape).contiguous(memory_format=torch.channels_last) for shape in shapes]
    expected = []
    for weight in weights:
        weight.grad = torch.randn_like(weight)
        update = weight.grad.flatten(1).double() / weight.grad.norm()
        for _ in range(muon.ITERATIONS):
            gram, (a, b, c) = update @ update.T, muon.NEWTON_SCHULZ
            update = a * update + (b * gram + c * gram @ gram) @ update
        expected.append(
            0.99 * weight - 0.1 * muon.UPDATE_RMS * max(update.shape) ** 0.5 * update.float().view_as(weight)
        )
    muon.Muon([{"params": weights, "lr": torch.tensor(0.1), "weight_decay": 0.1}]).step()
    torch.testing.assert_close(weights, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("shape", [(40, 300), (300, 40), (64, 64)])
def test_orthogonalize_matrices_moves_singular_values_near_1(shape):
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(2, *shape), full_matrices=False)
    values = 1e-4 * torch.logspace(0, -2, values.shape[1])
    in_singular_basis = left.mT @ muon.orthogonalize_matrices([left * values @ right])[0] @ right.mT
    singular = in_singular_basis.diagonal(dim1=1, dim2=2)
    assert singular.min() > 0.6 and singular.max() < 1.25
    torch.testing.assert_close(in_singular_basis, torch.diag_embed(singular), atol=0.01, rtol=0)
