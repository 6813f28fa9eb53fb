"""Run slow calls and watches in threads, and handle their results in one thread, so that no state needs a lock."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

Value = TypeVar("Value")
WORKERS = 24


class EventLoop:
    """Every callback, `on_error` too, runs in the thread that calls `run_callbacks`."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.unfinished = 0  # submitted calls whose result has not been handled yet
        self._on_error = on_error
        self._callbacks: queue.Queue[Callable[[], None]] = queue.Queue()
        self._workers = ThreadPoolExecutor(WORKERS)

    def submit(self, call: Callable[[], Value], then: Callable[[Value], None]) -> None:
        """Run `call` in a worker, and pass its result to `then`."""

        def work() -> None:
            try:
                self._callbacks.put(partial(then, call()))
            except Exception as error:
                self._callbacks.put(partial(self._on_error, error))
            self._callbacks.put(self._count_finished)

        self.unfinished += 1
        self._workers.submit(work)

    def follow(self, stream: Iterable[Value], on_each: Callable[[Value], None]) -> None:
        """Read an endless stream in a thread of its own, and pass each item to `on_each`."""

        def read() -> None:
            try:
                for item in stream:
                    self._callbacks.put(partial(on_each, item))
            except Exception as error:
                self._callbacks.put(partial(self._on_error, error))

        threading.Thread(target=read, daemon=True).start()

    def run_callbacks(self, seconds: float) -> None:
        """Wait this long for a callback. Run it, and those that are queued behind it."""
        try:
            first = self._callbacks.get(timeout=seconds)
        except queue.Empty:
            return
        first()
        for _ in range(self._callbacks.qsize()):
            callback = self._callbacks.get()
            callback()

    def stop(self) -> None:
        """Drop the calls that have not begun, and wait for the others."""
        self._workers.shutdown(cancel_futures=True)

    def _count_finished(self) -> None:
        self.unfinished -= 1
