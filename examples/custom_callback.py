"""A callback of one's own: it averages the weights of the last epochs, and leaves the model with that average."""

import digits

import mstrain
from mstrain.callbacks import Callback


class AverageWeights(Callback):
    def __init__(self, first_epoch):
        self.first_epoch = first_epoch

    def on_train_begin(self, run):
        self.sums, self.count = {}, 0

    def on_train_epoch_end(self, run):
        if run.epoch >= self.first_epoch:
            self.sums = {name: self.sums.get(name, 0) + value for name, value in run.model.get_weights().items()}
            self.count += 1

    def on_train_end(self, run):
        run.model.set_weights({name: total / self.count for name, total in self.sums.items()})
        print(f"Averaged the weights of {self.count} epochs")

    # With these two, fit(checkpoint=...) resumes the average too.
    def state_dict(self):
        return {"sums": self.sums, "count": self.count}

    def load_state_dict(self, state):
        self.sums, self.count = state["sums"], state["count"]


x_train, x_test, y_train, y_test = digits.load()
model = mstrain.Model.load(digits.MODEL)
model.compile("adam", "cross_entropy", learning_rate=0.005, metrics=["accuracy"])
model.fit(x_train, y_train, epochs=8, callbacks=[AverageWeights(first_epoch=4)])
print(f"Test accuracy: {model.evaluate(x_test, y_test, verbose=False)['accuracy']:.2%}")
