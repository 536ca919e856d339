"""What the trainer and its source of batches share: the run, and the hosts that do its device work."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from jaxrl.hosts.commands import Hosts
from jaxrl.runs.resume import Progress
from jaxrl.runs.run import Run
from jaxrl.trainer.worker import Worker

Result = TypeVar("Result")


@dataclass(frozen=True)
class RunControl:
    run: Run[Progress]
    hosts: Hosts[Worker]

    async def enter_phase(self, step: int, phase: str) -> None:
        await self.hosts.worker.call(Worker.enter_phase, step, phase)

    async def check_stop(self) -> None:
        """Raises `Stopped` if any host has had a stop signal."""
        if self.hosts.stop_signal:
            raise self.run.stopped_by(self.hosts.stop_signal)

    async def unless_stopped(self, work: Awaitable[Result]) -> Result:
        """Awaits `work`, but abandons it on a stop signal, since it can outlast a preemption's notice.

        A resumed run draws the same rows again.
        """
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                await self.check_stop()
                await asyncio.wait([task], timeout=0.1)
        finally:
            task.cancel()
        return task.result()
