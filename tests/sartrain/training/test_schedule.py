import numpy as np
import pytest
import torch

from sartrain.training.schedule import FINAL_RATE, Schedule
from tests.sartrain.support import create_settings


def test_learning_rate_after_warmup_equals_torch_cosine_annealing():
    schedule, optimizer = Schedule(create_settings(learning_rate=1), [(0, 200)]), torch.optim.SGD([torch.zeros(1)], 1.0)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200, FINAL_RATE)
    for step in range(200):
        assert schedule.get_learning_rate(step) == pytest.approx(min((step + 1) / 10, 1) * cosine.get_last_lr()[0])
        optimizer.step()
        cosine.step()


@pytest.mark.parametrize("seed", range(10))
def test_revision_changes_no_earlier_step(seed):
    rng, overrides, revisions = np.random.default_rng(seed), create_settings(averaging=0.05, validations=4), [(0, 400)]
    for _ in range(5):
        previous = Schedule(overrides, revisions)
        step = int(rng.integers(revisions[-1][0] + 1, previous.step_count))
        revisions.append((step, step + int(rng.integers(2, 300))))
        revised = Schedule(overrides, revisions)
        for method in (Schedule.get_progress, Schedule.get_learning_rate, Schedule.get_average_weight):
            assert all(method(revised, index) == method(previous, index) for index in range(step))
        before, after = ({at for at in each.list_validation_steps(7) if at <= step} for each in (previous, revised))
        assert before == after and max(revised.list_validation_steps(7)) == revised.step_count
        progress = [revised.get_progress(index) for index in range(revised.step_count + 1)]
        assert (np.diff(progress) > 0).all() and progress[-1] == pytest.approx(1)
