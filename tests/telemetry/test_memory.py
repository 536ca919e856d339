import csv
import mmap
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from etils import epath

from jaxrl.errors import Stopped
from jaxrl.flags import load_config
from jaxrl.telemetry import gauges, memory
from jaxrl.telemetry.audit import audit_memory
from jaxrl.telemetry.memory import MemoryMonitor
from jaxrl.telemetry.out_of_memory import explain_out_of_memory
from jaxrl.telemetry.trace_file import LocalTrace, RemoteTrace

MIB = 2**20


def rows(run_dir):
    file = run_dir / "memory.csv"
    return list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Device:
    """An accelerator's allocator, which a CPU does not have."""

    def __init__(self, platform, limit, ordinal=0):
        self.platform, self.local_hardware_id = platform, ordinal
        self.stats = {"bytes_in_use": 0, "peak_bytes_in_use": 0, "bytes_limit": limit * MIB}

    def memory_stats(self):
        return self.stats

    def hold(self, size, reserved=0):
        most = max(size * MIB, self.stats["peak_bytes_in_use"])
        self.stats |= {"bytes_in_use": size * MIB, "peak_bytes_in_use": most, "bytes_reserved": reserved * MIB}


def test_real_memory_is_traced_with_its_phase_and_a_resume_keeps_the_rows(tmp_path, monkeypatch, capsys):
    def written(phase):
        wait_for(lambda: any(row["phase"] == phase for row in rows(tmp_path)))

    monkeypatch.setattr(LocalTrace, "seconds_between_writes", 0.02)
    with MemoryMonitor(epath.Path(tmp_path), 10) as monitor:
        monitor.enter(1, "rollout")
        written("rollout")
        with mmap.mmap(-1, 200 * MIB) as block:
            monitor.enter(1, "actor_update")
            block[:: mmap.PAGESIZE] = bytes(200 * MIB // mmap.PAGESIZE)
            monitor.enter(1, "checkpoint")
            written("checkpoint")
        metrics = monitor.take_metrics()
        monitor.enter(2, "no such phase")
        written("unknown")
        later = monitor.take_metrics()
    assert metrics["memory/peak_mib/actor_update"] - metrics["memory/peak_mib/rollout"] == pytest.approx(200, abs=20)
    assert "memory/peak_mib/rollout" not in later and later["memory/peak_mib"] < metrics["memory/peak_mib"] - 150
    first = rows(tmp_path)
    used = {(row["step"], row["phase"]): int(row["memory_used_mib"]) for row in reversed(first)}
    assert used["1", "checkpoint"] - used["2", "unknown"] == pytest.approx(200, abs=20)

    with (tmp_path / "memory.csv").open("a") as file:
        file.write("176600,2,roll")  # as a kill might leave it
    with MemoryMonitor(epath.Path(tmp_path), 10):
        pass
    both = rows(tmp_path)
    times = [int(row["timestamp_ns"]) for row in both]
    assert both[: len(first)] == first and len(both) > len(first) and times == sorted(set(times))
    audit_memory(str(tmp_path / "memory.csv"))
    assert len(capsys.readouterr().out.splitlines()) == 1 + 37


def test_peaks_are_the_largest_device_and_include_spikes_between_readings(tmp_path, monkeypatch):
    chips = [Device("tpu", 16_000), Device("tpu", 16_000)]
    monkeypatch.setattr(jax, "local_devices", lambda: chips)
    with MemoryMonitor(epath.Path(tmp_path), 0) as monitor:
        monitor.enter(1, "rollout")
        chips[0].hold(5000)
        chips[1].hold(9000)
        chips[1].hold(4000)
        monitor.enter(1, "actor_update")
        chips[0].hold(5000, reserved=16_000 - 2048 - 5000)
        metrics = monitor.take_metrics()
        assert (metrics["memory/peak_mib/rollout"], metrics["memory/peak_mib/actor_update"]) == (9000, 13_952)
        assert (metrics["memory/headroom_mib"], metrics["memory/margin"]) == (2048, "within_margin")
        chips[0].hold(13_953)
        assert monitor.take_metrics()["memory/margin"] == "above_margin"
        chips[0].hold(10)
        metrics = monitor.take_metrics()
        assert (metrics["memory/headroom_mib"], metrics["memory/margin"]) == (12_000, "above_margin")
    assert not list(tmp_path.iterdir())


def test_a_gpu_is_found_in_nvml_by_its_bus_and_both_figures_are_kept(tmp_path, monkeypatch):
    nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByPciBusId={"0000:5D:00.0": 5}.__getitem__,
        nvmlDeviceGetIndex=lambda handle: handle,
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(used=31_000 * MIB, total=40_960 * MIB),
        nvmlDeviceGetUtilizationRates=lambda _: SimpleNamespace(gpu=87),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(gauges, "_bus_id", ["0000:5D:00.0", "unknown to NVML"].__getitem__)
    gpus = [Device("gpu", 30_000, 0), Device("gpu", 30_000, 1)]
    gpus[0].hold(29_000)
    gpus[1].hold(100)
    monkeypatch.setattr(jax, "local_devices", lambda: gpus)
    with MemoryMonitor(epath.Path(tmp_path), 10) as monitor:
        metrics = monitor.take_metrics()
    found = [list(row.values())[3:8] for row in rows(tmp_path)[:2]]
    assert found == [["5", "31000", "87", "29000", "29000"], ["1", "100", "", "100", "100"]]
    assert (metrics["memory/peak_mib"], metrics["memory/allocator_peak_mib"]) == (31_000, 29_000)
    # The card has room, but JAX's share of it does not.
    assert (metrics["memory/headroom_mib"], metrics["memory/margin"]) == (1000, "above_margin")


def test_the_audit_reads_the_parts_in_an_object_store(tmp_path, capsys):
    for time_ns, used in ((0, 5), (10**7, 9)):
        RemoteTrace(epath.Path(tmp_path)).append(f"{time_ns},1,rollout,0,{used},,,,{used}\n".encode())
    audit_memory(f"file://{tmp_path}")
    cases = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert (len(cases), float(cases[0]["high_frequency_peak_mib"]), float(cases[0]["peak_underestimate_mib"])) == (
        37,
        9,
        4,
    )


def test_storage_that_fails_costs_one_warning_and_no_memory(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(memory.log, "warning", lambda text, *values: warnings.append(text % values))
    monkeypatch.setattr(LocalTrace, "seconds_between_writes", 0.01)
    (tmp_path / "memory.csv").mkdir()
    with MemoryMonitor(epath.Path(tmp_path), 1) as monitor:
        wait_for(lambda: warnings)
        time.sleep(0.05)
        assert monitor.take_metrics()["memory/peak_mib"] > 0
    assert len(warnings) == 1 and "Cannot write memory.csv" in warnings[0] and not monitor._rows


HOST = """
import sys, jax, numpy
from etils import epath
from jaxrl.telemetry.audit import audit_memory
from jaxrl.telemetry.memory import MemoryMonitor

address, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate")
with MemoryMonitor(epath.Path(folder) / str(index), 10) as monitor:
    monitor.enter(1, "rollout")
    held = numpy.ones(index * 300 * 2**20, "uint8")
    metrics = monitor.take_metrics()
print("\\n", metrics["memory/peak_mib/rollout"] - metrics["memory/peak_mib/initializing"])
"""


@pytest.mark.slow
def test_the_leader_reports_the_peak_of_another_host(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [[sys.executable, "-c", HOST, address, index, tmp_path] for index in "01"]
    hosts = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        growth = [int(host.communicate(timeout=200)[0].split()[-1]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert growth[0] == growth[1] == pytest.approx(300, abs=40)
    assert [folder.name for folder in tmp_path.iterdir()] == ["0"]


def test_a_real_allocation_failure_names_the_phase_and_its_settings():
    with pytest.raises(Exception) as caught:
        jnp.ones(2**50, jnp.uint8).block_until_ready()
    config = load_config("dapo", ["--config.memory.offload_optimizer=true"])
    update, rollout = (explain_out_of_memory(caught.value, phase, config) for phase in ("actor_update", "rollout"))
    assert "`actor_update`" in update and "memory.remat" in update and "rollout.slots" not in update
    assert "`rollout`" in rollout and "rollout.cache_gib" in rollout and "memory.remat" not in rollout
    assert "offload_optimizer" not in update


@pytest.mark.parametrize(
    ("error", "explained"),
    [
        (MemoryError(), True),
        (RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 34.00G of 31.25G hbm."), True),
        (RuntimeError("RESOURCE_EXHAUSTED: Error loading program: Attempting to reserve 9.1G at the bottom"), True),
        (RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem."), False),
        (RuntimeError("RESOURCE_EXHAUSTED: quota exceeded for this bucket"), False),
        (Stopped("The server died: CUDA out of memory."), False),
        (ValueError("shapes differ"), False),
    ],
)
def test_only_memory_errors_are_explained(error, explained):
    assert bool(explain_out_of_memory(error, "checkpoint", load_config("dapo"))) == explained
