"""Trains digits.ms on handwritten digits, exports it, and tests the export."""

import tempfile
from pathlib import Path

import digits

import mstrain
from mstrain.callbacks import LearningRateScheduler

x_train, x_test, y_train, y_test = digits.load()

model = mstrain.Model.load(digits.MODEL)
model.compile("adam", "cross_entropy", metrics=["accuracy"])
model.fit(x_train, y_train, epochs=12, callbacks=[LearningRateScheduler(lambda epoch: 0.005 * 0.8**epoch)])

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "trained.ms")
    model.export(path)
    predictions = mstrain.Model.load(path).predict(x_test).argmax(axis=1)

print(f"Test accuracy of the exported model: {(predictions == y_test).mean():.2%}")
