"""Take a pretrained ResNet-18 from floats to an int8 file that Arm's Vela compiles for an NPU.

    python examples/resnet18_to_npu.py PHOTO [PHOTO ...]

Every other photograph calibrates the quantization. On crops of the rest, the file is held against
the float model. It needs jaxguard's `tosa` extra, Flax, qwix, Pillow, safetensors, huggingface_hub
and ethos-u-vela. It downloads 47 MB of weights, and writes `resnet18.tosa` and Vela's files.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import qwix
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

import jaxguard as jg

SIZE = 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class ResNet18(nn.Module):
    """Each batch norm is part of the convolution before it."""

    widths: tuple = (64, 128, 256, 512)
    classes: int = 1000

    @nn.compact
    def __call__(self, x):
        def conv(name, x, width, size, stride=1):
            return nn.Conv(width, (size, size), stride, padding=size // 2, name=name)(x)

        x = nn.relu(conv("conv1", x, self.widths[0], 7, stride=2))
        x = nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        for stage, width in enumerate(self.widths, start=1):
            for block in range(2):
                name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
                y = nn.relu(conv(f"{name}.conv1", x, width, 3, stride))
                y = conv(f"{name}.conv2", y, width, 3)
                if stride > 1:
                    x = conv(f"{name}.downsample.0", x, width, 1, stride)
                x = nn.relu(x + y)
        return nn.Dense(self.classes, name="fc")(jnp.mean(x, axis=(1, 2)))


def pretrained_parameters():
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    params = {"fc": {"kernel": stored["fc.weight"].T, "bias": stored["fc.bias"]}}
    for key, kernel in stored.items():
        if kernel.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            gain = stored[f"{norm}.weight"] / np.sqrt(stored[f"{norm}.running_var"] + 1e-5)
            bias = stored[f"{norm}.bias"] - gain * stored[f"{norm}.running_mean"]
            params[name] = {"kernel": kernel.transpose(2, 3, 1, 0) * gain, "bias": bias}
    return jax.tree.map(jnp.asarray, params)


def crops(files, count):
    """`count` squares of each photograph, as batches of one `uint8` image."""
    random = np.random.default_rng(0)
    for file in files:
        photo = Image.open(file).convert("RGB")
        for _ in range(count):
            side = min(photo.size) * random.uniform(0.6, 1)
            left, top = (random.uniform(0, length - side) for length in photo.size)
            box = (left, top, left + side, top + side)
            yield np.asarray(photo.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box))[None]


def normalized(pixels):
    return (pixels.astype(np.float32) / 255 - MEAN) / DEVIATION


def quantized(model, params, images):
    """The model with qwix's static int8 quantization, calibrated on `images`."""
    rules = [qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")]
    calibrating = qwix.quantize_model(model, qwix.OdmlQatProvider(rules))

    @jax.jit
    def observe(params, stats, pixels):
        variables = {"params": params, **stats}
        return calibrating.apply(variables, normalized(pixels), mutable="quant_stats")[1]

    # The ranges start from nothing, and are averaged over the images.
    stats = jax.tree.map(jnp.zeros_like, jax.eval_shape(observe, params, {}, images[0]))
    for pixels in images:
        stats = observe(params, stats, pixels)
    provider = qwix.OdmlConversionProvider(rules, params, stats["quant_stats"])
    converted = qwix.quantize_model(model, provider)
    return lambda pixels: converted.apply({"params": params}, normalized(pixels))


def print_agreement(title, logits, expected):
    best, ranking = expected.argmax(1), np.argsort(-logits, axis=1, kind="stable")
    same, in_five = (np.any(ranking[:, :k] == best[:, None], 1).sum() for k in (1, 5))
    correlation = np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(logits, expected, strict=True)])
    print(
        f"{title}: the same class for {same} of {len(best)} crops, among the first five for"
        f" {in_five}, and logits that correlate by {correlation:.4f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--crops", type=int, default=8, help="for each photograph")
    parser.add_argument("--accelerator", default="ethos-u55-128")
    options = parser.parse_args()
    if len(options.photos) < 2:
        parser.error("give at least two photographs: one to calibrate, and one to compare")
    calibration = list(crops(options.photos[::2], options.crops))
    unseen = list(crops(options.photos[1::2], options.crops))

    model, params = ResNet18(), pretrained_parameters()
    in_int8 = quantized(model, params, calibration)
    exported = jg.tosa.export_quantized(in_int8, unseen[0])
    file = Path("resnet18.tosa")
    file.write_bytes(exported.data)
    print(f"{file}: {len(exported.data):,} bytes\n{exported.inputs[0]}\n{exported.outputs[0]}")

    in_floats = jax.jit(lambda pixels: model.apply({"params": params}, normalized(pixels)))
    expected = np.concatenate(list(map(in_floats, unseen)))
    codes = np.concatenate([exported.simulate(pixels)[0] for pixels in unseen])
    print_agreement("the file", exported.outputs[0].dequantize(codes), expected)
    print_agreement("qwix's model", np.concatenate(list(map(jax.jit(in_int8), unseen))), expected)

    vela = [sys.executable, "-m", "ethosu.vela", file, "--output-dir", "."]
    subprocess.run([*vela, "--accelerator-config", options.accelerator], check=True)


if __name__ == "__main__":
    main()
