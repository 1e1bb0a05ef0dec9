"""How many processes of one training job share this machine. Nothing here imports PyTorch or MPI."""

import os
import re
import sys
import threading
from glob import glob
from types import ModuleType

from arraystore.runtime.callers import callers

_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",  # torchrun and Accelerate
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH2
    "MVP_COMM_WORLD_LOCAL_SIZE",  # MVAPICH 3
)
_SLURM_TASKS = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # ids from here on are the batch script, the interactive shell and the like


def distributed() -> ModuleType | None:
    """`torch.distributed`, once its default process group has begun."""
    module = sys.modules.get("torch.distributed")
    begun = getattr(module, "is_initialized", None)  # absent during its import, and in some builds
    return module if begun and begun() else None


def loader_workers() -> int:
    """In a worker of a PyTorch DataLoader, how many it has. Otherwise 0."""
    info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return worker.num_workers if info and (worker := info()) else 0


def rank_process() -> int:
    """The id of this process or, in a DataLoader's worker, of the process that it works for."""
    return os.getppid() if loader_workers() else os.getpid()


def local_ranks() -> int:
    """The most that any launcher reports, since one often runs under another, as torchrun does under srun."""
    return max(*map(_number, _LOCAL_SIZES), _slurm_tasks(), _torch_ranks(), 1)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0


def _slurm_tasks() -> int:
    """A batch script is one process, although it is given the task counts of its whole job."""
    in_step = "SLURM_STEP_ID" in os.environ and _number("SLURM_STEP_ID") < _SLURM_SPECIAL_STEPS
    if "SLURM_JOB_ID" in os.environ and not in_step:
        return 0
    text = next(filter(None, map(os.environ.get, _SLURM_TASKS)), "")
    # "2(x3),1" is two tasks on each of three nodes, and one on the fourth.
    runs = [(int(tasks), int(nodes or 1)) for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text)]
    node = _number("SLURM_NODEID")
    for tasks, nodes in runs if "SLURM_NODEID" in os.environ else ():
        if (node := node - nodes) < 0:
            return tasks
    return max((tasks for tasks, _ in runs), default=0)


def _torch_ranks() -> int:
    """`torch.multiprocessing` sets no variable, and a process group does not say which ranks are local."""
    main = threading.main_thread().ident
    frames = {frame.f_code.co_name: frame for frame in callers("torch.multiprocessing.spawn", thread=main)}
    spawned = "_wrap" in frames  # the function that each of its processes runs
    if spawned and "start_processes" in frames:
        return frames["start_processes"].f_locals.get("nprocs", 0)
    # torchrun's count beats the guesses below. Without it, Accelerate sets LOCAL_WORLD_SIZE to a guess of 1.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return 0
    if group := distributed():
        world = group.get_world_size()
        one_machine = os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
        return world if one_machine else min(_siblings() or world, world)
    return (_siblings() or _number("WORLD_SIZE")) if spawned else 0


def _siblings() -> int:
    """This rank, and the others that its parent started with the same command but for numbers. 0 if unknown."""
    own = rank_process()
    status = system_text(f"/proc/{own}/stat").rpartition(")")[2].split()
    if not status:
        return 0
    threads = glob(f"/proc/{int(status[1])}/task/*/children")
    children = [int(child) for file in threads for child in system_text(file).split()]
    return list(map(_command, children)).count(_command(own))


def _command(process: int) -> str:
    return re.sub(r"\d+", "", system_text(f"/proc/{process}/cmdline"))


def system_text(path: str) -> str:
    """A file under /proc or /sys. It is empty if the system lacks it, or its process has ended."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
