"""Two real ranks on loopback. Importing this makes one forkserver import the slow libraries for them all."""

import multiprocessing
import os
import sys
from datetime import timedelta

import torch
from torch import distributed

multiprocessing.set_forkserver_preload(["arraystore.torch", "scipy.sparse", "pytest", "accelerate"])


def on_two_ranks(function, *arguments):
    torch.multiprocessing.start_processes(_run, (function, *arguments), 2, start_method="forkserver")


def _run(rank, function, *arguments):
    function(rank, *arguments)
    distributed.barrier()
    distributed.destroy_process_group()


def join_group(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group(
        "gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )


def gathered(value):
    distributed.all_gather_object(values := [None, None], value)
    return values


def workers(count, **options):
    return {"num_workers": count, "multiprocessing_context": "fork" if count else None} | options
