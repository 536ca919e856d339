"""How servers would be started on a machine with GPUs."""

import os
import signal
import socket
import sys
import time
from contextlib import suppress

import pytest

from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.samplers.fleet import compilers, install, local
from jaxrl.samplers.fleet.launch import Launch
from jaxrl.samplers.fleet.local import LocalServers


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two GPUs, SGLang installed for them, and no compiler. Returns a function that adds programs."""

    def add(*programs):
        for program in programs:
            (tmp_path / program).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / program).touch(0o755)

    for name in ("CUDA_HOME", "CUDA_PATH", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compilers, "_DEFAULT_CUDA_HOME", str(tmp_path / "default"))
    install.environment().mkdir(parents=True)
    (install.environment() / "kind").write_text("gpu")
    return add


def plan(*flags):
    config = load_config("dapo", [f"--config.{flag}" for flag in ("rollout.engine=sglang", *flags)])
    return Launch.plan(config, beside_trainer=True)


@pytest.mark.parametrize("nvcc", ["bin/nvcc", "default/bin/nvcc", "jaxrl/sglang/bin/nvcc"])
def test_both_compilers_are_asked_for_before_anything_starts(machine, nvcc):
    with pytest.raises(UserError, match=r"needs nvcc.*CUDA_HOME"):
        plan()
    machine(nvcc)
    with pytest.raises(UserError, match=r"needs a C\+\+ compiler"):
        plan()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"
    machine("bin/c++")
    assert plan().gpus == ["1"]


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_a_named_toolkit_is_the_only_place_that_counts(machine, tmp_path, monkeypatch, variable):
    machine("bin/nvcc", "bin/c++")
    monkeypatch.setenv(variable, str(tmp_path / "toolkit"))
    with pytest.raises(UserError, match=f"toolkit/bin/nvcc. Set {variable}"):
        plan()
    machine("toolkit/bin/nvcc")
    plan()


def test_where_the_compilers_may_be_elsewhere_there_is_only_a_warning(machine, monkeypatch, caplog):
    plan(f"sglang.python={sys.executable}")
    monkeypatch.setattr(install, "_run", lambda command: None)
    install.install(cpu=False)
    assert caplog.text.count("needs nvcc") == 2
    install.install(cpu=True)
    assert plan().gpus == [] and caplog.text.count("needs nvcc") == 2


@pytest.mark.parametrize(
    ("flags", "runner"),
    [
        ([], None),
        (["algorithm.routing_replay"], "triton"),
        (["algorithm.routing_replay", "sglang.args=--moe-runner-backend=flashinfer_cutlass"], "flashinfer_cutlass"),
        (["algorithm.routing_replay", "sglang.args=--moe-a2a-backend deepep"], None),
    ],
)
def test_replay_asks_for_a_runner_that_records_routes(machine, flags, runner):
    machine("bin/nvcc", "bin/c++")
    last_values = dict(word.partition("=")[::2] for word in plan(*flags).command("model", "127.0.0.1", 1, 8))
    assert last_values.get("--moe-runner-backend") == runner


# Listens, and tells each caller its process and its GPUs.
STAND_IN = f"""#!{sys.executable} -S
import os, socket, sys
(port,) = (int(word[7:]) for word in sys.argv if word.startswith("--port="))
with socket.create_server(("127.0.0.1", port)) as server:
    while True:
        with server.accept()[0] as caller:
            caller.send(f"{{os.getpid()}} {{os.environ['CUDA_VISIBLE_DEVICES']}}".encode())
"""


def test_each_replica_has_its_own_gpus_and_is_restarted_alone(machine, tmp_path, monkeypatch):
    def ask(port):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
                if answer := connection.recv(99).decode().split():
                    return answer
            time.sleep(0.02)
        raise TimeoutError

    def listening(host, port):
        seen.add(port)
        return True

    seen = set()
    monkeypatch.setattr(local, "_listening", listening)
    machine("bin/nvcc", "bin/c++", "python")
    (tmp_path / "python").write_text(STAND_IN)
    launch = plan(f"sglang.python={tmp_path / 'python'}", "sglang.replicas=2", "sglang.colocate")
    with LocalServers(launch, tmp_path, 8, tmp_path) as servers:
        first, second = map(ask, servers.ports)
        assert (first[1], second[1]) == ("0", "1")
        while len(seen) < 2:  # or a death would count as a failure to start
            time.sleep(0.02)
        os.kill(int(second[0]), signal.SIGKILL)
        again = ask(servers.ports[1])
        assert again[0] != second[0] and again[1] == "1" and ask(servers.ports[0]) == first
        assert len(servers.urls()) == 2
