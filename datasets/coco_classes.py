"""COCO's 80 classes, as M-OWOD and S-OWOD introduce and group them."""

from util.structures import ClassSplit


def split_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


COCO_NAMES = split_names(  # in order of category id, which is that of OCA's class vectors
    "person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, "
    "fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, "
    "bear, zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, "
    "sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, "
    "bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, "
    "carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, "
    "tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, "
    "refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"
)
COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
ALIASES = (  # COCO's spelling, and VOC's
    ("airplane", "aeroplane"),
    ("dining table", "diningtable"),
    ("motorcycle", "motorbike"),
    ("potted plant", "pottedplant"),
    ("couch", "sofa"),
    ("tv", "tvmonitor"),
)
_ANIMALS = "bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe"
_OUTDOOR = "traffic light, fire hydrant, stop sign, parking meter, bench"
_ACCESSORIES = "backpack, umbrella, handbag, tie, suitcase"
_APPLIANCES = "microwave, oven, toaster, sink, refrigerator"
_SPORTS = (
    "frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, "
    "surfboard, tennis racket"
)
_FOOD = "banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake"
_DEVICES = "laptop, mouse, remote, keyboard, cell phone"
_INDOOR = "book, clock, vase, scissors, teddy bear, hair drier, toothbrush"
_TABLEWARE = "wine glass, cup, fork, knife, spoon, bowl"

_TASKS = {
    "mowod": (
        "aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, "
        "horse, motorbike, person, pottedplant, sheep, sofa, train, tvmonitor",
        f"elephant, bear, zebra, giraffe, truck, {_OUTDOOR}, {_ACCESSORIES}, {_APPLIANCES}",
        f"{_SPORTS}, {_FOOD}",
        f"bed, toilet, {_DEVICES}, {_INDOOR}, {_TABLEWARE}",
    ),
    "sowod": (
        "aeroplane, bicycle, bird, boat, bus, car, cat, cow, dog, horse, motorbike, sheep, train, "
        "elephant, bear, zebra, giraffe, truck, person",
        f"{_OUTDOOR}, chair, diningtable, pottedplant, {_ACCESSORIES}, {_APPLIANCES}, bed, "
        "toilet, sofa",
        f"{_SPORTS}, {_FOOD}",
        f"{_DEVICES}, tvmonitor, {_INDOOR}, {_TABLEWARE}, bottle",
    ),
}
_SUPERCATEGORIES = {  # COCO's: the paper's grouping D
    "animal": _ANIMALS,
    "vehicle": "bicycle, car, motorbike, aeroplane, bus, train, truck, boat",
    "person": "person",
    "furniture": "chair, sofa, pottedplant, bed, diningtable, toilet",
    "electronic": f"tvmonitor, {_DEVICES}",
    "kitchen": f"bottle, {_TABLEWARE}",
    "accessory": _ACCESSORIES,
    "appliance": _APPLIANCES,
    "outdoor": _OUTDOOR,
    "sports": _SPORTS,
    "food": _FOOD,
    "indoor": _INDOOR,
}
_OFFICIAL_ORDER = {  # of the superclass columns in the authors' checkpoints
    "mowod": "animal vehicle person furniture electronic kitchen accessory appliance outdoor "
    "sports food indoor",
    "sowod": "animal vehicle person accessory appliance furniture outdoor food sports electronic "
    "indoor kitchen",
}
# The paper names the groups of B and C but not their members: these are our reading of the names.
_GROUPINGS = {
    ("mowod", "B"): {
        "pets": "cat, dog",
        "wild animals": "bird, cow, horse, sheep",
        "land vehicles": "bicycle, bus, car, motorbike, train",
        "air/water vehicles": "aeroplane, boat",
        "seating furniture": "chair, sofa",
        "household items": "bottle, diningtable, pottedplant, tvmonitor",
    },
    ("mowod", "C"): {
        "pets": "cat, dog",
        "farm animals": "cow, horse, sheep",
        "wild animals": "bird",
        "two-wheel bikes": "bicycle, motorbike",
        "four-wheel land vehicles": "bus, car, train",
        "air/water vehicles": "aeroplane, boat",
        "seating furniture": "chair, sofa",
        "electronics": "tvmonitor",
        "household items": "bottle, diningtable, pottedplant",
    },
    ("sowod", "B"): {
        "domestic animals": "cat, cow, dog, horse, sheep",
        "wild animals": "bear, bird, elephant, giraffe, zebra",
        "land vehicles": "bicycle, bus, car, motorbike, train, truck",
        "air/water vehicles": "aeroplane, boat",
    },
    ("sowod", "C"): {
        "large animals": "bear, cow, elephant, giraffe, horse, zebra",
        "medium animals": "dog, sheep",
        "small animals": "bird, cat",
        "two-wheel bikes": "bicycle, motorbike",
        "four-wheel land vehicles": "bus, car, train, truck",
        "air vehicles": "aeroplane",
        "water vehicles": "boat",
    },
}


def coco_classes(benchmark: str, grouping: str = "D") -> ClassSplit:
    """Returns the classes of mowod or sowod, with the superclasses of one of the groupings."""
    tasks = [split_names(task) for task in _TASKS[benchmark]]
    names = tuple(name for task in tasks for name in task)
    groups = [*_SUPERCATEGORIES.items(), *_GROUPINGS.get((benchmark, grouping), {}).items()]
    group_of = {name: group for group, members in groups for name in split_names(members)}
    if grouping == "A":
        living = split_names(f"{_ANIMALS}, person")
        group_of = {name: "living beings" if name in living else "objects" for name in names}
    superclasses = tuple(group_of[name] for name in names)
    sizes = tuple(map(len, tasks))
    order = tuple(_OFFICIAL_ORDER[benchmark].split()) if grouping == "D" else ()
    return ClassSplit(names, superclasses, sizes, ALIASES, order)
