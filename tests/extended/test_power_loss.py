import itertools
import multiprocessing
import os
import time

import numpy as np

from mstrain.callbacks import LambdaCallback
from tests.session.fitting.resumable import train
from tests.session.fitting.test_checkpoints import assert_same_run

KILLS = int(os.environ.get("MSTRAIN_KILLS", "20"))
EPOCHS = 2 * KILLS


def train_until_killed(folder, parent, steps):
    """Tell the parent when `steps` are done. The run spends most of its time saving."""
    done = itertools.count(1)

    def step_end(run):
        count = next(done)
        if count == steps:
            parent.send(None)
        # On a busy machine, the run could otherwise finish before the kill comes.
        if count == steps + 2:
            parent.recv()

    train(folder, EPOCHS, extra=[LambdaCallback(on_train_step_end=step_end)])


def test_a_run_that_is_killed_at_random_moments_ends_as_if_it_had_not_been(tmp_path):
    expected, rng = train(None, EPOCHS), np.random.default_rng(0)
    # Each process is forked from a server that has done the imports, but has not started JAX.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for _ in range(KILLS):
        ours, theirs = context.Pipe()
        process = context.Process(target=train_until_killed, args=(tmp_path, theirs, int(rng.integers(1, 8))))
        process.start()
        theirs.close()
        ours.recv()
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        process.join()
        ours.close()
    assert list(tmp_path.glob("checkpoint-*.npz"))
    assert_same_run(train(tmp_path, EPOCHS, every=None), expected)
