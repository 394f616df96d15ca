"""Overlapping the stages of a loop in threads, and ending the loop cleanly on Ctrl-C.

Each stage runs one item ahead at most, so memory is bounded and the order is kept. Pillow, PyAV
and PyTorch release the GIL while they work.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

T = TypeVar("T")

GRACE_SECONDS = 3  # people press twice, and launchers pass a signal on twice


@contextmanager
def prefetched(items: Iterator[T]) -> Iterator[Iterator[T]]:
    """Yields the same items, making the next one in a thread while the caller uses the last."""
    with ThreadPoolExecutor(1) as thread:

        def fetch() -> Iterator[T]:
            pending = thread.submit(next, items, None)
            while (item := pending.result()) is not None:
                pending = thread.submit(next, items, None)
                yield item

        yield fetch()


@contextmanager
def in_background(consume: Callable[[T], None]) -> Iterator[Callable[[T], None]]:
    """Yields a function that hands an item to `consume` in a thread, once the last is done."""
    pending: Future[None] | None = None

    def submit(item: T) -> None:
        nonlocal pending
        if pending:
            pending.result()
        pending = thread.submit(consume, item)

    with ThreadPoolExecutor(1) as thread:
        yield submit
    if pending:
        pending.result()


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Yields an event that the first Ctrl-C or SIGTERM sets. A much later one raises."""
    requested = threading.Event()
    deadline = math.inf

    def request(*_: object) -> None:
        nonlocal deadline
        if time.monotonic() > deadline:
            raise KeyboardInterrupt
        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        requested.set()

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, number, signal.signal(number, request))
        yield requested
