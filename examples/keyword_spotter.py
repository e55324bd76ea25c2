"""An untrained keyword spotter, from one second of sound at 16 kHz to a score for each word.

Run it to write the model for the command line: `python examples/keyword_spotter.py spotter.onnx 8`, for 8 words.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import mstrain

RATE, FRAME, HOP, BANDS, WIDTH = 16000, 256, 160, 32, 64
LAYERS = ("conv1", "conv2", "conv3")


def fourier_filters():
    """The real and imaginary parts of a windowed Fourier transform, as a convolution's filters."""
    basis = np.fft.rfft(np.diag(np.hanning(FRAME))).T[1:]
    return np.concatenate([basis.real, basis.imag])[:, None].astype(np.float32)


def mel_filters():
    """Triangles over the frequencies, evenly spaced in mels."""
    edges = np.geomspace(700 + 60, 700 + RATE / 2, BANDS + 2) - 700
    frequencies = np.fft.rfftfreq(FRAME, 1 / RATE)[1:]
    triangles = [np.interp(frequencies, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)]
    return np.array(triangles, np.float32)[..., None]


def apply(weights, sound):
    """Logits for samples [N, 16000]. The spectrogram is part of the model, so an app needs no code for it."""
    real, imaginary = jnp.split(jax.lax.conv(sound[:, None], fourier_filters(), (HOP,), "VALID"), 2, axis=1)
    x = jnp.log(jax.lax.conv(real**2 + imaginary**2, mel_filters(), (1,), "VALID") + 1e-3)
    for name in LAYERS:
        x = jax.lax.conv(jax.nn.standardize(x, axis=(1, 2)), weights[f"{name}.weight"], (2,), "SAME")
        x = jax.nn.relu(x + weights[f"{name}.bias"][None, :, None])
    return x.max(axis=2) @ weights["dense.weight"] + weights["dense.bias"]


def build(words):
    rng = np.random.default_rng(0)
    weights = {"dense.weight": rng.normal(0, 0.01, (WIDTH, words)), "dense.bias": np.zeros(words)}
    for name, inputs in zip(LAYERS, (BANDS, WIDTH, WIDTH)):
        weights[f"{name}.weight"] = rng.normal(0, (5 * inputs) ** -0.5, (WIDTH, inputs, 5))
        weights[f"{name}.bias"] = np.zeros(WIDTH)
    return mstrain.Model.from_jax(apply, weights, np.zeros((2, RATE), np.float32))


if __name__ == "__main__":
    build(int(sys.argv[2])).export(sys.argv[1])
