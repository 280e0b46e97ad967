"""Runs jobs in several real processes over gloo, on loopback."""

import importlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
# `make test` installs DeepSpeed and bitsandbytes here, so that other tests run without them.
ENGINES = Path(sys.prefix, "engines")


def engines_environment():
    return {
        "PYTHONPATH": os.pathsep.join([str(ENGINES), os.environ.get("PYTHONPATH", "")]),
        "PATH": os.pathsep.join([str(ENGINES / "bin"), os.environ["PATH"]]),
        "DS_ACCELERATOR": "cpu",
    }


def launch(module, folder, size, environment=None):
    """Call `module.jobs(folder, rank)` in `size` processes, and return what each printed."""
    # Left to itself, the first rank would serve the rendezvous on every interface.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
    shared = {
        **os.environ,
        **(environment or {}),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    logs = [folder / f"rank{rank}.log" for rank in range(size)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-m", __name__, module, folder],
                        cwd=ROOT,
                        env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                        stdout=output,
                        stderr=output,
                    )
                )
        codes = [rank.wait(timeout=600) for rank in ranks]
        assert not any(codes), "\n".join(log.read_text()[-3000:] for log in logs)
    finally:
        for rank in ranks:
            rank.kill()
        del store
    return [log.read_text() for log in logs]


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    importlib.import_module(sys.argv[1]).jobs(Path(sys.argv[2]), torch.distributed.get_rank())
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
