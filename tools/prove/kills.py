"""Real `kill -9`s, on a real disk, at random moments within a scenario's calls.

Each child is forked from this process, which has already run the scenario, so it spends no time on imports.
It acknowledges each call through a pipe.
"""

import errno
import os
import random
import shutil
import signal
import struct
import time
import traceback
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest import mock

from arraystore.storage.disk import mounts
from tools.prove.oracle import Acknowledged, inspect, recover
from tools.prove.scenarios import Call, Scenario, User
from tools.prove.sweeps import during

_MESSAGE = struct.Struct("qq")  # short enough for a pipe to carry it whole


def kills(scenario: Scenario, folder: Path, count: int, seed: int = 0) -> int:
    """Check the store after `count` kills. One that comes after the last acknowledgement does not count."""
    template, place = folder / "template", folder / "killed"
    path, rng = place / "x.arr", random.Random(seed)

    def reset() -> None:
        shutil.rmtree(place, ignore_errors=True)
        shutil.copytree(template, place)

    with _mount_of(scenario):
        template.mkdir()
        _run(scenario.setup, template / path.name)
        reset()
        started = time.monotonic()
        _run(scenario.calls, path)
        longest = 2 * (time.monotonic() - started)  # a fresh child is slower
        landed = 0
        while landed < count:
            reset()
            delay = rng.uniform(0, longest)
            with during(f"a kill after {delay * 1000:.2f} ms"):
                known = _kill(scenario, path, delay)
                if known.calls == len(scenario.calls):
                    longest = delay
                    continue
                recover(User(path), scenario, inspect(path, scenario, known))
            landed += 1
            longest *= 1.1  # so that the end stays within reach
    shutil.rmtree(template)
    shutil.rmtree(place)
    return landed


def _run(calls: list[Call], path: Path, pipe: int | None = None) -> None:
    user = User(path)
    for number, call in enumerate(calls, 1):
        call.run(user)
        if pipe is not None:
            os.write(pipe, _MESSAGE.pack(number, user.version))
    user.close()


def _kill(scenario: Scenario, path: Path, delay: float) -> Acknowledged:
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.write(writing, _MESSAGE.pack(0, 0))
            _run(scenario.calls, path, writing)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        try:
            messages = pipe.read(_MESSAGE.size)
            time.sleep(delay)
        finally:
            os.kill(child, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        messages += pipe.read()
    assert status in (0, -signal.SIGKILL), f"the child ended with status {status}"
    return Acknowledged(*_MESSAGE.unpack(messages[-_MESSAGE.size :]))


def _mount_of(scenario: Scenario) -> AbstractContextManager[object]:
    if not scenario.locks:
        return mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, os.strerror(errno.ENOLCK)))
    return nullcontext() if scenario.local else mock.patch.object(mounts, "file_system", return_value=None)
