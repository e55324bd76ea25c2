"""A run with everything that a checkpoint must restore. As a script: FOLDER EPOCHS STEP_OF_SIGTERM."""

import signal
import sys

import optax

from mstrain.callbacks import Callback, EarlyStopping, LambdaCallback
from tests.models import compiled, examples, mlp

X, Y = examples(22)


class StepCounter(Callback):
    count = 0

    def on_train_step_end(self, run):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def train(folder, epochs=3, *, extra=(), every=1, compile_options=(), **options):
    """Five steps an epoch. Returns the model, its history, and how many steps the whole run took."""
    settings = {
        "learning_rate": optax.cosine_decay_schedule(0.05, 500),
        "metrics": ["accuracy", "auc"],
        "accumulate": 2,
    }
    model, counter = compiled(mlp(dropout=0.3, norm=True), **settings | dict(compile_options)), StepCounter()
    history = model.fit(
        X,
        Y,
        epochs=epochs,
        callbacks=[counter, EarlyStopping(patience=1000), *extra],
        checkpoint=folder,
        checkpoint_every=every if folder else None,
        **{"batch_size": 4, "validation_split": 0.2, "verbose": False} | options,
    )
    return model, history, counter.count


def at_step(number, action):
    """A callback that acts before the step `number` of the run."""
    return LambdaCallback(on_train_step_begin=lambda run: run.epoch * 5 + run.step == number and action(run))


if __name__ == "__main__":
    folder, epochs, step = sys.argv[1:]
    train(folder, int(epochs), extra=[at_step(int(step), lambda run: signal.raise_signal(signal.SIGTERM))], every=None)
