"""A stand-in for gcloud. A host is a folder, and what is sent to it really runs there, on this machine.

It takes only the flags that gcloud 528 documents for these commands. `cloud.json` in $CLOUD holds the scene:
`requests` by name; `fates`, the states that each new request of a name passes through, if it is not ACTIVE at once;
and `environment`, which every host has.
"""

import argparse
import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

BATCH = 64  # gcloud goes on to further hosts only when the commands on so many have ended


@contextlib.contextmanager
def scene(folder):
    with open(folder / "cloud.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cloud = json.loads((folder / "cloud.json").read_text())
        yield cloud
        (folder / "cloud.json").write_text(json.dumps(cloud))


def trainers(folder, name="*"):
    """The process id and group of each live trainer or server."""
    found = []
    for pod in sorted(folder.glob(f"hosts/{name}/*/jaxrl-pod")):
        with contextlib.suppress(FileNotFoundError), open(pod / "running") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found += [tuple(map(int, line.split())) for line in (pod / "pid").read_text().splitlines()]
    return found


def kill_trainers(folder, name="*"):
    for _, group in trainers(folder, name):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


def destroy_hosts(folder, name):
    kill_trainers(folder, name)
    shutil.rmtree(folder / "hosts" / name, ignore_errors=True)


def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    verbs = parser.add_subparsers(dest="verb", required=True)

    def verb(name, values="", switches="", lists=""):
        sub = verbs.add_parser(name, allow_abbrev=False)
        for flags, action in (
            (f"zone project {values}", "store"),
            (f"quiet {switches}", "store_true"),
            (lists, "append"),
        ):
            for flag in flags.split():
                sub.add_argument(f"--{flag}", action=action)
        return sub

    routes = "internal-ip tunnel-through-iap"
    create = "node-id node-count node-prefix accelerator-type runtime-version network"
    verb("create", create, "spot reserved").add_argument("name")
    verb("delete", switches="force").add_argument("name")
    verb("list", "format")
    verb("ssh", "node worker command", routes, "ssh-flag").add_argument("name")
    verb("scp", "node worker", routes, "scp-flag").add_argument("files", nargs="+")
    verb("rm").add_argument("url")
    if sys.argv[1:3] == ["storage", "rm"]:
        return "storage", parser.parse_args(sys.argv[2:])
    assert sys.argv[1:3] == ["compute", "tpus"] and sys.argv[3] in ("queued-resources", "tpu-vm")
    return sys.argv[3], parser.parse_args(sys.argv[4:])


def hosts_in_a_slice(request):
    return int(request["type"].rpartition("-")[2]) // 8  # as for v4 and v5p


def chosen(flag, count):
    indices = range(count) if flag == "all" else [int(index) for index in flag.split(",")]
    assert max(indices) < count
    return indices


def is_down(request, flags):
    """`slice_state` is that of every slice, unless `first_slice_answers`."""
    return "slice_state" in request and not (request.get("first_slice_answers") and flags.node == "0")


def name_in(flags):
    return flags.files[-1].removesuffix(":") if flags.verb == "scp" else getattr(flags, "name", "")


def slices_of(request):
    node = {"state": request.get("slice_state", "READY"), "networkEndpoints": [{}] * hosts_in_a_slice(request)}
    return [{"name": f"projects/p/locations/z/nodes/{name}"} | node for name in request["nodes"]]


def advance(name, request):
    """Moves a request on to its next state, and describes it."""
    request["states"] = request["states"][1:] or request["states"]
    state = {"state": request["states"][0], "failedData": {"error": {"message": "No capacity\nin the zone."}}}
    specs = [{"nodeId": node, "node": {"acceleratorType": request["type"]}} for node in request["nodes"]]
    return {"name": f"projects/p/locations/z/queuedResources/{name}", "state": state, "tpu": {"nodeSpec": specs}}


def answer(cloud, folder, group, flags):
    """Returns the hosts that an ssh or scp reaches."""
    requests = cloud["requests"]
    request = requests.get(name_in(flags))
    if cloud.get("outages"):
        cloud["outages"] -= 1
        sys.stderr.write("ERROR: gcloud crashed (ConnectionError)\n")
        return 1
    if flags.verb == "create":
        assert not request and bool(flags.node_id) != bool(flags.node_count) and flags.node_count != "1"
        nodes = [flags.node_id] if flags.node_id else [f"{flags.node_prefix}-{i}" for i in range(int(flags.node_count))]
        states = cloud["fates"][flags.name].pop(0) if flags.name in cloud["fates"] else ["ACTIVE"]
        requests[flags.name] = {"nodes": nodes, "type": flags.accelerator_type, "states": states}
    elif flags.verb == "delete":
        if not request:
            sys.stderr.write("ERROR: NOT_FOUND\n")
            return 1
        assert flags.force and flags.quiet and request["states"][0] not in ("PROVISIONING", "SUSPENDING")
        del requests[flags.name]
        destroy_hosts(folder, flags.name)
    elif flags.verb == "rm":
        cloud.setdefault("removed", []).append(flags.url)
    elif flags.verb == "list" and group == "tpu-vm":
        print(json.dumps([node for each in requests.values() for node in slices_of(each)]))
    elif flags.verb == "list":
        print(json.dumps([advance(*each) for each in requests.items()]))
    elif not request or request["states"][0] != "ACTIVE" or is_down(request, flags) or cloud.get("firewall"):
        sys.stderr.write("ssh: connect to host: Connection timed out\n")
        return 255
    else:
        count = hosts_in_a_slice(request)
        return [(i, j, count) for i in chosen(flags.node, len(request["nodes"])) for j in chosen(flags.worker, count)]
    return 0


def main():
    folder, (group, flags) = Path(os.environ["CLOUD"]), parse()
    with scene(folder) as cloud:
        cloud["calls"].append(["gcloud", *sys.argv[1:]])
        reached = answer(cloud, folder, group, flags)
    if isinstance(reached, int):
        return reached
    shells = []
    for node, worker, count in reached:
        home = folder / "hosts" / name_in(flags) / f"{node}-{worker}"
        home.mkdir(parents=True, exist_ok=True)
        if flags.verb == "scp":
            for file in flags.files[:-1]:
                shutil.copy(file, home)
            continue
        # What a TPU host tells JAX about its pod. Nothing of the caller's environment gets here.
        pod = {
            "HOME": str(home),
            "TPU_NAME": flags.name,
            "TPU_WORKER_ID": str(worker),
            "TPU_WORKER_HOSTNAMES": ",".join(["127.0.0.1"] * count),
            "MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.1",
            "MEGASCALE_NUM_SLICES": str(len(cloud["requests"][flags.name]["nodes"])),
            "MEGASCALE_SLICE_ID": str(node),
        }
        shells.append(subprocess.Popen(["bash", "-c", flags.command], cwd=home, env=cloud["environment"] | pod))
        if len(shells) % BATCH == 0:
            for shell in shells:
                shell.wait()
    return max([0, *(abs(shell.wait()) for shell in shells)])


if __name__ == "__main__":
    sys.exit(main())
