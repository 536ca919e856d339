"""Deletes pods, in whatever state they are."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxrl.errors import UserError
from tpu.pod import GcloudError, Pod, listed, run

_BUSY = ("CREATING", "PROVISIONING", "SUSPENDING")  # Google refuses to delete a request in these states
_MOST_FAILURES = 3


def delete_all(pods: Sequence[Pod], poll: float) -> None:
    """Deletes those that exist, side by side, since each takes minutes. One that fails does not keep the others."""
    with ThreadPoolExecutor(max(1, len(pods))) as threads:
        deletions = {pod: threads.submit(_delete, pod, poll) for pod in pods}
    failures = [f"{error}. {pod.billed}" for pod, done in deletions.items() if (error := done.exception())]
    if failures:
        raise UserError(" ".join(failures))


def _delete(pod: Pod, poll: float) -> None:
    failures = 0
    while True:
        try:
            request = listed(pod.list_requests()).get(pod.name)
            if not request or request["state"]["state"] == "DELETING":
                return
            if request["state"]["state"] not in _BUSY:
                return run(pod.delete())
        except GcloudError:
            failures += 1
            if failures > _MOST_FAILURES:
                raise
        time.sleep(poll)
