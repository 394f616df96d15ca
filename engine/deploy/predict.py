"""`predict.py`'s work: each picture and frame is detected, drawn and written, and then let go."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from engine.deploy.detector import Detector
from engine.deploy.discover import Discovery
from util.draw import save_image
from util.errors import UserError
from util.image_files import VIDEO_SUFFIXES
from util.images import read_image
from util.process import progress
from util.structures import UNKNOWN, Detections

Input = tuple[str, str, Path]  # id, file name, path
Result = tuple[str, str, Detections]


class Prediction:
    def __init__(self, detector: Detector, output: Path, every: int, discover: bool) -> None:
        self.detector, self.output, self.every = detector, output, every
        self.discovery = Discovery() if discover else None
        self.counts: Counter[str] = Counter()
        self.faults: list[UserError] = []  # of inputs: one must not cost the others their results

    def results(self, inputs: Sequence[Input]) -> Iterator[Result]:
        videos = {path for *_, path in inputs if path.suffix.lower() in VIDEO_SUFFIXES}
        if self.discovery and not videos:  # with the feature cache: teaching will need them again
            self.detector.runtime.place(self.detector.model)
        for item in progress(inputs, "detecting", unit="file"):
            yield from (self._video if item[2] in videos else self._picture)(*item)
        if not self.counts["images"] and self.faults:  # leave earlier results in place
            raise self.faults[0]

    def _picture(self, image_id: str, file_name: str, path: Path) -> Iterator[Result]:
        try:
            image = read_image(path)
        except UserError as fault:
            self.faults.append(fault)
            return
        found = self._detect(image, path, is_saved=True)
        save_image(self.output / "drawn" / f"{image_id}.jpg", found.draw())
        yield image_id, file_name, found

    def _video(self, video_id: str, file_name: str, path: Path) -> Iterator[Result]:
        from util.video import Frame, frame_count, read_frames, video_writer  # slow to import

        def frames() -> Iterator[Frame]:
            try:
                total = (count := frame_count(path)) and -(-count // self.every)
                yield from progress(
                    read_frames(path, self.every), file_name, total=total, leave=False
                )
            except UserError as fault:
                self.faults.append(fault)

        with ExitStack() as stack:
            write = None
            for number, seconds, image in frames():
                drawn = self.output / "drawn" / f"{video_id}.mp4"
                write = write or stack.enter_context(video_writer(drawn))
                image_id = f"{video_id}#{number}"
                found = self._detect(image, self.output / "frames" / f"{image_id}.jpg", False)
                write(found.draw(), seconds)
                yield image_id, file_name, found

    def _detect(self, image: Image.Image, path: Path, is_saved: bool) -> Detections:
        found = self.detector(image)
        self.counts.update(["images", *(UNKNOWN if n == UNKNOWN else "known" for n in found.names)])
        if self.discovery:
            is_unknown = found.labels == found.classes.unknown
            new = found.select(is_unknown & self.discovery.wants(found.scores))
            if len(new):
                if not is_saved:  # teaching will need the frame
                    save_image(path, image)
                traits = (
                    self.detector.describe(image, new.boxes),
                    self.detector.wholeness(image, new.boxes),
                )
                self.discovery.add(path, image, new.boxes, new.scores, *traits)
        return found
