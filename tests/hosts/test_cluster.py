"""Hosts that give up waiting for the others, before JAX has started."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from jax._src.clusters import ClusterEnv, GkeTpuCluster, cloud_tpu_cluster

from jaxrl.config import HostsConfig
from jaxrl.hosts import cluster


def status_of(config):
    with pytest.raises(SystemExit) as end:
        cluster.start(config)
    return end.value.code


@pytest.mark.parametrize(
    ("present", "message"),
    [((0, 1), "Error: Host 2 did not join within 0.5 s"), ((1, 2), "Error: Host 0 did not answer")],
)
def test_hosts_that_wait_in_vain_exit_with_75(present, message, capsys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(status_of, [HostsConfig(address, 3, index, 0.5) for index in present])) == [75, 75]
    assert capsys.readouterr().err.count(message) == 2


def test_so_does_a_slice_on_gke_while_the_first_has_no_machine(monkeypatch, capsys):
    def unknown(_):
        raise socket.gaierror

    monkeypatch.setattr(ClusterEnv, "_cluster_types", [GkeTpuCluster])
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "run-slice-1-0.run")
    monkeypatch.setenv("MEGASCALE_COORDINATOR_ADDRESS", "run-slice-0-0.run")
    monkeypatch.setattr(socket, "gethostbyname", unknown)
    monkeypatch.setattr(time, "sleep", lambda _, sleep=time.sleep: sleep(0.1))
    assert status_of(HostsConfig("auto", timeout=1)) == 75
    assert "Host 0 did not appear within 1 s" in capsys.readouterr().err
