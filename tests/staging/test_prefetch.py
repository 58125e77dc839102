import itertools
import subprocess
import sys
import threading
import weakref

import jax
import numpy as np
import pytest

import jaxguard as jg


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "jaxguard-prefetch"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    for thread in threads():
        thread.join(10)
    assert not threads()


def test_order_holds_and_a_refilled_buffer_does_no_harm():
    def loader():
        buffer = np.empty(1 << 16, "i4")
        for value in range(30):
            buffer[:] = value
            yield {"x": buffer}

    batches = list(jg.prefetch(loader(), size=4))
    assert [np.unique(batch["x"]).tolist() for batch in batches] == [[v] for v in range(30)]


@pytest.mark.parametrize("size", [1, 3])
def test_it_reads_ahead_by_size_and_no_further(size):
    read = threading.Semaphore(0)

    def loader():
        for value in itertools.count():
            read.release()
            yield value

    with jg.prefetch(loader(), size=size) as batches:
        assert all(read.acquire(timeout=10) for _ in range(size))
        assert not read.acquire(timeout=0.1)
        assert next(batches) == 0
        assert read.acquire(timeout=10)
        assert not read.acquire(timeout=0.1)


def test_an_error_arrives_at_its_own_batch():
    def loader():
        yield from (1, 2**40, 3)
        raise OSError("the disk is gone")

    batches = jg.prefetch(loader(), size=8)
    assert next(batches) == 1
    with pytest.raises(jg.DecodeError, match="does not fit int32"):
        next(batches)
    assert next(batches) == 3
    with pytest.raises(OSError, match="the disk is gone"):
        next(batches)
    assert list(batches) == []


def test_leaving_the_loop_ends_the_thread_and_loses_no_batch():
    batches, seen = jg.prefetch(range(9)), []
    for _ in range(3):
        for batch in batches:
            seen.append(int(batch))
            if len(seen) % 3 == 0:
                break
        for thread in threads():
            thread.join(10)
        assert not threads()
    assert seen == list(range(9))


def test_a_dropped_prefetcher_lets_go_of_its_loader():
    loader = (value for value in itertools.count())
    collected = threading.Event()
    weakref.finalize(loader, collected.set)
    batches = jg.prefetch(loader)
    next(batches)
    del loader, batches
    assert collected.wait(10)


def test_close_does_not_wait_for_a_loader_that_hangs():
    hanging, released = threading.Event(), threading.Event()
    batches = jg.prefetch(iter(lambda: hanging.set() or released.wait(), None))
    assert hanging.wait(10)
    batches.close()
    assert next(batches, None) is None
    released.set()


def test_a_script_that_never_closes_it_exits_cleanly():
    script = "import itertools, jaxguard as jg; b = jg.prefetch(itertools.count()); next(b)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_the_thread_stages_in_the_callers_jax_context():
    device = jax.devices("cpu")[2]
    with jax.enable_x64(True), jax.default_device(device):
        (batch,) = jg.prefetch([np.array([2**40])])
    assert (batch.dtype, batch.devices()) == (np.int64, {device})


def test_stages_options_are_passed_on():
    (batch,) = jg.prefetch([np.arange(3)], dtype="u1")
    assert batch.dtype == np.uint8
    for options in {"exact": True}, {"spec": jg.spec("2")}, {"max_bytes": 1}:
        with pytest.raises(jg.DecodeError):
            list(jg.prefetch([np.array([0.1])], **options))


def test_a_pytorch_loader():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(6)), 4)
    assert [ids.tolist() for (ids,) in jg.prefetch(loader)] == [[0, 1, 2, 3], [4, 5]]


def test_misuse_is_named_at_the_call():
    with pytest.raises(TypeError, match="not iterable"):
        jg.prefetch(3)
    with pytest.raises(TypeError, match="for one batch use `stage`"):
        jg.prefetch({"x": np.ones(3)})
    with pytest.raises(ValueError, match="size must be"):
        jg.prefetch([], size=0)


def test_a_second_epoch_is_not_empty_in_silence():
    batches = jg.prefetch([1, 2])
    assert list(batches) == [1, 2]
    with pytest.warns(jg.GuardWarning, match="anew for each epoch") as caught:
        assert list(batches) == []
    assert caught[0].filename == __file__
