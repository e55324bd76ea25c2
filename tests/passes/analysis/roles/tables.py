"""Fixed tables of the kinds that published models hold."""

import numpy as np


def positions(length, width, interleaved=True):
    angles = np.arange(length)[:, None] * 1e4 ** -(np.arange(0, width, 2) / width)
    return np.stack([np.sin(angles), np.cos(angles)], 2 if interleaved else 1).reshape(length, width)


def fourier_basis(size):
    basis = np.fft.rfft(np.eye(size)).T * np.hanning(size + 1)[:-1]
    return np.concatenate([basis.real, basis.imag])


def cosine_basis(inputs, outputs):
    return np.cos(np.pi / inputs * (np.arange(inputs)[:, None] + 0.5) * np.arange(outputs)) * (2 / inputs) ** 0.5


def triangles(bins, filters):
    return np.maximum(1 - np.abs(np.arange(bins)[:, None] - np.linspace(3, bins - 4, filters)) / 6.3, 0)


def alibi(heads, length):
    distances = np.abs(np.arange(length)[:, None] - np.arange(length))
    return -(0.7 ** np.arange(1, heads + 1))[:, None, None] * distances
