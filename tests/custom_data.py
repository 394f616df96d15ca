"""Writes small datasets as labelling programs do. An image's pixels depend on its stem and seed."""

import json
import zlib

import numpy as np
from PIL import Image

from datasets.custom.dataset import CustomDataset
from tests.conftest import voc_xml, write_noise

BOXES = {  # corners, in 64 x 48 images
    "000005": [("Dog", (4, 6, 36, 30)), ("cat", (32, 12, 60, 42))],
    "2008_000008": [("dog ", (8, 0, 24, 48))],
    "cam0_0001": [("cat", (0, 0, 16, 12)), ("Dog", (16, 12, 48, 36))],
    "1234": [],
}
OBJECTS = {
    stem: [(name.strip().lower(), box) for name, box in objects] for stem, objects in BOXES.items()
}


def write_image(path, seed=0, size=(64, 48)):
    write_noise(path, np.random.default_rng([zlib.crc32(path.stem.encode()), seed]), size)
    return path


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return path


def edit(path, change):
    """Lets `change` alter a JSON file's content in place."""
    content = json.loads(path.read_text())
    change(content)
    return write(path, content)


def write_coco(path, boxes=BOXES, categories=None, images=".", seed=0):
    categories = categories or {"dog": 1, "cat": 2}
    for stem in boxes:
        write_image(path.parent / images / f"{stem}.jpg", seed)
    content = {
        "images": [{"id": s, "file_name": f"{s}.jpg", "width": 64, "height": 48} for s in boxes],
        "categories": [{"id": number, "name": name} for name, number in categories.items()],
        "annotations": [
            {
                "image_id": stem,
                "category_id": categories.get(name, categories.get(name.strip().lower())),
                "bbox": [x0, y0, x1 - x0, y1 - y0],
            }
            for stem, objects in boxes.items()
            for name, (x0, y0, x1, y1) in objects
        ],
    }
    return write(path, content)


def write_voc(root, boxes=BOXES):
    for stem, objects in boxes.items():
        write_image(root / f"JPEGImages/{stem}.JPG")
        shifted = [(name, np.add(box, (1, 1, 0, 0))) for name, box in objects]
        write(root / f"Annotations/{stem}.xml", voc_xml(shifted))
    return root


def write_yolo(root, images="images", labels="labels", boxes=BOXES, seed=0):
    for stem, objects in boxes.items():
        write_image(root / f"{images}/{stem}.png", seed)
        lines = [
            f"{int(name == 'cat')} {(x0 + x1) / 128} {(y0 + y1) / 96} "
            f"{(x1 - x0) / 64} {(y1 - y0) / 48}"
            for name, (x0, y0, x1, y1) in objects
        ]
        if lines:
            write(root / f"{labels}/{stem}.txt", "\r\n\r\n".join(lines), "utf-8-sig")
    write(root / "classes.txt", "dog\ncat\n")
    return root


def write_labelme(root, boxes=BOXES, images="."):
    for stem, objects in boxes.items():
        write_image(root / images / f"{stem}.png")
        shapes = [  # dragged from the bottom right
            {"label": name, "points": [[x1, y1], [x0, y0]], "shape_type": "rectangle"}
            for name, (x0, y0, x1, y1) in objects
        ]
        about = {"imagePath": f"{images}\\{stem}.png", "imageWidth": 64, "imageHeight": 48}
        write(root / f"{stem}.json", {"shapes": shapes, "imageData": None} | about)
    return root


def write_cvat(root, boxes=BOXES, subset_of=lambda stem: ""):
    body = ""
    for stem, objects in boxes.items():
        write_image(root / "images" / subset_of(stem) / f"{stem}.png")
        body += f'<image name="{stem}.png" subset="{subset_of(stem)}" width="64" height="48">'
        for name, (x0, y0, x1, y1) in objects:
            corners = f'xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"'
            body += f'<box label="{name.strip().lower()}" {corners}/>'
        body += "</image>"
    write(root / "annotations.xml", f"<annotations><version>1.1</version>{body}</annotations>")
    return root


def objects_of(path, split="train", **options):
    dataset = CustomDataset(path, needs_test=False, **options)
    return {
        sample.id: [
            (dataset.classes.name(label).lower(), tuple(box.round(6)))
            for label, box in zip(sample.labels, sample.boxes, strict=True)
        ]
        for sample in dataset.splits[split]
    }


def counted(source, words, **options):
    """Returns the count and the line of the report's one entry that has these words."""
    is_open = isinstance(source, CustomDataset)
    report = (source if is_open else CustomDataset(source, needs_test=False, **options)).report
    entries = zip(report.counts().items(), report.lines(), strict=True)
    (entry,) = [(count, line) for (what, count), line in entries if words in what]
    return entry


def photograph(seed, size=(192, 144)):
    """Returns clouds with detail at every scale, as a photograph has."""
    rng, pixels = np.random.default_rng(seed), 128.0
    for cells in (5, 10, 20, 40):
        noise = Image.fromarray(rng.normal(0, 18, (cells, cells)).astype(np.float32))
        pixels = pixels + np.asarray(noise.resize(size, Image.Resampling.BICUBIC))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")
