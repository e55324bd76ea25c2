"""The model and data that the example scripts share.

The data is E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits", as scikit-learn carries it.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

MODEL = Path(__file__).with_name("digits.ms")


def load():
    """1,347 training and 450 test images of 8 by 8 pixels: x_train, x_test, y_train, y_test."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    return train_test_split(images, digits.target, test_size=0.25, stratify=digits.target, random_state=0)
