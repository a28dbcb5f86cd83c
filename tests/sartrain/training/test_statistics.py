import numpy as np
import torch

from sartrain.training.statistics import compute_training_statistics, fit_parameters
from tests.sartrain.support import create_settings
from tests.support import format_voc, write_file


def test_normalisation_is_bounded_when_the_sampled_crops_have_no_edges(build_cache, tmp_path):
    for index in range(4):
        image = np.full((64, 640), 10 + index, np.uint8)
        image[20:40, 600:620] = 250
        write_file(tmp_path / f"dataset/{index}.png", image)
        write_file(tmp_path / f"dataset/{index}.xml", format_voc([("ship", (600, 20, 620, 40))]))
    cache, settings = build_cache(tmp_path / "dataset"), create_settings(features="canny")
    fitted = fit_parameters(cache, settings, compute_training_statistics(cache), torch.device("cpu"))
    (mean,), (deviation,) = fitted.normalisation["canny"]
    assert mean == 0 and 1 / deviation <= 10
