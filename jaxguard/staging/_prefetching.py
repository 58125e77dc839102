"""`prefetch`: a thread that stages the next batches while the step runs."""

import collections
import contextlib
import copy
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax

from jaxguard._core.errors import GuardWarning
from jaxguard.staging import _transfer
from jaxguard.staging._batches import Passthrough, has_named_parts
from jaxguard.staging._faults import thread_failure
from jaxguard.staging._trees import stage_with

_JOIN_SECONDS = 1.0  # A loader that hangs must not hang the code that leaves the loop.
_NO_POSITION = object()


def prefetch(
    batches: Iterable[Any],
    sharding: Any = None,
    *,
    size: int = 2,
    dtype: Any = None,
    exact: bool = False,
    spec: Any = None,
    passthrough: Passthrough = False,
    max_bytes: int = _transfer.MAX_BYTES,
) -> "Prefetcher":
    """Read and `stage` batches on a thread, in order and at most `size` ahead.

    Each batch is copied before the next is read, so the loader may refill one buffer. An error,
    the loader's or staging's, is raised in place of its batch. The other arguments are `stage`'s.

    The thread uses the mesh, default device and x64 setting that held at the call. It makes one
    pass over the loader, so call this in each epoch: a loop over a prefetcher that is used up gives
    a `GuardWarning`.

    >>> import numpy as np
    >>> [int(batch.sum()) for batch in prefetch(np.arange(n) for n in (2, 3, 4))]
    [1, 3, 6]
    """
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"size must be a whole number of at least 1, not {size!r}")
    if has_named_parts(type(batches)):
        raise TypeError("prefetch takes an iterable of batches; for one batch use `stage`")
    loader = iter(batches)

    def next_batch() -> Any:
        return stage_with(
            _transfer.upload, next(loader), sharding, dtype, exact, spec, passthrough, max_bytes
        )

    def position() -> Any:
        if not hasattr(loader, "get_state"):
            return _NO_POSITION
        return copy.deepcopy(loader.get_state())  # The loader may go on changing what it gave.

    return Prefetcher(_Feed(_in_this_jax_context(next_batch), position, size))


class Prefetcher:
    """An iterator of staged batches.

    Leaving a `for` loop over it ends the thread, and a later loop goes on from the next batch.
    `close()`, the end of a `with` block or losing the last reference also frees what was staged.
    """

    def __init__(self, feed: "_Feed") -> None:
        self._feed = feed
        self._is_spent = False
        self._close = weakref.finalize(self, feed.close)
        feed.resume()

    def __next__(self) -> Any:
        return self._feed.take()

    def __iter__(self) -> Iterator[Any]:
        if self._is_spent:
            # A loader starts again in each epoch, so one that is wrapped once seems to as well.
            message = "an earlier loop took all these batches: call `prefetch` anew for each epoch"
            warnings.warn(message, GuardWarning, stacklevel=2)
        try:
            with contextlib.suppress(StopIteration):
                while True:
                    yield next(self)
            self._is_spent = True
        finally:
            self._feed.pause()

    def get_state(self) -> Any:
        """The loader's `get_state()` as it was just after the last batch that was taken from here.

        The loader itself is ahead. To resume, pass this to `set_state` of a new Grain iterator,
        and `prefetch` that.
        """
        if self._feed.position is _NO_POSITION:
            raise TypeError("the loader's iterator has no `get_state`, as Grain's iterators have")
        return self._feed.position

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Delivery(NamedTuple):
    """A batch or the error in its place, and where the loader stood after it."""

    batch: Any
    error: BaseException | None
    position: Any


class _Feed:
    """What the two threads share. It knows no `Prefetcher`, so that one can be collected."""

    def __init__(self, produce: Callable[[], Any], locate: Callable[[], Any], size: int) -> None:
        self.position = locate()
        self._locate = locate
        self._produce: Callable[[], Any] | None = produce  # `None` once there is no more to read.
        self._size = size
        self._ready: collections.deque[_Delivery] = collections.deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._paused = False

    def take(self) -> Any:
        with self._changed:
            while not self._ready and self._produce:
                self.resume()
                self._changed.wait()
            if not self._ready:
                raise StopIteration
            self.resume()
            batch, error, self.position = self._ready.popleft()
        if error is not None:
            raise error
        return batch

    def resume(self) -> None:
        with self._changed:
            self._paused = False
            self._changed.notify_all()
            if self._thread is None and self._produce:
                thread = threading.Thread(target=self._run, name="jaxguard-prefetch", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    raise thread_failure(error) from error
                self._thread = thread

    def pause(self) -> None:
        with self._changed:
            self._paused, thread = True, self._thread
            self._changed.notify_all()
        # The collector may run a finalizer on any thread, this feed's own included.
        if thread is not None and thread is not threading.current_thread():
            thread.join(_JOIN_SECONDS)

    def close(self) -> None:
        with self._changed:
            self._produce = None
            self._locate = lambda: _NO_POSITION  # Let go of the loader.
            self._ready.clear()
        self.pause()

    def _run(self) -> None:
        while produce := self._wait_for_room():
            try:
                self._deliver(produce(), None)
            except StopIteration:
                with self._changed:
                    self._produce = None
            except BaseException as error:
                self._deliver(None, error)

    def _wait_for_room(self) -> Callable[[], Any] | None:
        """The producer, or `None` when the thread is to end."""
        with self._changed:
            self._changed.wait_for(lambda: self._paused or len(self._ready) < self._size)
            if self._produce and not self._paused:
                return self._produce
            self._thread = None
            self._changed.notify_all()
            return None

    def _deliver(self, batch: Any, error: BaseException | None) -> None:
        try:
            position = self._locate()
        except Exception as failure:
            position, error = _NO_POSITION, error or failure
        with self._changed:
            if self._produce:
                self._ready.append(_Delivery(batch, error, position))
                self._changed.notify_all()


def _in_this_jax_context(fn: Callable[[], Any]) -> Callable[[], Any]:
    """JAX keeps its contexts per thread, and these three decide where and as what data lands."""
    config: Any = jax.config
    x64, device, mesh = config.jax_enable_x64, config.jax_default_device, jax.sharding.get_mesh()
    on_mesh = contextlib.nullcontext if mesh.empty else functools.partial(jax.set_mesh, mesh)

    def run() -> Any:
        with jax.enable_x64(x64), jax.default_device(device), on_mesh():
            return fn()

    return run
