"""The work of `predict.py`: one thread decodes, the main one detects, and a third draws."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from engine.deploy.detector import Detector, Found, Prepared
from engine.deploy.inputs import Input
from engine.deploy.output_folder import DETECTIONS, DRAWN, NOT_DONE, OutputFolder, file_name
from engine.discovery.page import GROUPS
from evaluation.results import write_detections
from util.draw import draw_detections, save_image
from util.errors import UserError, first_line
from util.files import write_text
from util.images import Frame
from util.pipeline import deferred_interrupt, in_background, prefetched
from util.process import progress
from util.structures import UNKNOWN, Array, Detections

if TYPE_CHECKING:
    from engine.deploy.dataset_export import DatasetExport
    from engine.deploy.known_files import KnownResults
    from engine.discovery.collect import Discovery


class Decoded(NamedTuple):
    """Holds one image or frame, ready for the model."""

    number: int  # of its file, among the inputs
    frame: Frame
    prepared: Prepared


def _suffix(frame: Frame) -> str:
    """Returns what sets a frame's id and name apart from its file's."""
    return "" if frame.number is None else f"#{frame.number}"


class Result(NamedTuple):
    """Holds one image or frame, with what was found in it."""

    source: Input
    frame: Frame
    shown: Detections
    unfiltered: Detections
    embeddings: Array | None  # of `unfiltered`, for discovery

    @property
    def image_id(self) -> str:
        """Returns the id under which the detections are written."""
        return self.source.id + _suffix(self.frame)

    @property
    def image_file(self) -> Path | None:
        """Returns the file that holds this image alone, or None for a frame or a page."""
        return self.source.path if self.frame.number is None else None


class OpenVideo(NamedTuple):
    """Holds the drawn video that is being written."""

    source: Input
    write: Callable[[Image.Image, float], None]
    close: Callable[[], None]


class Prediction:
    """Detects objects in many files. No file's failure, nor Ctrl-C, costs the other results."""

    def __init__(
        self,
        detector: Detector,
        output: OutputFolder,
        every: int = 1,
        discovery: "Discovery | None" = None,
        exports: "Sequence[DatasetExport]" = (),
        known: "KnownResults | None" = None,
    ) -> None:
        self.detector, self.output, self.every = detector, output, every
        self.discovery, self.exports, self.known = discovery, exports, known
        self.counts: Counter[str] = Counter()  # of "images", "known", "unknown" and "groups"
        self.faults: dict[Input, str] = {}
        self.unfinished: Sequence[Input] = ()  # what an interrupt left
        self._video: OpenVideo | None = None

    def run(self, inputs: Sequence[Input]) -> None:
        """Replaces the folder's results, unless not one image could be done."""
        with deferred_interrupt() as interrupt, prefetched(self._batches(inputs)) as batches:
            results = self._detect(inputs, batches, interrupt)
            if (first := next(results, None)) is None:
                return
            self.output.clear()
            with self.output.writing(DETECTIONS) as path:
                write_detections(path, self._record(chain([first], results)))
            self._list_not_done(inputs)
            for export in self.exports:
                export.write()
            if self.discovery:
                with self.output.writing(GROUPS):
                    self.counts["groups"] = self.discovery.write()

    @contextmanager
    def _guarded(self, source: Input) -> Iterator[None]:
        """Records whatever goes wrong as that input's fault."""
        try:
            yield
        except UserError as error:
            is_named = str(source.path) in str(error)
            self.faults.setdefault(source, str(error) if is_named else f"{source.path}: {error}")
        except Exception as error:  # such as a lack of memory
            cause = f"{type(error).__name__}: {first_line(error)}"
            self.faults.setdefault(source, f"{source.path} could not be done ({cause})")

    def _decode(self, inputs: Sequence[Input]) -> Iterator[Decoded]:
        for number, source in enumerate(progress(inputs, "detecting", unit="file")):
            with self._guarded(source):
                for frame in source.frames(self.every):
                    yield Decoded(number, frame, self.detector.prepare(frame.image))

    def _batches(self, inputs: Sequence[Input]) -> Iterator[list[Decoded]]:
        decoded = self._decode(inputs)
        while batch := list(islice(decoded, self.detector.batch_size)):
            yield batch

    def _detect(
        self, inputs: Sequence[Input], batches: Iterable[list[Decoded]], interrupt: Event
    ) -> Iterator[Result]:
        """Yields each frame's result, until they run out or the user interrupts."""
        number = 0
        try:
            for batch in batches:
                number = batch[0].number
                if interrupt.is_set():
                    raise KeyboardInterrupt
                together = self._predict_together(batch)
                for row, (number, frame, prepared) in enumerate(batch):
                    with self._guarded(inputs[number]):
                        found = together[row] if together else self.detector.predict([prepared])[0]
                        yield self._result(inputs[number], frame, found)
        except KeyboardInterrupt:
            self.unfinished = inputs[number:]

    def _predict_together(self, batch: list[Decoded]) -> list[Found] | None:
        """Returns the batch's detections, or None if each image must be tried alone."""
        if len(batch) > 1:
            with suppress(Exception):  # one image's fault, or too little memory for all
                return self.detector.predict([decoded.prepared for decoded in batch])
        return None

    def _result(self, source: Input, frame: Frame, found: Found) -> Result:
        detector, unfiltered = self.detector, found.unfiltered
        theirs = self.known.of(source.id + _suffix(frame), found.size) if self.known else None
        shown, embeddings = detector.postprocess(found, theirs), None
        if self.discovery:
            unfiltered = unfiltered if theirs is None else unfiltered.joined([theirs])
            embeddings = detector.describe(found, unfiltered.boxes).embeddings
        return Result(source, frame, shown, unfiltered, embeddings)

    def _record(self, results: Iterable[Result]) -> Iterator[tuple[str, str, Detections]]:
        """Counts and saves each result, and yields it for the detections file."""
        with in_background(self._save) as save:
            for result in results:
                unknowns = result.shown.names.count(UNKNOWN)
                self.counts.update(images=1, known=len(result.shown) - unknowns, unknown=unknowns)
                save(result)
                yield result.image_id, result.source.name, result.shown
        self._close_video()

    def _save(self, result: Result) -> None:
        source, frame, shown, unfiltered, embeddings = result
        with self._guarded(source):
            self._draw(result)
        with self._guarded(source):
            if self.discovery and embeddings is not None:
                name, file = source.name + _suffix(frame), result.image_file
                self.discovery.add(name, frame.image, file, unfiltered, shown, embeddings)
            for export in self.exports:
                export.add(result.image_id, frame.image, result.image_file, shown)

    def _draw(self, result: Result) -> None:
        drawn = draw_detections(result.frame.image, result.shown, font=self.detector.font)
        if result.frame.seconds is None:
            with self.output.writing(f"{DRAWN}/{file_name(result.image_id, '.jpg')}") as path:
                save_image(path, drawn)
            return
        if self._video is None or self._video.source != result.source:
            self._close_video()
            self._video = self._open_video(result.source)
        self._video.write(drawn, result.frame.seconds)

    def _open_video(self, source: Input) -> OpenVideo:
        from util.video import video_writer  # PyAV is slow to import

        with ExitStack() as stack:
            name = f"{DRAWN}/{file_name(source.id, '.mp4')}"
            path = stack.enter_context(self.output.writing(name))
            write = stack.enter_context(video_writer(path))
            return OpenVideo(source, write, stack.pop_all().close)

    def _close_video(self) -> None:
        video, self._video = self._video, None
        if video:
            with self._guarded(video.source):
                video.close()

    def _list_not_done(self, inputs: Sequence[Input]) -> None:
        not_done = {*self.faults, *self.unfinished}
        if not_done:
            lines = [f"{source.path}\n" for source in inputs if source in not_done]
            with self.output.writing(NOT_DONE) as path:
                write_text(path, "".join(lines))
