"""Train torchvision's Faster R-CNN on SSDD for a fixed time and print its test AP as JSON.

The peer gets what a careful user would give it: bf16, channels-last, AdamW on a cosine schedule
that ends with the time, decoded images in memory, anchors and region counts sized for ships.
It shares no code with sartrain.
"""

import argparse
import contextlib
import json
import math
import random
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import timm
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.io import ImageReadMode, decode_image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN


def load_samples(root, last_digits):
    samples = []
    for label in sorted((root / "Annotations").iterdir()):
        if label.stem[-1] in last_digits:
            image = decode_image(root / "JPEGImages" / f"{label.stem}.jpg", ImageReadMode.GRAY)
            corners = ("xmin", "ymin", "xmax", "ymax")
            boxes = [[float(b.findtext(c)) for c in corners] for b in ElementTree.parse(label).iter("bndbox")]
            samples.append((image, torch.tensor(boxes)))
    return samples


def make_model(name, width, size):
    trunk = timm.create_model(name, pretrained=True)
    channels = [level["num_chs"] for level in trunk.feature_info[1:]]
    backbone = BackboneWithFPN(trunk, {f"layer{i + 1}": str(i) for i in range(4)}, channels, width)
    backbone.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last))
    return FasterRCNN(
        backbone,
        num_classes=2,
        min_size=size,
        max_size=size * 3 // 2,
        rpn_anchor_generator=AnchorGenerator(((16,), (32,), (64,), (128,), (256,)), ((0.5, 1.0, 2.0),) * 5),
        rpn_pre_nms_top_n_train=500,
        rpn_post_nms_top_n_train=300,
        rpn_post_nms_top_n_test=300,
        box_batch_size_per_image=128,
        box_score_thresh=0.01,
    ).to(memory_format=torch.channels_last)


def convert_to_input(image, device):
    return (image.to(device) / 255).expand(3, -1, -1)


def flip_randomly(image, boxes):
    boxes = boxes.clone()
    for axis, low in ((2, 0), (1, 1)):
        if random.random() < 0.5:
            image = image.flip(axis)
            boxes[:, [low, low + 2]] = image.shape[axis] - boxes[:, [low + 2, low]]
    return image, boxes


def train_model(model, samples, seconds, batch_size, device):
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    start, image_count, order = time.perf_counter(), 0, []
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        if len(order) < batch_size:
            order = random.sample(samples, len(samples))
        batch = [flip_randomly(*order.pop()) for _ in range(batch_size)]
        optimizer.param_groups[0]["lr"] = 4e-4 * min(progress / 0.03, 1) * (1 + math.cos(math.pi * progress)) / 2
        targets = [
            {"boxes": b.to(device), "labels": torch.ones(len(b), dtype=torch.long, device=device)} for _, b in batch
        ]
        with torch.autocast(device.type, torch.bfloat16):
            loss = sum(model([convert_to_input(image, device) for image, _ in batch], targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        image_count += batch_size
        if image_count % (50 * batch_size) == 0:
            print(f"{progress:.0%} {image_count} images, loss {loss.item():.3f}", file=sys.stderr, flush=True)
    return image_count


@torch.no_grad()
def evaluate_model(model, samples, device):
    def create_coco_row(image_id, box):
        x0, y0, x1, y1 = box.tolist()
        size = [x1 - x0, y1 - y0]
        return {"image_id": image_id, "category_id": 1, "bbox": [x0, y0, *size], "area": math.prod(size)}

    model.eval()
    objects, results = [], []
    for index, (image, boxes) in enumerate(samples):
        detections = model([convert_to_input(image, device)])[0]
        objects += [create_coco_row(index, box) | {"iscrowd": 0} for box in boxes]
        pairs = zip(detections["boxes"], detections["scores"], strict=True)
        results += [create_coco_row(index, box) | {"score": value.item()} for box, value in pairs]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(samples))],
        "categories": [{"id": 1}],
        "annotations": [row | {"id": index + 1} for index, row in enumerate(objects)],
    }
    with contextlib.redirect_stdout(sys.stderr):
        truth.createIndex()
        evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return {"ap": evaluator.stats[0], "ap50": evaluator.stats[1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ssdd", type=Path)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--backbone", default="resnet18.a1_in1k")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--size", type=int, default=352)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    root = options.ssdd / "BBox_SSDD/voc_style"
    model = make_model(options.backbone, options.width, options.size).to(options.device)
    image_count = train_model(model, load_samples(root, "0234567"), options.seconds, options.batch_size, options.device)
    metrics = evaluate_model(model, load_samples(root, "19"), options.device)
    print(json.dumps(metrics | {"seconds": options.seconds, "images_seen": image_count}))


if __name__ == "__main__":
    main()
