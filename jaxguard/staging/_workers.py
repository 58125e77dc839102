"""One job for each item, on threads that end with the call."""

import collections
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxguard.staging._faults import thread_failure

T = TypeVar("T")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(job: Callable[[T], None], items: Sequence[T], workers: int) -> None:
    """The calling thread is one of the workers. A future for each item would cost more."""
    pending = collections.deque(items)
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures:
                try:
                    item = pending.popleft()
                except IndexError:
                    return
                job(item)
        except BaseException as error:  # Ctrl-C too: it stops the others, and is raised below.
            failures.append(error)

    threads = []
    try:
        for _ in range(min(workers, len(items)) - 1):
            thread = threading.Thread(target=work, name="jaxguard-decode")
            thread.start()
            threads.append(thread)
    except RuntimeError as error:
        pending.clear()
        raise thread_failure(error) from error
    finally:
        work()
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]
