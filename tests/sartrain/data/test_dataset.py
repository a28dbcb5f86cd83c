import torch
from torchvision.transforms import v2

from sarprep.features.compute import compute_feature
from sartrain import CacheDataset


def test_transforms_move_the_image_prior_and_boxes_and_features_are_recomputed(demo_cache):
    transforms = v2.Compose([v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes()])
    plain, flipped = (CacheDataset(demo_cache, features="hog", transforms=each) for each in (None, transforms))
    index = next(index for index in range(len(plain)) if len(plain[index]["boxes"]))
    original, item = plain[index], flipped[index]
    x0, y0, x1, y1 = original["boxes"].T
    width = original["image"].shape[2]
    assert torch.allclose(item["boxes"], torch.stack([width - x1, y0, width - x0, y1], dim=1))
    assert all(torch.equal(item[name], original[name].flip(2)) for name in ("image", "prior"))
    grey = torch.from_numpy(demo_cache[item["name"]].image).flip(1)[None, None]
    assert torch.allclose(item["hog"], compute_feature("hog", grey)[0].float(), atol=1e-3)
    assert not torch.allclose(item["hog"], original["hog"].flip(2), atol=0.05)


def test_normalisation_leaves_the_prior_binary_and_batches_collate(demo_cache):
    dataset = CacheDataset(demo_cache, transforms=v2.Compose([v2.Resize((96, 96)), v2.Normalize([0.5], [0.5])]))
    batch = dataset.collate([dataset[index] for index in range(4)])
    assert batch["image"].shape == batch["prior"].shape == (4, 1, 96, 96) and batch["image"].min() < 0
    assert batch["prior"].unique().tolist() == [0, 1] and torch.cat(batch["boxes"]).max() <= 96


def test_prior_is_kept_when_the_only_box_is_removed(small_cache):
    dataset = CacheDataset(small_cache, transforms=v2.Compose([v2.CenterCrop(4), v2.SanitizeBoundingBoxes(min_size=8)]))
    assert any(len(small_cache[index].boxes) == 1 for index in dataset.indices)
    assert {(len(item["boxes"]), item["prior"].shape) for item in dataset} == {(0, (1, 4, 4))}
