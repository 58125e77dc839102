"""`decode_batch` beside Pillow and a hand-written thread pool, and `stage` beside `jnp.array`."""

import functools
import io
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs as ic
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import jaxguard as jg
from benchmarks.timing import interleaved, print_ratios
from jaxguard.staging._workers import usable_cores

RNG = np.random.default_rng(0)
HT_DECODE = functools.partial(ic.htj2k_decode, planar=False)


def photo(size, channels, depth):
    """Smooth shapes with sensor noise, which compress about as a scan does."""
    y, x = np.mgrid[:size, :size] / 256
    waves = [np.sin(x * RNG.uniform(3, 30)) * np.cos(y * RNG.uniform(3, 30)) for _ in range(4)]
    planes = [0.5 + 0.3 * waves[3] + 0.1 * wave for wave in waves[:channels]]
    image = np.stack(planes, -1) + RNG.normal(0, 0.01, (size, size, channels))
    return (image.clip(0, 1) * (2**depth - 1)).astype("u1" if depth == 8 else "u2").squeeze()


def classic(image):
    return ic.jpeg2k_encode(image, reversible=True, bitspersample=8 + 4 * (image.itemsize - 1))


def ht(image):
    return ic.htj2k_encode(image, reversible=True)


def lossy_ht(image):
    return ic.htj2k_encode(image, level=0.01, reversible=False)


def deflated_tiff(image):
    return ic.tiff_encode(image, compression="deflate")


# Title, images in a batch, their size, channels and depth, the encoder and the decoder.
CASES = [
    ("HTJ2K, RGB", 64, 256, 3, 8, ht, HT_DECODE),
    ("HTJ2K, RGB, lossy", 64, 256, 3, 8, lossy_ht, HT_DECODE),
    ("HTJ2K, RGB, thumbnails", 512, 32, 3, 8, ht, HT_DECODE),
    ("HTJ2K, RGB, lossy thumbnails", 512, 32, 3, 8, lossy_ht, HT_DECODE),
    ("HTJ2K, 12-bit grey", 32, 512, 1, 12, ht, HT_DECODE),
    ("JPEG 2000, RGB", 32, 256, 3, 8, classic, ic.jpeg2k_decode),
    ("JPEG 2000, 12-bit grey", 16, 512, 1, 12, classic, ic.jpeg2k_decode),
    ("PNG, RGB", 64, 256, 3, 8, ic.png_encode, ic.png_decode),
    ("PNG, RGB, thumbnails", 512, 32, 3, 8, ic.png_encode, ic.png_decode),
    ("JPEG, RGB", 64, 256, 3, 8, ic.jpeg8_encode, ic.jpeg8_decode),
    ("JPEG, RGB, thumbnails", 512, 32, 3, 8, ic.jpeg8_encode, ic.jpeg8_decode),
    ("TIFF, RGB, Deflate", 64, 256, 3, 8, deflated_tiff, ic.tiff_decode),
    ("TIFF, RGB, thumbnails", 512, 32, 3, 8, deflated_tiff, ic.tiff_decode),
    ("TIFF, 12-bit grey, uncompressed", 64, 512, 1, 12, ic.tiff_encode, ic.tiff_decode),
]


def with_jaxguard(sources):
    return jg.decode_batch(sources).groups[0].array.block_until_ready()


def with_pillow(files):
    images = [np.asarray(Image.open(io.BytesIO(file))) for file in files]
    return jnp.asarray(np.stack(images)).block_until_ready()


def with_pool(pool, decode, files):
    return jnp.asarray(np.stack(list(pool.map(decode, files)))).block_until_ready()


def peak_over_batch(sources):
    """NumPy's and Python's allocations. The codecs' own working memory is not seen."""
    tracemalloc.start()
    nbytes = with_jaxguard(sources).nbytes
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / nbytes


def bench_decoding(pool, folder):
    for title, count, size, channels, depth, encode, decode in CASES:
        files = [bytes(encode(photo(size, channels, depth))) for _ in range(count)]
        rivals = {"imagecodecs pool": functools.partial(with_pool, pool, decode, files)}
        if depth == 8:  # Pillow rescales 12-bit samples.
            rivals["Pillow loop"] = functools.partial(with_pillow, files)
        ours = np.asarray(with_jaxguard(files)).squeeze()
        for run in rivals.values():
            np.testing.assert_allclose(ours, run().astype(int), atol=1 if "lossy" in title else 0)
        seconds = interleaved(rivals | {"decode_batch": functools.partial(with_jaxguard, files)})
        print_ratios(f"{title}: {count} of {size} x {size}", seconds, "imagecodecs pool")
        if "Pillow loop" in seconds:
            print(f"  {seconds['Pillow loop'] / seconds['decode_batch']:.2f}x the Pillow loop")
        paths = [folder / str(i) for i in range(count)]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        peaks = peak_over_batch(files), peak_over_batch(paths)
        print("  peak memory {:.2f}x the batch from bytes, {:.2f}x from paths".format(*peaks))


def repeated(put, batch, calls):
    for _ in range(calls):
        result = put(batch)
    return jax.block_until_ready(result)


def bench_stage():
    def images(shape, dtype):
        return {"x": (RNG.random(shape) * 255).astype(dtype), "y": RNG.integers(0, 9, shape[0])}

    batches = {
        "32 x 16 float32, with labels": (images((32, 16), "f4"), 200),
        "32 x 16 float64, with labels": (images((32, 16), "f8"), 200),
        "100 leaves of 64 float32": ([RNG.random(64, "f4") for _ in range(100)], 20),
        "8 x 2048 int64 tokens": ({"tokens": RNG.integers(0, 50_000, (8, 2048))}, 200),
        "128 x 784 float32, with labels": (images((128, 784), "f4"), 50),
        "64 x 1024 float64": ({"x": RNG.random((64, 1024))}, 50),
        "64 x 2048 int64 tokens, 1 MB": ({"tokens": RNG.integers(0, 50_000, (64, 2048))}, 50),
        "128 x 2048 int64 tokens, 2 MB": ({"tokens": RNG.integers(0, 50_000, (128, 2048))}, 50),
        "64 x 2048 int64 labels, some -100": ({"y": RNG.integers(-100, 50_000, (64, 2048))}, 50),
        "256 x 224 x 224 x 3 uint8": (images((256, 224, 224, 3), "u1"), 1),
        "4096 x 2048 int64 tokens": ({"tokens": RNG.integers(0, 50_000, (4096, 2048))}, 1),
        "4096 x 2048 float64": (images((4096, 2048), "f8"), 1),
    }
    puts = {"tree.map(jnp.array)": functools.partial(jax.tree.map, jnp.array), "stage": jg.stage}
    for title, (batch, calls) in batches.items():
        jax.tree.map(np.testing.assert_array_equal, *(put(batch) for put in puts.values()))
        rivals = {
            name: functools.partial(repeated, put, batch, calls) for name, put in puts.items()
        }
        seconds = {name: total / calls for name, total in interleaved(rivals).items()}
        print_ratios(f"stage: {title}", seconds, "tree.map(jnp.array)")


if __name__ == "__main__":
    bench_stage()
    with ThreadPoolExecutor(usable_cores()) as pool, tempfile.TemporaryDirectory() as folder:
        bench_decoding(pool, Path(folder))
