"""Starts a Flower SuperLink and three SuperNodes on loopback, and trains on digits of which each node has a few."""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import digits  # noqa: E402
from app import load_model  # noqa: E402

CLASSES = [(0, 1, 2), (3, 4, 5), (6, 7, 8, 9)]
LOOPBACK = "127.0.0.1"


class Processes(contextlib.ExitStack):
    """Flower's programs, with their files and logs in one folder. They and their children end with the block."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def start(self, name, *command, log=True):
        environment = os.environ | {
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", ""),
            "FLWR_HOME": str(self.folder / name),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "no_proxy": LOOPBACK,
        }
        output = self.enter_context((self.folder / f"{name}.log").open("wb")) if log else sys.stderr
        process = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=output, stderr=output, start_new_session=True
        )
        self.callback(kill, process)
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def wait_for(self, name, process, text, count=1, seconds=600):
        deadline = time.monotonic() + seconds
        while self.log(name).count(text) < count:
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{name} did not reach {text!r}:\n{self.log(name)}")
            time.sleep(0.1)


def kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def settings(values):
    return " ".join(f"{name}={json.dumps(value, default=str)}" for name, value in values.items())


def federate(folder, arguments):
    """Run the federation on the node files in `folder`, and return the path of its model."""
    port, out = free_port(), folder / "federated.ms"
    with Processes(folder) as processes:
        options = ["--insecure", "--host", LOOPBACK, "--port"]
        link = processes.start("link", "flower-superlink", *options, port, "--disable-runtime-dependency-installation")
        processes.wait_for("link", link, "Uvicorn running")
        nodes = []
        for number in range(len(CLASSES)):
            config = settings(
                {"model": digits.MODEL, **{part: folder / f"{part}{number}.npz" for part in ("train", "test")}}
            )
            command = [
                "flower-supernode",
                *options,
                free_port(),
                "--superlink",
                f"{LOOPBACK}:{port}",
                "--node-config",
                config,
            ]
            nodes.append(processes.start(f"node{number}", *command))
        for number, node in enumerate(nodes):
            processes.wait_for(f"node{number}", node, "SuperNode ID")

        (folder / "run").mkdir()
        (folder / "run" / "config.toml").write_text(
            f'[superlink.demo]\naddress = "{LOOPBACK}:{port}"\ninsecure = true\n'
        )
        config = {"rounds": arguments.rounds, "round-timeout": arguments.timeout, "model": digits.MODEL, "out": out}
        run = processes.start(
            "run", "flwr", "run", HERE, "demo", "--stream", "--run-config", settings(config), log=False
        )
        if arguments.kill:
            processes.wait_for("node0", run, "Receiving: train message", count=arguments.kill)
            kill(nodes[0])
            print(f"Killed node 0 in round {arguments.kill}", flush=True)
        if run.wait() or not out.exists():
            sys.exit(f"The run failed. The log of node 1:\n{processes.log('node1')}")
    return out


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kill", type=int, metavar="ROUND", help="kill a node once it has this round's weights")
    parser.add_argument("--timeout", type=int, default=60, help="seconds that a round waits for its replies")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    x_train, x_test, y_train, y_test = digits.load()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, classes in enumerate(CLASSES):
            for part, x, y in (("train", x_train, y_train), ("test", x_test, y_test)):
                np.savez(folder / f"{part}{number}.npz", x=x[np.isin(y, classes)], y=y[np.isin(y, classes)])
        models = {"Federated": load_model(federate(folder, arguments))}
        for number, classes in enumerate(CLASSES):
            own = np.isin(y_train, classes)
            models[f"Node {number} alone"] = alone = load_model(digits.MODEL)
            alone.fit(x_train[own], y_train[own], epochs=arguments.rounds, verbose=False)
        for title, model in models.items():
            print(f"{title}: {model.evaluate(x_test, y_test, verbose=False)['accuracy']:.1%} on the joint test set")


if __name__ == "__main__":
    main()
