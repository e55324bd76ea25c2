"""A metric of one's own: the accuracy on the class that the model knows least well."""

import digits
import numpy as np

import mstrain
from mstrain.metrics import Metric


class WorstClassAccuracy(Metric):
    def __init__(self, classes):
        self.classes = classes
        self.clear()

    def clear(self):
        self.right, self.seen = np.zeros(self.classes), np.zeros(self.classes)

    def update(self, y_pred, y):
        self.right += np.bincount(y, weights=y_pred.argmax(axis=1) == y, minlength=self.classes)
        self.seen += np.bincount(y, minlength=self.classes)

    def eval(self):
        present = self.seen > 0
        return (self.right[present] / self.seen[present]).min(initial=1)


x_train, x_test, y_train, y_test = digits.load()
model = mstrain.Model.load(digits.MODEL)
model.compile("adam", "cross_entropy", learning_rate=0.005, metrics=["accuracy", WorstClassAccuracy(10)])
history = model.fit(x_train, y_train, epochs=5, validation_data=(x_test, y_test))
print(f"Test accuracy on the worst class: {history['val_worst_class_accuracy'][-1]:.2%}")
