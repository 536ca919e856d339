"""The client under loads and faults that a real server on a small machine cannot be made to show."""

import asyncio
import base64
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp import web

from jaxrl.config import SGLangConfig
from jaxrl.errors import Stopped, UserError
from jaxrl.samplers.fleet.client import Fleet
from jaxrl.samplers.fleet.listing import Listing
from jaxrl.samplers.fleet.member import DesiredState
from jaxrl.samplers.fleet.routes import RouteReader
from jaxrl.samplers.fleet.sampler import FleetSampler
from jaxrl.samplers.types import EpisodeFailed, Sampling
from jaxrl_sglang import PROTOCOL


class Mock:
    """Answers a prompt with its own first token, once `gate` is open."""

    def __init__(self, plugin=True):
        self.plugin, self.version, self.status, self.silent = plugin, "default", 200, False
        self.gate, self.prompts, self.in_flight, self.most, self.aborted = asyncio.Event(), [], 0, 0, []
        self.loaded = asyncio.Event()
        self.routes = b""
        self.gate.set()
        self.loaded.set()

    async def handle(self, request):
        body = await request.json() if request.method == "POST" else {}
        if self.silent:
            await asyncio.Event().wait()
        if request.path.startswith("/jaxrl") and not self.plugin:
            raise web.HTTPNotFound
        if request.path == "/generate":
            return await self.generate(body["input_ids"])
        if "weight_version" in body:
            await self.loaded.wait()
        self.version = body.get("weight_version", self.version)
        self.aborted += [body["rid"]] if "rid" in body else []
        return web.json_response({"protocol": PROTOCOL, "boot": "a", "ready": True})

    async def generate(self, prompt):
        self.prompts.append(prompt[0])
        self.in_flight += 1
        self.most = max(self.most, self.in_flight)
        try:
            await self.gate.wait()
        finally:
            self.in_flight -= 1
        about = {"output_token_logprobs": [[-1.0, prompt[0], None]], "weight_version": self.version}
        about["routed_experts"] = base64.b64encode(self.routes).decode()
        return web.json_response({"meta_info": about}, status=self.status)


@asynccontextmanager
async def fleet_of(*mocks, replay=None, **settings):
    async def call(store, version):
        done = asyncio.get_running_loop().create_future()
        done.set_result(SimpleNamespace(version=version))
        return done

    async with AsyncExitStack() as stack, asyncio.timeout(120):
        urls = []
        for mock in mocks:
            runner = web.ServerRunner(web.Server(mock.handle, handler_cancellation=True), shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
            stack.push_async_callback(runner.cleanup)
            urls.append(f"http://127.0.0.1:{runner.addresses[0][1]}")
        config, store_manager = SGLangConfig(**settings), SimpleNamespace(url="store", add=id, unneeded=id, remove=id)
        fleet = await stack.enter_async_context(Fleet(lambda: list(urls), DesiredState("store", id, True), config))
        await fleet.wait_for_servers(everyone=True)
        sampler = FleetSampler(call, fleet, store_manager, config, (), str, replay)
        stack.push_async_callback(sampler.close)
        await sampler.publish(0)
        await sampler.ready(0)
        await fleet.until(lambda: fleet.settled)
        yield sampler, urls


def ask(sampler, draw, sample=0):
    return asyncio.ensure_future(sampler.generate(np.array([draw]), Sampling(1), (0, 1, draw, sample, 0)))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def scenario(test):
    return lambda: asyncio.run(test())


@scenario
async def test_2400_requests_are_in_flight_at_once_and_none_is_lost():
    mocks = [Mock() for _ in range(3)]
    async with fleet_of(*mocks, concurrency=800) as (sampler, _):
        for mock in mocks:
            mock.gate.clear()
        asked = [ask(sampler, draw, sample) for draw in range(400) for sample in range(8)]
        await until(lambda: sum(mock.in_flight for mock in mocks) == 2400)
        for mock in mocks:
            mock.gate.set()
        answers = await asyncio.gather(*asked)
        assert sampler.take_metrics()["fleet/retries"] == 0
    assert [answer.response.tolist() for answer in answers] == [[draw] for draw in range(400) for _ in range(8)]
    assert [mock.most for mock in mocks] == [800] * 3
    # Each group stayed on one server.
    assert sorted((draw, n) for m in mocks for draw, n in Counter(m.prompts).items()) == [(d, 8) for d in range(400)]


@scenario
async def test_after_a_newer_version_an_earlier_one_is_waited_for_and_sampled():
    async with fleet_of(Mock()) as (sampler, _):
        for version in (1, 0, 1):  # as in a run that resumes after step 1, and still lacks line 0
            await sampler.publish(version)
            await sampler.ready(version)
            assert (await sampler.generate(np.array([5]), Sampling(1), (0, 0, 0, 0, 0))).versions == [version]


@scenario
async def test_a_busy_server_is_passed_over():
    slow, fast = Mock(), Mock()
    async with fleet_of(slow, fast) as (sampler, _):
        slow.gate.clear()
        stuck = ask(sampler, 0)
        for draw in range(1, 6):
            await ask(sampler, draw)
        assert (slow.prompts, fast.prompts) == ([0], [1, 2, 3, 4, 5])
        stuck.cancel()
        await until(lambda: slow.aborted)


@scenario
async def test_the_first_server_to_load_leaves_work_for_the_others():
    mocks = [Mock() for _ in range(4)]
    async with fleet_of(*mocks) as (sampler, _):
        for mock in mocks:
            mock.gate.clear()
            mock.loaded.clear()
        await sampler.publish(1)
        await sampler.ready(1)
        asked = [ask(sampler, draw, sample) for draw in range(8) for sample in range(4)]
        for mock in mocks:
            mock.loaded.set()
            await until(lambda mock=mock: mock.in_flight)
        for mock in mocks:
            mock.gate.set()
        assert {answer.versions[0] for answer in await asyncio.gather(*asked)} == {1}
    assert [len(mock.prompts) for mock in mocks] == [8] * 4


@scenario
async def test_a_server_that_keeps_failing_costs_no_request_while_another_is_only_busy():
    bad, busy = Mock(), Mock()
    async with fleet_of(bad, busy, concurrency=4, retries=1) as (sampler, _):
        bad.status = 500
        busy.gate.clear()
        asked = [ask(sampler, draw) for draw in range(12)]
        await until(lambda: len(bad.prompts) > 4)
        busy.gate.set()
        assert [answer.response[0] for answer in await asyncio.gather(*asked)] == list(range(12))


@pytest.mark.parametrize("fault", ["silent", "slow", "error", "other weights", "unlisted"])
def test_a_faulty_servers_requests_go_elsewhere(fault):
    async def run():
        bad, good = Mock(), Mock()
        async with fleet_of(bad, good, silence=1, request_timeout=2 if fault == "slow" else 100) as (sampler, urls):
            bad.gate.clear()
            asked = ask(sampler, 7)
            await until(lambda: bad.prompts)
            bad.silent, bad.status = fault == "silent", 500 if fault == "error" else 200
            if fault == "other weights":
                bad.version = "default"
            if fault in ("error", "other weights"):
                bad.gate.set()
            if fault == "unlisted":
                del urls[0]
            assert (await asked).response.tolist() == [7]
            assert (good.prompts, sampler.take_metrics()["fleet/retries"]) == ([7], 1)

    asyncio.run(run())


def test_a_server_that_records_no_routes_is_dropped_and_nothing_of_its_is_trained_on(caplog):
    async def run():
        bad, good = Mock(), Mock()
        bad.routes = bytes([0, 0])
        good.routes = bytes([0, 3])
        async with fleet_of(bad, good, replay=RouteReader(layers=1, top_k=2, experts=4)) as (sampler, urls):
            answers = await asyncio.gather(*(ask(sampler, draw) for draw in range(4)))
            assert bad.prompts and [answer.routes.tolist() for answer in answers] == [[[[0, 3]]]] * 4
            await until(lambda: f"Dropped the server {urls[0]}: its routes repeat an expert" in caplog.text)

    asyncio.run(run())


@pytest.mark.parametrize(("status", "attempts"), [(500, 2), (400, 1)])
def test_a_request_that_keeps_failing_is_given_up(status, attempts):
    async def run():
        mock = Mock()
        async with fleet_of(mock, retries=1) as (sampler, _):
            mock.status = status
            with pytest.raises(EpisodeFailed, match=f"answered {status}"):
                await ask(sampler, 1)
        assert len(mock.prompts) == attempts

    asyncio.run(run())


@scenario
async def test_with_no_server_the_wait_is_bounded():
    mock = Mock()
    async with fleet_of(mock, silence=0.5, patience=1) as (sampler, urls):
        mock.silent = True
        with pytest.raises(Stopped, match=f"sglang.patience.*{urls[0]}: /jaxrl/state gave no answer"):
            await ask(sampler, 1)


@scenario
async def test_a_server_without_the_plugin_is_refused_by_name():
    with pytest.raises(UserError, match=r"server http://127.0.0.1:\d+: it does not have jaxrl's plugin"):
        async with fleet_of(Mock(), Mock(plugin=False)):
            pass


def test_a_list_of_servers_is_read_as_people_type_it(tmp_path, caplog):
    listing = Listing(("http://a:1/",), str(tmp_path / "later" / "*.txt"))
    assert listing() == ["http://a:1"]
    (tmp_path / "later").mkdir()
    (tmp_path / "later" / "1.txt").write_bytes("\ufeff# mine\r\n\r\nHTTP://B:2/, c:3;\thttp://a:1 # again\r\n".encode())
    assert listing() == ["http://a:1", "http://b:2", "http://c:3"]
    (tmp_path / "later" / "2.txt").write_text("\nservers\n")
    assert listing() == ["http://a:1", "http://b:2", "http://c:3"]
    with pytest.raises(UserError, match=r"2.txt, line 2: 'servers'"):
        Listing((), str(tmp_path / "later" / "*.txt"))
