"""Crashing a scenario, and failing it, at each of its steps on the simulator."""

import errno
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import TypeVar

from arraystore import StorageError
from tools.prove.disk import Disk, Loss
from tools.prove.mounting import mounted
from tools.prove.oracle import Acknowledged, inspect, read, recover
from tools.prove.scenarios import VACUUM, Scenario, User
from tools.prove.simulator import Simulator

T = TypeVar("T")

_RANDOM_LOSSES = 3  # at each step, beside the systematic ones
_RECOVERIES = 5  # unless thorough, one in so many accidents goes on to a retry and a vacuum
_LOOKS = 16  # that are failed in each scenario, out of up to a few hundred
_CAPACITIES = 4


class Failure(Exception):
    """A promise was broken. The message says when, and the cause says how."""


@contextmanager
def during(accident: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
        raise Failure(f"{accident}: {cause}") from error


@dataclass(frozen=True)
class Moment:
    """The disk just before a step, or just after a call has returned."""

    when: str
    disk: Disk
    known: Acknowledged
    amid_writes: bool = False  # the steps before and after are both writes


@dataclass(frozen=True)
class _Fault:
    when: str
    code: int
    at_one_step: bool
    arm: Callable[[Simulator], None]


@dataclass(frozen=True)
class Sweep:
    """Each method checks one kind of accident, and returns how many it checked.

    With a `limit`, it checks only that many, chosen by the seed. Unless it is `thorough`, it saves time amid
    a run of writes: only the latest is lost on its own there, and each of them is once the run has ended.
    """

    scenario: Scenario
    folder: Path
    seed: int = 0
    limit: int | None = None
    thorough: bool = False
    skips_sync: Callable[[str], object] | None = None

    def crashes(self) -> int:
        """Power losses at each moment. Disks that end up the same count once."""
        rng, states = random.Random(self.seed), {}
        accidents: list[tuple[Moment, Loss]] = []
        for moment in self.moments:
            disk = moment.disk
            losses = [*disk.broad_losses(), *disk.single_losses(1 if self._is_spared(moment) else None)]
            losses += [disk.random_loss(rng) for _ in range(_RANDOM_LOSSES)]
            accidents += [(moment, loss) for loss in dict.fromkeys(losses)]
        for moment, loss in self._some(accidents):
            left = moment.disk.after(loss)
            # Of equal disks the latest stays, as the most has been promised by then.
            states[left.fingerprint()] = Moment(f"{loss} {moment.when}", left, moment.known)
        for position, state in enumerate(states.values()):
            with during(state.when), self.running(state.disk) as machine:
                found = self._inspect(state.known)
                if self._recovers(position):
                    recover(User(self.path), self.scenario, found, machine)
        return len(states)

    def double_crashes(self) -> int:
        """A kill at each moment. Then another process reads, vacuums or retries, and the power fails."""
        count = 0
        for moment in self._some([moment for moment in self.moments if not self._is_spared(moment)]):
            with during(f"a kill {moment.when}"), self.running(moment.disk.copy()) as machine:
                seen = self._inspect(moment.known)
                # A commit that was seen must stay. A tag need not, until it is acknowledged.
                same_tags = (
                    self.scenario.models[seen.calls].tags == self.scenario.models[moment.known.calls].tags
                )
                stays = Acknowledged(seen.calls if same_tags else moment.known.calls, seen.version)
                count += self._lose_power("a read", machine.disk, self.scenario, stays)
                if self.scenario.setup:
                    with self.running(machine.disk.copy()) as other:
                        user = User(self.path)
                        VACUUM.run(user)
                        user.close()
                        count += self._lose_power(
                            "a vacuum", other.disk, replace(self.scenario, vacuumed=True), stays
                        )
                recover(User(self.path), self.scenario, seen, machine)
        return count

    def errors(self) -> int:
        """EIO and ENOSPC, once and lasting, at each step; a disk that fills; and EIO at some looks."""
        clean, rng = self._clean_run[0], random.Random(self.seed)
        faults: list[_Fault] = []
        for (step, (call, path)), code, lasting in product(
            enumerate(clean.log), (errno.EIO, errno.ENOSPC), (False, True)
        ):
            when = f"{'lasting' if lasting else 'one'} {errno.errorcode[code]} at step {step} ({call} {path})"
            arm = partial(Simulator.fail_at, step=step, code=code, lasting=lasting)
            faults.append(_Fault(when, code, not lasting, arm))
        for look in rng.sample(
            range(clean.looks), clean.looks if self.thorough else min(_LOOKS, clean.looks)
        ):
            faults.append(
                _Fault(f"EIO at look {look}", errno.EIO, False, partial(Simulator.fail_look, look=look))
            )
        used = self._start.used_bytes()
        most = max(moment.disk.used_bytes() for moment in self.moments) - used
        for room in {rng.randrange(most) for _ in range(_CAPACITIES if most else 0)}:
            faults.append(
                _Fault(f"room for {room} bytes", errno.ENOSPC, False, partial(_limit, capacity=used + room))
            )
        chosen = self._some(faults)
        for position, fault in enumerate(chosen):
            with during(fault.when), self.running(self._start.copy()) as machine:
                self._fail(machine, fault, rng, self._recovers(position))
        return len(chosen)

    @property
    def path(self) -> Path:
        return self.folder / "x.arr"

    @cached_property
    def _start(self) -> Disk:
        """The disk after the setup, all of it durable."""
        machine, user = Simulator(locks=self.scenario.locks, local=self.scenario.local), User(self.path)
        machine.make_folder("")
        with mounted(machine, self.folder):
            for call in self.scenario.setup:
                call.run(user)
            user.close()
        return machine.disk.after(machine.disk.no_loss())

    @cached_property
    def _clean_run(self) -> tuple[Simulator, list[Moment]]:
        disks, moments, user, known = [], [], User(self.path), Acknowledged()
        with self.running(self._start.copy()) as machine:
            machine.watch = lambda: disks.append((machine.disk.copy(), len(machine.log)))
            for call in self.scenario.calls:
                call.run(user)
                for disk, step in disks:
                    amid = step > 0 and machine.log[step - 1][0] == machine.log[step][0] == "write"
                    when = f"before step {step} ({' '.join(machine.log[step])})"
                    moments.append(Moment(when, disk, known, amid))
                disks.clear()
                known = Acknowledged(known.calls + 1, user.version)
                moments.append(Moment(f"after call {known.calls}", machine.disk.copy(), known))
            user.close()
        return machine, moments

    @property
    def moments(self) -> list[Moment]:
        return self._clean_run[1]

    def _is_spared(self, moment: Moment) -> bool:
        return moment.amid_writes and not self.thorough

    def _recovers(self, position: int) -> bool:
        return self.thorough or (position + self.seed) % _RECOVERIES == 0

    def _some(self, cases: list[T]) -> list[T]:
        if self.limit is None or self.limit >= len(cases):
            return cases
        return [cases[at] for at in sorted(random.Random(self.seed).sample(range(len(cases)), self.limit))]

    @contextmanager
    def running(self, disk: Disk) -> Iterator[Simulator]:
        machine = Simulator(locks=self.scenario.locks, local=self.scenario.local)
        machine.disk, machine.skips_sync = disk, self.skips_sync
        with mounted(machine, self.folder):
            yield machine

    def _inspect(self, known: Acknowledged) -> Acknowledged:
        return inspect(self.path, self.scenario, known)

    def _lose_power(self, after: str, disk: Disk, scenario: Scenario, known: Acknowledged) -> int:
        states = {(left := disk.after(loss)).fingerprint(): (loss, left) for loss in disk.broad_losses()}
        for loss, left in states.values():
            with during(f"{after}, and {loss}"), self.running(left):
                inspect(self.path, scenario, known)
        return len(states)

    def _fail(self, machine: Simulator, fault: _Fault, rng: random.Random, recovers: bool) -> None:
        scenario, user, known = self.scenario, User(self.path), Acknowledged()
        message = ""
        fault.arm(machine)
        for call in scenario.calls:
            try:
                call.run(user)
            except StorageError as error:
                assert error.errno == fault.code, f"the error became {error!r}"
                message = str(error)
                break
            known = Acknowledged(known.calls + 1, user.version)
        machine.heal()
        if message and fault.at_one_step and not scenario.setup:  # a new store is whole, or is not there
            inspect(self.path, replace(scenario, staged=True), known)
        loss = machine.disk.random_loss(rng)
        with during(str(loss)), self.running(machine.disk.after(loss)):
            self._inspect(known)
        if user.is_open:
            assert read(user.store) in [
                model.head for model in scenario.models[known.calls : known.calls + 2]
            ]
        if recovers:
            found = self._inspect(known)
            if "cannot sync" in message:  # any other error leaves the handle usable
                user.close()
            recover(user, scenario, found, machine)


def _limit(machine: Simulator, capacity: int) -> None:
    machine.capacity = capacity
