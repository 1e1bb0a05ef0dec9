"""A `distributed.Client` as the operators' cluster.

Invariants:
1. A task is tied to one worker, since Dask would otherwise move it away from the pool that holds its tiles.
   Dask waits for ever for a tied task's worker, so noticing a loss and trying again are done here.
2. Large arguments and all results pass between client and worker directly, not through the scheduler.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from pickle import Pickler
from typing import Generic, TypeVar
from uuid import uuid4

import cloudpickle  # type: ignore
from distributed import Client, KilledWorker
from distributed import Future as DaskFuture
from distributed.comm import get_address_host

from arraystore.integrations.dask.worker import as_worker, process
from arraystore.runtime.cluster import Frames
from arraystore.runtime.errors import Error, InvalidError, StorageError, UnsupportedError

T = TypeVar("T")

_ATTEMPTS = 4
_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 30  # for a cluster to have any worker
_INLINE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Sealed(Generic[T]):
    """Dask would look through lists and tuples for tasks, and serialize their items one by one."""

    value: T


class _LostError(Exception):
    """The worker left before its result arrived."""


class DaskCluster:
    def __init__(self, client: Client) -> None:
        if not isinstance(client, Client):
            raise UnsupportedError(f"client must be a dask.distributed.Client, not {type(client).__name__}")
        if client.asynchronous:
            raise UnsupportedError(
                "operators wait for their results, so they cannot use an asynchronous client"
            )
        self._client = client
        self._workers: list[str] = []

    def size(self) -> int:
        if self._client.status in ("closing", "closed"):
            raise InvalidError("the Dask client is closed; call on() with an open one")
        return len(self._client.sync(self._wait_for_workers))

    def pickler(self) -> type[Pickler]:
        return cloudpickle.Pickler

    def start(self, place: int, function: Callable[[Frames], object], argument: Frames) -> Future:
        return asyncio.run_coroutine_threadsafe(
            self._run(place, function, argument), self._client.loop.asyncio_loop
        )

    async def _look(self) -> list[str]:
        self._workers = sorted(await self._client.scheduler.ncores_running())
        return self._workers

    async def _wait_for_workers(self) -> list[str]:
        for _ in range(int(_PATIENCE_SECONDS / _POLL_SECONDS)):
            if workers := await self._look():
                return workers
            await asyncio.sleep(_POLL_SECONDS)
        raise InvalidError(
            f"the Dask cluster has had no running worker for {_PATIENCE_SECONDS} s; start some"
        )

    async def _run(self, place: int, function: Callable[[Frames], object], argument: Frames) -> object:
        workers = self._workers
        for attempt in range(_ATTEMPTS):
            if attempt or not workers:
                workers = await self._wait_for_workers()
            worker = workers[place % len(workers)]
            neighbours = [get_address_host(each) for each in workers].count(get_address_host(worker))
            call = asyncio.ensure_future(self._call(worker, neighbours, function, argument))
            try:
                while not (await asyncio.wait([call], timeout=_POLL_SECONDS))[0]:
                    if worker not in await self._client.scheduler.ncores():
                        raise _LostError(worker)
                outcome = call.result()
            except (_LostError, KilledWorker, CancelledError, OSError, KeyError) as error:
                cause = repr(error)
                await asyncio.sleep(_POLL_SECONDS)  # for the scheduler to notice too
                continue
            finally:
                call.cancel()
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        raise StorageError(
            f"a task lost its worker {_ATTEMPTS} times, last with {cause}; see the workers' logs and memory limits"
        )

    async def _call(
        self, worker: str, neighbours: int, function: Callable[[Frames], object], argument: Frames
    ) -> object:
        client, sent, future = self._client, _Sealed(argument), None
        try:
            if len(argument[0]) + sum(map(len, argument[1])) > _INLINE_BYTES:
                (sent,) = await client.scatter(
                    [sent], workers=[worker], direct=True, hash=False, timeout=1, asynchronous=True
                )
            future = client.submit(
                _task,
                function,
                sent,
                process(),
                neighbours,
                key=f"arraystore-scan-{uuid4().hex}",
                workers=[worker],
            )
            return (await client.gather(future, direct=True, asynchronous=True)).value
        finally:
            for held in (future, sent):
                if isinstance(held, DaskFuture):
                    held.release()


def _task(
    function: Callable[[Frames], object], sent: _Sealed[Frames], caller: tuple[str, int], neighbours: int
) -> _Sealed[object]:
    """An error comes back as a value: so it is not taken for a failed connection, and no frame of it pins a version."""
    try:
        with as_worker(caller, neighbours):
            return _Sealed(function(sent.value))
    except (Error, OSError, KeyError) as error:
        return _Sealed(cloudpickle.loads(cloudpickle.dumps(error.with_traceback(None))))
