"""A made-up discovery folder, with no detector: coloured squares whose kinds are known."""

import json
import re

import numpy as np
from PIL import Image, ImageDraw

from engine.discovery.collect import Discovery
from engine.discovery.page import PAGE
from util.structures import ClassSplit, Detections

SIZE = (320, 200)
# Each image has these objects: (kind, box, score, whether it is taken for a fish).
OBJECTS = [
    ("red", (10, 10, 60, 60), 0.9, False),
    ("green", (80, 10, 130, 60), 0.8, False),
    ("blue", (150, 10, 200, 60), 0.7, False),
    ("yellow", (220, 10, 270, 60), 0.6, False),
    ("red", (10, 80, 60, 130), 0.2, False),  # below the threshold
    ("white", (80, 80, 130, 130), 0.3, False),  # below the threshold
    ("cyan", (150, 80, 200, 130), 0.85, True),
]
KINDS = list(dict.fromkeys(kind for kind, *_ in OBJECTS))
BOXES = np.array([box for _, box, *_ in OBJECTS], float)


def kinds_in(number):
    """In image 0, the detector's fish is really a red square."""
    return [kind if number or not is_fish else "red" for kind, *_, is_fish in OBJECTS]


def scene(number, known=("fish",), seed=0):
    """Returns an image, and the other arguments of `Discovery.add` that follow its path."""
    rng, classes = np.random.default_rng([seed, number]), ClassSplit.flat(known)
    image = Image.new("RGB", SIZE, (number % 256, number // 256, 40 * seed))
    for kind, box in zip(kinds_in(number), BOXES.tolist(), strict=True):
        ImageDraw.Draw(image).rectangle(box, kind)
    scores = np.array([score for _, _, score, _ in OBJECTS]) - number * 1e-4
    labels = np.array([0 if is_fish else classes.unknown for *_, is_fish in OBJECTS])
    found = Detections(BOXES, scores, labels, classes)
    embeddings = np.eye(64)[[*map(KINDS.index, kinds_in(number))]]
    embeddings += 0.02 * rng.normal(size=embeddings.shape)
    return image, found, found.select(scores > 0.5), embeddings


def discover(output, photos=None, count=8, known=("fish",), seed=0, checkpoint=None):
    """Writes a discovery folder from files in `photos`, or without it from a video's frames."""
    discovery = Discovery(output, known, checkpoint)
    for number in range(count):
        image, *detections = scene(number, known, seed)
        path = photos and photos / f"{number}.png"
        if path:
            photos.mkdir(exist_ok=True)
            image.save(path)
        discovery.add(path.name if path else f"clip.mp4#{number}", image, path, *detections)
    discovery.write()
    return output


def page_data(output):
    html = (output / PAGE).read_text("utf-8")
    return json.loads(re.search('type="application/json">(.*?)</script>', html)[1])


def kind_at(folder, file_name, bbox):
    """Returns the kind of object whose colour the stored image has in the middle of the box."""
    x, y, width, height = bbox
    pixel = Image.open(folder / file_name).getpixel((x + width / 2, y + height / 2))
    colours = np.array([Image.new("RGB", (1, 1), kind).getpixel((0, 0)) for kind in KINDS])
    distances = np.abs(colours - pixel).max(1)
    return KINDS[distances.argmin()] if distances.min() < 20 else None
