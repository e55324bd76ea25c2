"""Rounds in processes of their own, which take minutes."""

import os
import re
import subprocess
import sys

from tests.extended.federated.nodes import EXAMPLES


def test_later_rounds_compile_nothing(tmp_path):
    code = """
import sys, jax.monitoring
from flwr.app import Array, ArrayRecord
from flwr.supercore.task_identity import TaskIdentity
from tests.extended.federated.nodes import *
TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
model, number = compiled(), int(sys.argv[1])
arrays = ArrayRecord({name: Array(values * number) for name, values in model.get_weights().items()})
client, message = federated.Client(model, X, Y), request(arrays, **{"server-round": number, "lr": 0.01 / number})
assert not client.train(message, context()).has_error() and not client.evaluate(message, context()).has_error()
print(sum("backend_compile" in name for name in events))
"""
    options = {"cwd": EXAMPLES.parent, "env": os.environ | {"MSTRAIN_CACHE_DIR": str(tmp_path)}}
    first, second = (int(subprocess.check_output([sys.executable, "-c", code, number], **options)) for number in "12")
    assert first > 0 and second == 0


def test_three_real_nodes_beat_each_alone_though_one_is_killed():
    command = [sys.executable, EXAMPLES / "federated" / "run.py", "--rounds", "4", "--kill", "4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    together, *apart = map(float, re.findall(r"([\d.]+)% on the joint", done.stdout))
    assert "Killed node 0" in done.stdout and "Received 2 results" in done.stderr
    assert len(apart) == 3 and together > max(apart) + 10
