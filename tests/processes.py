"""Start the ranks of a test as real processes, over gloo on loopback."""

import multiprocessing
import os
import runpy
import socket
import sys

import torch

# Each process is forked from a server that has done the slow imports, and nothing else.
FORKING = multiprocessing.get_context("forkserver")
FORKING.set_forkserver_preload(["torch._dynamo", "lightning", "transformers.trainer"])


def run_rank(worker, arguments, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.seed()  # or all ranks would inherit one state
    sys.argv[1:] = arguments
    runpy.run_module(worker, run_name="__main__", alter_sys=True)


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
            environment = {**os.environ, **shared, "LOCAL_RANK": str(rank), "RANK": str(rank)}
            arguments = worker, [str(folder), stage], environment, log
            process = FORKING.Process(target=run_rank, args=arguments)
            process.start()
            processes.append(process)
        for process, log in zip(processes, logs, strict=True):
            process.join(240)
            assert process.exitcode in expected, log.read_text()[-3000:]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{stage}_{rank}.pt") for rank in range(world)]
