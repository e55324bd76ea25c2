import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tests.session.fitting.resumable import train
from tests.session.fitting.test_checkpoints import assert_same_run

KILLS = int(os.environ.get("MSTRAIN_KILLS", "200"))
EPOCHS = 4 * KILLS


def test_a_run_that_is_killed_at_random_moments_ends_as_if_it_had_not_been(tmp_path):
    command, rng = (
        [sys.executable, "-m", "tests.session.fitting.resumable", tmp_path, str(EPOCHS)],
        np.random.default_rng(0),
    )
    for _ in range(KILLS):
        with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as process:
            # The run prints a line at each step, and spends most of its time saving.
            for _ in range(rng.integers(1, 8)):
                assert process.stdout.readline()
            time.sleep(rng.uniform(0, 0.01))
            process.kill()
    assert_same_run(train(tmp_path, EPOCHS, every=None), train(None, EPOCHS))
