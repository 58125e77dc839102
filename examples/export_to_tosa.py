"""Take a Flax classifier to TOSA: find what is in the way, export it, and validate the file.

    python examples/export_to_tosa.py

It needs Flax and jaxguard's `tosa` extra, and writes `classifier.tosa`.
"""

from pathlib import Path

import flax.linen as nn
import jax

import jaxguard as jg


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Conv(16, (3, 3), strides=2)(images))
        x = nn.Conv(16, (3, 3), feature_group_count=16)(x)
        x = nn.relu6(nn.BatchNorm(use_running_average=True)(x))
        return nn.Dense(10)(x.mean(axis=(1, 2)))


def main():
    model, images = Classifier(), jax.ShapeDtypeStruct((1, 32, 32, 3), "float32")
    variables = model.lazy_init(jax.random.key(0), images)

    # What a function closes over becomes constants of the graph.
    def probabilities(images):
        return nn.softmax(model.apply(variables, images))

    def ranking(images):
        return probabilities(images).argsort(descending=True)

    print(jg.check(ranking, images, target="tosa"), end="\n\n")

    # So the ranking is left to the application. This device has only the floating-point profile.
    file = Path("classifier.tosa")
    file.write_bytes(jg.tosa.export(probabilities, images, target="PRO-FP"))
    print(f"{file}: {file.stat().st_size:,} bytes, {jg.tosa.validate(file, 'PRO-FP')}")


if __name__ == "__main__":
    main()
