"""Run folders, server lists and weight stores at gs:// URLs, against a server on loopback."""

import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tensorstore as ts

from jaxrl.errors import UserError
from jaxrl.hosts.process import configure_process
from jaxrl.runs import lease
from jaxrl.runs.run_folder import RunFolder
from jaxrl.samplers.fleet.listing import Listing
from jaxrl.weights.manager import StoreManager
from jaxrl.weights.publisher import Publisher
from jaxrl_sglang.store import Reader, Store, new_version
from tests import tiny
from tests.launch.bucket import serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """The libraries read their endpoints once, some on import, so they get a new process."""
    with serving() as bucket, pytest.MonkeyPatch.context() as patch:
        for name, value in (bucket.environment(tmp_path_factory.mktemp("none")) | {"JAX_NUM_CPU_DEVICES": "2"}).items():
            patch.setenv(name, value)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), configure_process) as process:
            yield process


def write_from_elsewhere(key, content):
    ts.KvStore.open("gs://bucket/").result().write(key, content).result()


def tries_lock(folder):
    try:
        folder.lock()
    except UserError as error:
        assert "in use" in str(error)
        return False
    return True


def one_of_many_jobs_gets_the_folder_until_it_lets_go():
    lease.SECONDS = 3.0
    jobs = [RunFolder("gs://bucket/race") for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        won = list(threads.map(tries_lock, jobs))
    assert sum(won) == 1
    time.sleep(1.2 * lease.SECONDS)
    assert not tries_lock(RunFolder("gs://bucket/race"))
    jobs[won.index(True)].unlock()
    lease.SECONDS, started, later = 60.0, time.monotonic(), RunFolder("gs://bucket/race")
    assert tries_lock(later) and time.monotonic() - started < 30
    later.unlock()


def a_silent_job_loses_the_folder_and_writes_no_more():
    lease.SECONDS = 600.0  # so that it does not renew
    frozen, heir = RunFolder("gs://bucket/frozen"), RunFolder("gs://bucket/frozen")
    frozen.lock()
    frozen.roll_back(-1)
    lease.SECONDS = 1.0
    heir.lock()
    with pytest.raises(UserError, match="taken over"):
        frozen.append("metrics", [{"step": 7}])
    frozen.unlock()
    heir.append("metrics", [{"step": 0}])
    heir.unlock()
    assert (heir.path / "metrics.jsonl").read_text() == '{"step": 0}\n'

    write_from_elsewhere("frozen/.lock", json.dumps({"holder": "a fast clock", "renewed": time.time() + 1e6}))
    assert tries_lock(heir)
    heir.unlock()


def bad_folders_are_refused():
    write_from_elsewhere("file", "text")
    write_from_elsewhere("other/metrics.jsonl", "{}")
    refusals = {
        "gs://absent/run": "bucket does not exist",
        "gs://bucket/file": "is a file",
        "gs://bucket/other": "not a jaxrl run's",
        "gs://bucket": "gs://BUCKET/FOLDER",
        "gs://bucket/run#1": "gs://BUCKET/FOLDER",
        "s3://bucket/run": "gs://BUCKET/FOLDER",
    }
    for path, message in refusals.items():
        with pytest.raises((UserError, OSError), match=message):
            RunFolder(path).lock()


def the_trainer_sees_servers_come_change_and_go():
    write_from_elsewhere("listed/notes.txt", "so that the folder is listed before the fleet starts")
    RunFolder("gs://bucket/listed")
    listing = Listing((), "gs://bucket/listed/servers/*.txt")
    assert listing() == []
    for urls in (["http://a:1"], ["http://a:1", "http://a-longer-name:2"], []):
        write_from_elsewhere("listed/servers/a.txt", "\n".join(urls) or None)
        assert listing() == urls


def servers_read_whole_versions_and_deltas_and_a_new_trainer_starts_afresh():
    url, model = "gs://bucket/run/weights", tiny.model(dtype="bfloat16", data=2)

    def publish(publisher, store_manager, step):
        params = tiny.params(model, seed=step)
        store_manager.add(manifest := publisher.publish(params, new_version(step)).result())
        return manifest, jax.device_get(params)

    def check(reader, manifest, params):
        reader.read(Store(url), manifest.version)
        assert {name for name, _ in reader.blocks} == set(params)
        for (name, _), block in reader.blocks.items():
            np.testing.assert_array_equal(block, params[name].astype(block.dtype))

    store_manager, publisher = StoreManager(url, "run"), Publisher(model, url, 25, 60)
    (whole, first), (delta, second) = publish(publisher, store_manager, 0), publish(publisher, store_manager, 1)
    assert (whole.base, delta.base) == (None, whole.version)
    boxes = {name: {tuple((0, size) for size in (*a.stack, *a.shape))} for name, a in whole.arrays.items()}
    check(server := Reader(whole.arrays, boxes), whole, first)
    check(server, delta, second)
    check(Reader(whole.arrays, boxes), delta, second)  # a server that joins late

    with pytest.raises(UserError, match="belongs to another run"):
        StoreManager(url, "another")
    store_manager = StoreManager(url, "run")
    resumed, third = publish(Publisher(model, url, 25, 60), store_manager, 2)
    store_manager.remove(store_manager.unneeded([resumed.version]))
    assert Store(url).versions() == [resumed.version]
    check(server, resumed, third)


@pytest.mark.parametrize(
    "check",
    [
        one_of_many_jobs_gets_the_folder_until_it_lets_go,
        a_silent_job_loses_the_folder_and_writes_no_more,
        bad_folders_are_refused,
        the_trainer_sees_servers_come_change_and_go,
        servers_read_whole_versions_and_deltas_and_a_new_trainer_starts_afresh,
    ],
)
def test_in_a_bucket(client, check):
    client.submit(check).result(300)
