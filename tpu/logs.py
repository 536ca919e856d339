"""Follows the logs of many hosts at once.

One gcloud connects to 64 hosts, whatever `--batch-size` says, and goes on to the next only when those commands have
ended. One that follows a log never ends, so every 64 hosts get a gcloud of their own.
"""

import subprocess
from contextlib import ExitStack

from jaxrl.errors import UserError
from tpu.pod import GcloudError, Pod, listed

GCLOUD_BATCH = 64


def follow_many(pod: Pod, node: str, worker: str, lines: int) -> None:
    """`node` and `worker` are each a number or `all`."""
    slice_count, host_count = _count(pod)
    nodes = [str(index) for index in range(slice_count)] if node == "all" else [node]
    workers = [str(index) for index in range(host_count)] if worker == "all" else [worker]
    with ExitStack() as cleanup:
        followers = []
        for some_workers in _lists(workers, GCLOUD_BATCH):
            for some_nodes in _lists(nodes, max(1, GCLOUD_BATCH // len(workers))):
                command = pod.tail(some_nodes, some_workers, lines, follow=True)
                follower = cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
                cleanup.callback(follower.terminate)
                followers.append(follower)
        statuses = [follower.wait() for follower in followers]
    if any(statuses):
        raise GcloudError(f"`gcloud compute tpus queued-resources ssh` exited with {max(statuses, key=abs)}")


def _count(pod: Pod) -> tuple[int, int]:
    """Returns the number of slices, and of hosts in each."""
    request = listed(pod.list_requests()).get(pod.name)
    names = [spec.get("nodeId") for spec in request["tpu"]["nodeSpec"]] if request else []
    slices = listed(pod.list_slices())
    hosts = max((len(slices.get(name, {}).get("networkEndpoints", ())) for name in names), default=0)
    if not hosts:
        raise UserError(f"{pod.name} has no hosts in {pod.zone}.")
    return len(names), hosts


def _lists(indices: list[str], most: int) -> list[str]:
    """Splits the indices into values for `--node` or `--worker`."""
    return [",".join(indices[start : start + most]) for start in range(0, len(indices), most)]
