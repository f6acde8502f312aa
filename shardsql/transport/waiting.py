"""All blocking operations, so that one synchronous core serves both threads and asyncio.

Under an async engine, SQLAlchemy runs this code in a greenlet that can await. There each function below yields to the
event loop; anywhere else it blocks.
"""

import select
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple
lazy import asyncio

_MAX_PARALLEL_THREADS = 32


class AsyncBridge(NamedTuple):
    """The functions that detect a greenlet that can await, and that await from it."""

    is_active: Callable[[], bool]
    wait: Callable[[Awaitable[Any]], Any]


_bridge: AsyncBridge | None = None


def set_async_bridge(bridge: AsyncBridge) -> None:
    global _bridge  # noqa: PLW0603
    _bridge = bridge


def is_on_event_loop() -> bool:
    return _bridge is not None and _bridge.is_active()


def wait_until_ready(descriptor: int, timeout: float, writing: bool = False) -> bool:
    """Return whether `descriptor` became readable, or writable if `writing`, within `timeout` seconds."""
    if _bridge is not None and _bridge.is_active():
        return bool(_bridge.wait(_await_ready(descriptor, timeout, writing)))
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(timeout * 1000))


def is_readable_now(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


async def _await_ready(descriptor: int, timeout: float, writing: bool) -> bool:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[bool] = loop.create_future()

    def resolve_future(value: bool) -> None:
        if not future.done():
            future.set_result(value)

    (loop.add_writer if writing else loop.add_reader)(descriptor, resolve_future, True)
    timer = loop.call_later(timeout, resolve_future, False)
    try:
        return await future
    finally:
        timer.cancel()
        (loop.remove_writer if writing else loop.remove_reader)(descriptor)


def sleep(seconds: float) -> None:
    if _bridge is not None and _bridge.is_active():
        _bridge.wait(asyncio.sleep(seconds))
    else:
        time.sleep(seconds)


def wait_until(
    condition: Callable[[], object], timeout: float | None, interval: float = 0.02, max_interval: float | None = None
) -> bool:
    """Call `condition` until it is true, and return False if `timeout` seconds pass first. None waits without limit.

    The pause between calls is `interval`. With `max_interval` it grows up to that, by a quarter of the time waited.
    """
    start_time = time.monotonic()
    while not condition():
        elapsed = time.monotonic() - start_time
        if timeout is not None and elapsed > timeout:
            return False
        sleep(interval if max_interval is None else min(max_interval, max(interval, elapsed / 4)))
    return True


def run_blocking[T](function: Callable[[], T]) -> T:
    """Call a blocking `function`, such as a TLS handshake, on another thread if the caller is on an event loop."""
    if _bridge is not None and _bridge.is_active():
        result: T = _bridge.wait(asyncio.to_thread(function))
        return result
    return function()


def map_in_parallel[T, U](function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Apply `function` to `items` on several threads. Every call finishes before the first exception is raised.

    ThreadPoolExecutor would do, but it can't be imported or used once the main thread has exited.
    """
    if len(items) < 2:
        return [function(item) for item in items]
    futures: list[Future[U]] = [Future() for _ in items]
    pending = deque(zip(items, futures, strict=True))

    def run_worker() -> None:
        with suppress(IndexError):
            while True:
                item, future = pending.popleft()
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

    def run_workers() -> list[U]:
        thread_count = min(len(items), _MAX_PARALLEL_THREADS)
        threads = [threading.Thread(target=run_worker, name=f"shardsql_{index}") for index in range(thread_count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [future.result() for future in futures]

    return run_blocking(run_workers)
