"""Runs clusters of `cluster_script` as forks of one process, so that JAX is imported only once.

It reads a JSON line of `[scenario, count, timeout, folder]` for each, and answers with the hosts' exit statuses. What
they print goes to files in the folder.
"""

import json
import os
import signal
import socket
import subprocess
import sys

from tests.hosts import cluster_script

MOST_SECONDS = 200


def run_cluster(scenario, count, timeout, folder):
    """Returns the exit statuses. A frozen host is killed once the others have ended."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hosts = []
    for index in range(count):
        if not (pid := os.fork()):
            for descriptor, suffix in ((1, "out"), (2, "err")):
                os.dup2(os.open(f"{folder}/{index}.{suffix}", os.O_WRONLY | os.O_CREAT), descriptor)
            signal.alarm(MOST_SECONDS)
            cluster_script.main(scenario, port, count, index, timeout)
            sys.exit(0)
        hosts.append(pid)
    statuses = []
    for pid in hosts:
        if scenario == "fault:freeze" and pid == hosts[-1]:
            os.kill(pid, signal.SIGKILL)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    return statuses


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        if os.environ.get("OWN_NETWORK"):
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        print(json.dumps(run_cluster(*request)), flush=True)
