"""Whole runs against real servers, SGLang's and those of `jaxrl serve`. The trainer is sharded over two devices."""

import asyncio
import dataclasses
import json
import os
import re
import runpy
import shutil
import signal
import socket
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import jax
import psutil
import pytest

import jaxrl
from jaxrl import cli
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.weights.publisher import Publisher
from jaxrl_sglang import ADMIN_KEY_VARIABLE
from jaxrl_sglang.store import Store, new_version
from tests import servers, tiny, tiny_runs
from tests.soak import Soak

pytestmark = pytest.mark.slow
# For SGLang's plugin, its flags, its sharing of GPUs and its being started by jaxrl; and where the kind cannot matter.
only_sglang = pytest.mark.parametrize("kind", [pytest.param("sglang", marks=pytest.mark.sglang)], indirect=True)

SMALL = {"steps": 3, "data__eval": "", "algorithm__dynamic_sampling": False, "rollout__samples_per_prompt": 4}
CHUNKS = {"rollout__episode": "delethink", "delethink__chunks": 3, "delethink__keep_head": 1, "delethink__keep_tail": 3}
SMALL |= {"sglang__patience": 300}
NO_PROBE = {"sglang__probe_tolerance": 1}  # saves a compile, where another test probes the same kind of run


@pytest.fixture(scope="module", autouse=True)
def two_devices():
    with tiny_runs.on_devices(2):
        yield


def flags(served, task, run_dir, model=None, **changes):
    changes = SMALL | {"rollout__engine": "sglang", "rollout__urls": served.url} | changes
    return tiny_runs.flags(model or served.model, task, run_dir, **changes)


def train(*args, **changes):
    return cli.main(["train", *flags(*args, **changes)])


def start(*args, **changes):
    """Opens a run, which probes the fleet, and trains no step."""
    with jaxrl.open_run(load_config("dapo", flags(*args, **changes)[1:])):
        pass


def column(run_dir, key):
    return [line[key] for line in tiny_runs.lines(run_dir / "metrics.jsonl")[1:]]


def records(run_dir):
    return [record for file in sorted((run_dir / "trajectories").glob("*.jsonl")) for record in tiny_runs.lines(file)]


def assert_each_draw_settled_once(run_dir, step):
    draws = json.loads((run_dir / f"checkpoints/{step}/record/metadata").read_text())["progress"]["draws"]
    settled = set(range(draws["cursor"])) - set(draws["unused"])
    assert Counter(record["draw"] for record in records(run_dir) if record["sample"] == 0) == Counter(settled)


@pytest.mark.parametrize(
    "changes", [{"mesh__tensor": 2}, {"model__lora_rank": 4} | CHUNKS], ids=["tensor", "lora and delethink"]
)
def test_log_probabilities_match_after_each_sync(dense, task, tmp_path, capsys, changes):
    # One problem, so that a prefix cache that outlived its weights would show.
    (tmp_path / "one.csv").write_text("question,answer\n12+12,24\n")
    assert train(dense, task, tmp_path / "run", data__train=tmp_path / "one.csv", **changes) == 0
    assert max(column(tmp_path / "run", "mismatch/max_logprob_gap")) < 1e-3
    assert min(column(tmp_path / "run", "grad_norm")) > 0
    assert (column(tmp_path / "run", "response/sequences")[0] > 2) == ("delethink__chunks" in changes)
    assert len(Store(str(tmp_path / "run" / "weights")).versions()) == 1
    key = os.environ[ADMIN_KEY_VARIABLE]
    assert key not in capsys.readouterr().err + dense.log.read_text()
    assert not any(key.encode() in content for content in tiny_runs.contents(tmp_path).values())


def test_experts_on_two_ranks_match_with_replayed_routes(kind, moe, task, tmp_path):
    assert train(moe, task, tmp_path, algorithm__routing_replay=True, mesh__expert=2) == 0
    assert max(column(tmp_path, "mismatch/max_logprob_gap")) < 1e-3
    if kind == "sglang":  # Its ranks are processes, and each reads for itself.
        whole = (moe.model / "model.safetensors").stat().st_size
        reads = [int(read) for read in re.findall(r"read (\d+) bytes", moe.log.read_text())]
        assert len(reads) == 6 and max(reads) < 0.62 * whole


def keep_in_flight_until_aborted(monkeypatch, draw):
    """Repeats the first request of each of a draw's responses until new weights cut it short.

    A tiny model's responses may otherwise all end between two syncs. The fleet aborts until nothing is in flight.
    """
    from jaxrl.samplers.fleet.server import Server

    async def generate(server, request):
        if request.key[2:3] != (draw,) or request.key in aborted:
            return await original(server, request)
        for attempt in range(1000):  # `jaxrl serve` draws by the key, so each gets another
            unending = dataclasses.replace(request, stop_tokens=(), ignore_eos=True, key=(*request.key, attempt))
            reply = await original(server, unending)
            is_cut_short = 0 < len(reply.tokens) < request.sampling.max_new_tokens
            # A reply that ends in a stop token would end the response, and one without routes would be dropped.
            if is_cut_short and reply.routes and reply.tokens[-1] not in request.stop_tokens:
                aborted.add(request.key)
                return reply
        raise AssertionError("new weights never cut the request short")

    aborted = set()
    original = Server.generate
    monkeypatch.setattr(Server, "generate", generate)


def test_stale_and_partial_responses_keep_their_versions_and_routes(moe, task, tmp_path, monkeypatch):
    """With a learning rate of 0 every version is the same model, so a joint that lost a token or a route would show."""
    keep_in_flight_until_aborted(monkeypatch, draw=4)  # the first that step 1 can do without; its reward does not fail
    changes = {"steps": 5, "rollout__max_staleness": 2, "rollout__max_new_tokens": 48, "optimizer__learning_rate": 0}
    changes |= NO_PROBE
    assert (
        train(moe, task, tmp_path, algorithm__routing_replay=True, mesh__expert=2, sglang__concurrency=12, **changes)
        == 0
    )
    assert max(column(tmp_path, "mismatch/max_logprob_gap")) < 1e-3
    ages = [record["step"] - 1 - record["versions"][0] for record in records(tmp_path) if record["status"] == "trained"]
    assert 0 < max(ages) == max(column(tmp_path, "staleness/max")) <= 2
    joined = [record for record in records(tmp_path) if record["draw"] == 4]
    assert [record["status"] for record in joined] == ["trained"] * 4
    assert all(record["versions"][0] < record["versions"][1] for record in joined)
    assert_each_draw_settled_once(tmp_path, 5)


def test_without_partial_a_response_with_a_stop_string_has_one_version(dense, task, tmp_path):
    async def episode(sampler, problem):
        return await sampler.generate(problem.tokens, stop="never written")

    changes = {"steps": 4, "rollout__max_staleness": 2, "rollout__partial": False, "rollout__max_new_tokens": 100}
    changes |= NO_PROBE
    config = load_config("grpo", flags(dense, task, tmp_path, data__max_prompt_tokens=28, **changes)[1:])
    config.rollout.episode = episode
    jaxrl.train(config)
    assert max(column(tmp_path, "response/max_length")) > 64, "it needs several pieces"
    assert all(record["versions"][0] == record["versions"][1] for record in records(tmp_path))


OWN_SETTINGS = """
async def episode(sampler, problem):
    sequence = await sampler.generate(problem.tokens, 40, temperature=0.5, stop=list("0123"))
    text = sampler.last_turn(sequence)
    first_stop = next((i for i, character in enumerate(text) if character in "0123"), None)
    assert (first_stop, sequence.stop_string) in ((len(text) - 1, text[-1:]), (None, None)), text
    return await sampler.extend(sequence, [5, 6], 40, temperature=1.5, stop="never written")
"""


@pytest.mark.parametrize("engine", ["sglang", "embedded"])
def test_each_turn_has_its_own_temperature_length_and_stop_strings(moe, task, tmp_path, engine):
    (tmp_path / "own.py").write_text(OWN_SETTINGS)
    changes = {"steps": 1, "rollout__episode": f"{tmp_path / 'own.py'}:episode", "rollout__max_new_tokens": 90}
    changes |= {"algorithm__routing_replay": True, "data__max_prompt_tokens": 38} | NO_PROBE
    changes |= {"rollout__engine": engine, "rollout__urls": moe.url if engine == "sglang" else ""}
    assert train(moe, task, tmp_path / "run", **changes) == 0
    (line,) = tiny_runs.lines(tmp_path / "run" / "metrics.jsonl")[1:]
    assert line["response/episode_errors"] == 0 and line["mismatch/max_logprob_gap"] < 1e-3
    assert 40 < line["response/max_length"] <= 82 and not line.get("fleet/interrupted")


def test_an_agent_on_the_openai_client_has_matching_log_probabilities(dense, task, tmp_path, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.syspath_prepend(tiny_runs.ROOT / "examples")
    changes = {"steps": 2, "reward__name": "math", "rollout__max_new_tokens": 64, "data__max_prompt_tokens": 128}
    monkeypatch.setattr(sys, "argv", ["", *flags(dense, task, tmp_path, **changes, **NO_PROBE)[1:]])
    runpy.run_path(str(tiny_runs.ROOT / "examples/openai_agent.py"))
    assert max(column(tmp_path, "mismatch/max_logprob_gap")) < 1e-3
    assert column(tmp_path, "response/episode_errors") == [0, 0] and min(column(tmp_path, "grad_norm")) > 0
    assert max(len(record.get("messages", [])) for record in records(tmp_path)) == 5


def test_the_fleet_samples_on_between_the_calls_of_ones_own_loop(dense, task, tmp_path):
    def reward(response):
        scored.release()
        return response.tokens[0] % 2

    scored = threading.Semaphore(0)
    config = load_config("dapo", flags(dense, task, tmp_path, rollout__max_staleness=1, mesh__tensor=2)[1:])
    config.reward.name = reward
    with jaxrl.open_run(config) as run:
        groups = run.collect()
        assert all(scored.acquire(timeout=120) for _ in range(2 * 4 * 4)), "two steps' responses, with no further call"
        run.update(groups[:1])
        while run.step < config.steps:
            run.update(run.collect())
    assert column(tmp_path, "groups/filtered") == [3, 0, 0]
    assert_each_draw_settled_once(tmp_path, 3)


@only_sglang
def test_colocated_servers_and_trainer_take_turns(dense, task, tmp_path, monkeypatch):
    from jaxrl.trainer.worker import Worker

    seen, before = [], len(dense.log.read_text())

    def server_state():
        return re.findall(r"jaxrl: (releasing|resuming)", dense.log.read_text()[before:])[-1]

    def spy(name):
        def method(worker, *args):
            result = original(worker, *args)
            kinds = {x.sharding.memory_kind for x in jax.tree.leaves(worker.learner.state)}
            seen.append((name, server_state(), *kinds))
            return result

        original = getattr(Worker, name)
        monkeypatch.setattr(Worker, name, method)

    for name in ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR"):
        monkeypatch.setenv(name, "")
    spy("finish_loading")
    spy("publish_to_store")
    spy("logprob_gaps")
    spy("offload")
    spy("stage")
    assert train(dense, task, tmp_path, sglang__colocate=True, mesh__tensor=2, data__eval=task / "test.csv") == 0
    assert seen.pop(0) == ("finish_loading", "releasing", "device")
    assert seen.pop(1) == ("logprob_gaps", "releasing", "device")
    assert seen.pop(1) == ("offload", "releasing", "pinned_host")
    assert seen.pop(2) == ("publish_to_store", "releasing", "pinned_host")  # the untrained weights, for line 0
    assert seen == ([("publish_to_store", "releasing", "pinned_host"), ("stage", "releasing", "device")] * 4)[:-1]
    events = re.findall(r"jaxrl: (rel|res|ver)", dense.log.read_text()[before:])
    turns = ["rel", "res", "ver"] * 6
    assert events in (turns, ["ver", *turns])  # An earlier test's load may come first.
    assert max(column(tmp_path, "mismatch/max_logprob_gap")) < 1e-3
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_eval_uses_a_store_of_its_own(dense, task, tmp_path, capsys):
    assert cli.main(["eval", *flags(dense, task, tmp_path, data__eval=task / "test.csv", eval__temperature=0)]) == 0
    on_the_fleet = tiny_runs.lines(tmp_path / "eval_step_000000.jsonl")
    assert cli.main(["eval", *tiny_runs.flags(dense.model, task, tmp_path, eval__temperature=0)]) == 0
    assert on_the_fleet == tiny_runs.lines(tmp_path / "eval_step_000000.jsonl")
    assert not tiny_runs.contents(tmp_path / "weights")


@pytest.mark.parametrize("fault", ["model", "tokenizer", "store", "key", "length"])
def test_an_unsuitable_server_is_refused_by_name(dense, moe, task, tmp_path, capsys, monkeypatch, fault):
    model, changes = shutil.copytree(dense.model, tmp_path / "model"), {}
    if fault == "model":
        model = moe.model
    elif fault == "tokenizer":
        tokenizer = json.loads((model / "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
        (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    elif fault == "store":  # a path that means another place to each process
        monkeypatch.chdir(tmp_path)
        changes = {"weights__store": "/proc/self/cwd/store"}
    elif fault == "key":
        monkeypatch.setenv(ADMIN_KEY_VARIABLE, "wrong")
    else:
        changes = {"rollout__max_new_tokens": 2020}
    assert train(dense, task, tmp_path / "run", model=model, **changes) == 1
    cause = {"key": "admin key", "store": "cannot read weights.store", "length": "--context-length"}.get(fault)
    message = capsys.readouterr().err.splitlines()[-1]
    assert f"Cannot use the server {dense.url}" in message
    assert (cause or f"another {'tokenizer' if fault == 'tokenizer' else 'model'}") in message


@only_sglang
def test_a_server_with_other_rotary_tables_is_refused_unless_the_run_allows_it(dynamic, task, tmp_path, monkeypatch):
    from jaxrl.samplers.fleet import checks

    with pytest.raises(UserError, match=rf"server {dynamic.url}: .* dynamic rotary .* sglang.probe_tolerance"):
        start(dynamic, task, tmp_path, mesh__tensor=2)
    monkeypatch.setattr(checks, "tables_difference", lambda *_: "")  # as for a difference that nobody has foreseen
    with pytest.raises(UserError, match=rf"server {dynamic.url}: .* differ from the trainer's .*probe_tolerance"):
        start(dynamic, task, tmp_path, mesh__tensor=2)
    monkeypatch.undo()
    start(dynamic, task, tmp_path, mesh__tensor=2, sglang__probe_tolerance=0.9)


def test_the_probe_allows_for_bfloat16_and_for_other_experts(moe, task, tmp_path, caplog):
    with caplog.at_level("INFO", "jaxrl"):
        start(moe, task, tmp_path, model__dtype="bfloat16", rollout__max_new_tokens=32)
    (gap,) = re.findall(r"Probed 1 server.* within (\S+) of", caplog.text)
    assert float(gap) > 1e-3, "more than float32 would give"


def test_routes_of_all_zeros_are_refused_at_the_start(moe, task, tmp_path, monkeypatch):
    """Every runner on a CPU records its routes, so the real server's are wiped on their way."""
    from jaxrl.samplers.fleet.server import Server

    async def generate(server, request):
        reply = await original(server, request)
        return dataclasses.replace(reply, routes=bytes(len(reply.routes)))

    original = Server.generate
    monkeypatch.setattr(Server, "generate", generate)
    with pytest.raises(UserError, match=rf"server {moe.url}: its routes repeat an expert.*--moe-runner-backend"):
        start(moe, task, tmp_path, algorithm__routing_replay=True, mesh__expert=2)


@only_sglang
def test_other_peoples_health_checks_neither_fail_during_a_load_nor_cost_us_the_server(dense, tmp_path):
    @contextmanager
    def scheduler_held():
        (scheduler,) = (each for each in dense.process.children(recursive=True) if "sched" in each.name())
        scheduler.suspend()
        try:
            yield
        finally:
            scheduler.resume()

    def loads_started():
        return dense.log.read_text().count("Start update_weights")

    model = tiny.model(changes={"tie_word_embeddings": True})
    version = Publisher(model, str(tmp_path), 1, 10).publish(tiny.params(model), new_version(0)).result().version
    body = {"model_path": f"jaxrl:{tmp_path}/{version}", "load_format": "auto"}
    before = loads_started()
    with ThreadPoolExecutor() as threads, scheduler_held():
        load = threads.submit(dense.post, "update_weights_from_disk", body)
        tiny_runs.wait_until(lambda: loads_started() > before, SimpleNamespace(poll=lambda: None))
        assert dense.get("health")[0] == dense.get("health_generate")[0] == dense.get("ping")[0] == 200
    assert load.result()[0] == 200

    assert dense.post("release_memory_occupation", {})[0] == 200
    with scheduler_held():
        assert dense.get("health")[0] == 200, "it must not generate without its weights"
    assert dense.post("resume_memory_occupation", {})[0] == 200

    with scheduler_held():
        assert dense.get("health")[0] == 503, "at other times it is SGLang's own check"
    assert dense.get("ping")[0] == 503, "SGLang still counts itself unhealthy"
    assert json.loads(dense.get("jaxrl/state")[1])["ready"]


def test_a_server_refuses_bad_weights_without_touching_any(kind, dense, tmp_path):
    def publish(seed, edit=dict, **changes):
        model = tiny.model(changes={"tie_word_embeddings": True} | changes)
        manifest = Publisher(model, str(tmp_path), 1, 10).publish(tiny.params(model, seed), new_version(seed)).result()
        Store(str(tmp_path)).commit(dataclasses.replace(manifest, arrays=edit(manifest.arrays)))
        return manifest.version

    def load(version, **more):
        body = {"model_path": f"jaxrl:{tmp_path}/{version}", "load_format": "auto"}
        for _ in range(20):  # SGLang answers a request before it drops it, and cannot flush its cache until then.
            status, answer = dense.post("update_weights_from_disk", body, **more)
            if "not flushed" not in str(answer):
                break
        return status, answer

    def probe():
        body = {
            "input_ids": [5, 6, 7],
            "return_logprob": True,
            "sampling_params": {"temperature": 0, "max_new_tokens": 4},
        }
        return [entry[0] for entry in dense.post("generate", body)[1]["meta_info"]["output_token_logprobs"]]

    def renamed(arrays):
        norm = dataclasses.replace(arrays["norm.weight"], names=("model.last_norm.weight",))
        return {name: array for name, array in arrays.items() if name != "norm.weight"} | {"last_norm.weight": norm}

    assert load(publish(0))[0] == 200
    wanted, damaged = probe(), publish(1)
    next((tmp_path / damaged / "norm.weight").glob("c.*")).unlink()
    by_sglang = kind == "sglang"
    faults = {
        damaged: "norm.weight",
        publish(2, lambda arrays: {n: a for n, a in arrays.items() if "k_proj" not in n}): "qkv_proj"
        if by_sglang
        else "k_proj",
        publish(3, renamed): "no place for the tensor model.last_norm.weight",
        publish(4, intermediate_size=128): "too large" if by_sglang else "do not fit",
        publish(5, intermediate_size=32): "do not fit",
        new_version(6): "no whole version",
    }
    for version, cause in faults.items():
        status, answer = load(version)
        assert (status, cause in answer["message"]) == (400, True), answer
        assert probe() == pytest.approx(wanted, abs=1e-5)
    assert load(good := publish(7), key="wrong")[0] == 401
    assert load(good)[0] == 200 and probe() != pytest.approx(wanted, abs=1e-2)

    # A server that has seen none of a chain of deltas catches up to just what the whole version gives.
    model = tiny.model(changes={"tie_word_embeddings": True}, dtype="bfloat16")
    chain, seen = Publisher(model, str(tmp_path), 3, 10), []
    versions = [chain.publish(tiny.params(model, min(i, 2)), new_version(i)).result().version for i in range(4)]
    for version in versions[1:]:
        assert load(version)[0] == 200
        seen.append(probe())
    assert seen[0] != seen[1] == seen[2]


KILLED_WHILE_PUBLISHING = """
import os, sys
from jaxrl import cli
from jaxrl_sglang.store import Store
from tests import tiny_runs

original = Store.open
def dying(store, manifest, name, **options):
    if manifest.version.startswith("000003") and "mlp" in name:
        os.kill(os.getpid(), 9)
    return original(store, manifest, name, **options)
Store.open = dying
with tiny_runs.on_devices(2):  # of as many as the tests have, so that their compiled programs fit
    cli.main(sys.argv[1:])
"""


def test_a_trainer_killed_while_publishing_resumes_and_clears_what_it_left(kind, dense, task, tmp_path):
    changes = {"steps": 6, "rollout__max_staleness": 1, "rollout__oversample": 1, "checkpoint__every": 1}
    arguments = flags(dense, task, tmp_path, mesh__tensor=2, **changes)
    process = psutil.Popen(
        [sys.executable, "-c", KILLED_WHILE_PUBLISHING, "train", *arguments],
        cwd=tiny_runs.ROOT,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(jax.config.jax_num_cpu_devices)},
    )
    assert process.wait(400) == -signal.SIGKILL
    partial = Store(str(tmp_path / "weights")).versions()[-1]
    assert partial.startswith("000003") and not (tmp_path / "weights" / partial / "manifest.json").exists()
    if kind == "sglang":
        assert dense.post("pause_generation", {"mode": "abort"})[0] == 200
        assert dense.post("release_memory_occupation", {})[0] == 200

    assert cli.main(["train", *arguments]) == 0
    assert partial not in dense.log.read_text() and not (tmp_path / "weights" / partial).exists()
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5, 6]
    assert_each_draw_settled_once(tmp_path, 6)
    # The first step after the resume has only the checkpoint's own weights to go by.
    fresh = [line for line in tiny_runs.metrics(tmp_path)[2:] if line["staleness/max"] == 0]
    assert fresh and all(line["mismatch/max_logprob_gap"] < 1e-3 for line in fresh)


@only_sglang
def test_each_of_two_hosts_writes_its_own_part(dense, task, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        hosts = {"hosts__coordinator": f"127.0.0.1:{taken.getsockname()[1]}", "hosts__count": 2, "steps": 2}
    for process in [tiny_runs.start(flags(dense, task, tmp_path, hosts__index=i, **hosts)) for i in (1, 0)][::-1]:
        tiny_runs.finish(process)
    assert max(column(tmp_path, "mismatch/max_logprob_gap")) < 1e-3
    assert list((tmp_path / "weights").glob("000001-*/hosts/1"))


def test_with_every_server_gone_the_run_saves_and_says_why(dense, task, tmp_path, capsys, monkeypatch):
    from jaxrl.trainer.trainer import Trainer

    listed, original = tmp_path / "servers.txt", Trainer.collect
    listed.write_text(dense.url)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        dead = f"http://127.0.0.1:{taken.getsockname()[1]}"

    async def collect(trainer):
        if trainer.run.step == 1:
            fleet = trainer.source.sampler._fleet
            fleet._config.patience = 5  # only now, since it limits the wait for the first server too
            listed.write_text(dead)
            await fleet.until(lambda: dead in fleet.members)
        return await original(trainer)

    monkeypatch.setattr(Trainer, "collect", collect)
    changes = {"rollout__urls": "", "rollout__urls_file": listed, "mesh__tensor": 2}
    assert train(dense, task, tmp_path / "run", **changes) == 1
    assert re.search(rf"no SGLang server has worked for 5 s.*{dead}.*Cannot connect", capsys.readouterr().err)
    assert (tmp_path / "run" / "checkpoints" / "1").exists()


@only_sglang
def test_a_started_server_is_killed_while_syncing_and_while_generating_and_rejoins(dense, task, tmp_path, monkeypatch):
    """The fleet's other server is the shared one, which saves starting a second."""
    from jaxrl.samplers.fleet.local import LocalServers
    from jaxrl.samplers.fleet.server import Server
    from jaxrl.trainer.trainer import Trainer

    now, killed, served = {"step": 0}, [], Counter()
    original_call, original_collect, original_urls = Server._call, Trainer.collect, LocalServers.urls

    def process_of(server):
        port = f"--port={server.url.rpartition(':')[2]}"
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):  # which a zombie raises too
                if port in child.cmdline():
                    return child
        raise AssertionError(f"no process has {port}")

    async def call(server, route, *args, **options):
        due = {(2, "update_weights_from_disk"): "syncing", (4, "generate"): "generating"}.get((now["step"], route))
        if server.url == dense.url or not due or due in killed:
            result = await original_call(server, route, *args, **options)
            served[now["step"]] += route == "generate" and server.url != dense.url
            return result
        # Its scheduler is held, so that the request is sure to be inside the server when that dies.
        killed.append(due)
        victim = process_of(server)
        for worker in victim.children():
            worker.suspend()
        asyncio.get_running_loop().call_later(0.5, victim.kill)
        return await original_call(server, route, *args, **options)

    async def collect(trainer):
        number = trainer.run.step + 1
        fleet = trainer.source.sampler._fleet
        await asyncio.wait_for(fleet.until(lambda: all(m.joined and m.current for m in fleet.members.values())), 400)
        now["step"] = number
        if number != 2:  # or the first to load might finish these few requests alone
            await trainer.source.sampler.publish(number - 1)
            await trainer.source.sampler.ready(number - 1)
            await fleet.until(lambda: fleet.settled)
        return await original_collect(trainer)

    monkeypatch.setattr(LocalServers, "urls", lambda servers: [*original_urls(servers), dense.url])
    monkeypatch.setattr(Server, "_call", call)
    monkeypatch.setattr(Trainer, "collect", collect)
    before = set(psutil.Process().children(recursive=True))
    assert train(dense, task, tmp_path, rollout__urls="", steps=4, mesh__tensor=2) == 0
    assert killed == ["syncing", "generating"]
    assert column(tmp_path, "fleet/retries")[3] > 0 and column(tmp_path, "groups/kept") == [4] * 4
    assert served[0] and served[1] and not served[2] and served[3]
    assert max(column(tmp_path, "mismatch/max_logprob_gap")) < 1e-3
    assert_each_draw_settled_once(tmp_path, 4)
    assert set(psutil.Process().children(recursive=True)) <= before


@only_sglang
def test_jaxrl_serve_on_two_hosts_samples_as_the_trainer_does_and_its_loss_costs_no_draw(
    dense, task, tmp_path, monkeypatch
):
    """The fleet's other server is SGLang's."""
    from jaxrl.samplers.fleet.server import Server

    with socket.create_server(("127.0.0.1", 0)) as taken:
        cluster = [f"--config.hosts.coordinator=127.0.0.1:{taken.getsockname()[1]}", "--config.hosts.count=2"]
    command = ["serve", str(dense.model), "--port=0", "--config.rollout.slots=8", "--config.hosts.timeout=30", *cluster]
    follower = servers.start([*command, "--config.hosts.index=1"], tmp_path / "host_1.log", JAX_NUM_CPU_DEVICES="1")
    original = Server.generate
    served = Counter()

    async def generate(server, request):
        if request.key[1:2] == (3,) and not served["killed"]:
            if server.url == pair.url:
                served["killed"] = 1
                follower.kill()
            async with asyncio.timeout(300):
                while not served["killed"]:  # or SGLang might finish this step's few requests alone
                    await asyncio.sleep(0.01)
        reply = await original(server, request)
        served[server.url] += 1
        return reply

    try:
        with servers.running(
            dense.model, [*command, "--config.hosts.index=0"], folder=tmp_path, JAX_NUM_CPU_DEVICES="1"
        ) as pair:
            assert train(pair, task, tmp_path / "pair", steps=1, mesh__tensor=2) == 0
            embedded = {"rollout__engine": "embedded", "rollout__urls": ""}
            assert train(pair, task, tmp_path / "embedded", steps=1, mesh__tensor=2, **embedded) == 0
            on_pair, on_trainer = (
                {(r["draw"], r["sample"]): r["response"] for r in records(tmp_path / name)}
                for name in ("pair", "embedded")
            )
            assert on_pair == on_trainer

            monkeypatch.setattr(Server, "generate", generate)
            changes = {"steps": 6, "rollout__max_staleness": 2, "rollout__urls": f"{pair.url},{dense.url}"}
            assert train(pair, task, tmp_path / "run", mesh__tensor=2, sglang__concurrency=4, **changes) == 0
            assert pair.process.wait(60) not in (0, None), "a launcher must start it again"
    finally:
        follower.kill()
    assert served["killed"] and served[pair.url] and sum(column(tmp_path / "run", "fleet/retries")) > 0
    assert column(tmp_path / "run", "groups/kept") == [4] * 6
    assert_each_draw_settled_once(tmp_path / "run", 6)


@only_sglang
def test_a_short_soak_settles_every_draw_once(dense, tmp_path):
    """It comes last, since it kills the shared server."""
    soak = Soak(tmp_path / "soak", dense.model, dense.process, dense.model.parent / "servers/node.txt", staleness=2)
    audit = soak.run(["worker", "server", "trainer", "worker"])
    assert audit["kills"] == {"worker": 2, "server": 1, "trainer": 1}
