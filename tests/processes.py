"""Start the ranks of a test as real processes, over gloo on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch


def launch(folder, stage, world, expected, worker="tests.worker"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(world)}
    shared |= {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    logs = [folder / f"{stage}_{rank}.log" for rank in range(world)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, "-m", worker, str(folder), stage]
                environment = {**os.environ, **shared, "LOCAL_RANK": str(rank), "RANK": str(rank)}
                root = Path(__file__).parents[1]
                processes.append(
                    subprocess.Popen(command, cwd=root, env=environment, stdout=file, stderr=file)
                )
        for process, log in zip(processes, logs, strict=True):
            assert process.wait(240) in expected, log.read_text()[-3000:]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{stage}_{rank}.pt") for rank in range(world)]
