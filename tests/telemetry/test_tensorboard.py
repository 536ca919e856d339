"""Event files, read back with TensorBoard's own reader and renderer."""

import json
import logging
import os
import resource
import shutil
import subprocess
import sys
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

import pytest
from etils import epath
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray

from jaxrl import cli
from jaxrl.telemetry.trackers import tensorboard
from jaxrl.telemetry.trackers.background import BackgroundTracker
from tests import tiny_runs
from tests.launch.bucket import serving
from tests.stored import make

MARKUP = "# Title\n\n```\n![x](x.png) </pre><img src=x> **bold** | &amp;\n```\n\t[link](x) $a_1 < b_2$ 答"


def read(folder):
    """Returns the steps and values of each tag."""
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def job(folder, steps, loss, responses=()):
    with closing(BackgroundTracker(tensorboard.TensorBoardTracker(epath.Path(folder)))) as tracker:
        for step in steps:
            tracker.log({"step": step, "loss": loss}, responses)


@pytest.fixture
def sample(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/format_1", tmp_path / "sample"))
    with tiny_runs.on_devices(1):
        yield


def assert_has_every_number(run, after):
    expected = {}
    for line in tiny_runs.lines(run / "metrics.jsonl"):
        for key, value in line.items():
            if line["step"] > after and key != "step" and isinstance(value, int | float):
                expected.setdefault(key, []).append((line["step"], pytest.approx(value, rel=1e-6)))
    found = read(run / "tensorboard")
    tables = found.pop("responses", [])
    assert "loss" in found and found == expected
    return tables


def test_a_language_run_logs_every_number_and_its_responses_once_across_a_resume(sample):
    settings = make.LANGUAGE | {"telemetry.tensorboard": True, "wandb.samples": 4, "wandb.samples_every": 2}
    assert cli.main(make.command("grpo", settings, steps=4, data__eval="")) == 0
    shutil.rmtree("run/checkpoints/4")
    assert cli.main(make.command("grpo", settings, steps=5, data__eval="")) == 0
    ((step, table),) = assert_has_every_number(Path("run"), after=2)
    assert step == 4 and table.shape == (1 + 4, 6) and table[0, 1] == b"response"


def test_an_atari_run_logs_every_number(sample):
    pytest.importorskip("ale_py", reason="needs the atari extra")
    assert cli.main(make.command("appo_latency", make.ATARI, steps=24, telemetry__tensorboard=True)) == 0
    assert assert_has_every_number(Path("atari"), after=8) == []


def test_each_resume_replaces_the_steps_from_its_first_on(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "FILE_BYTES", 150)
    job(tmp_path, range(12), 1.0)
    newest = max(tmp_path.iterdir())
    newest.write_bytes(newest.read_bytes()[:-5])  # as a kill might leave it
    job(tmp_path, range(3, 6), 2.0)
    job(tmp_path, range(5, 7), 3.0)
    assert read(tmp_path) == {"loss": list(enumerate([1, 1, 1, 2, 2, 3, 3]))}
    job(tmp_path, range(1), 4.0)
    assert read(tmp_path) == {"loss": [(0, 4)]}


class Rendered(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("markdown", [True, False])
def test_a_models_text_is_shown_as_it_is(tmp_path, markdown):
    job(tmp_path, [1], 0.0, [{"prompt": MARKUP, "response": "ok", "answer": [1, "<b>"], "reward": 0.5}])
    ((_, table),) = read(tmp_path)["responses"]
    page = Rendered(text_array_to_html(table, markdown))
    assert page.tags <= {"table", "tbody", "tr", "td", "p", "pre"}
    assert {MARKUP, "ok", "[1, '<b>']", "0.5"} <= set(page.texts)


def test_a_write_that_a_full_disk_cut_short_is_made_good_by_the_next(tmp_path):
    tracker = tensorboard.TensorBoardTracker(epath.Path(tmp_path))
    tracker.start()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
            tracker.log({"step": 1, "loss": 1.0}, ())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    tracker.log({"step": 2, "loss": 2.0}, ())
    assert read(tmp_path) == {"loss": [(1, 1), (2, 2)]}


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("jaxrl"), "warning", lambda text, *values: warnings.append(text % values))
    (tmp_path / "file").touch()
    job(tmp_path / "file", range(3), 1.0)
    (warning,) = warnings
    assert warning.startswith("TensorBoard failed") and "Training is not affected" in warning


IN_A_BUCKET = """
import json, sys
from etils import epath
from jaxrl.telemetry.trackers.tensorboard import TensorBoardTracker

for steps, loss in ((range(4), 1.0), (range(2, 3), 2.0)):
    tracker = TensorBoardTracker(epath.Path("gs://bucket/run/tensorboard"))
    tracker.start()
    for step in steps:
        tracker.log({"step": step, "loss": loss}, [{"response": "text"}])
print(json.dumps([name for name in ("torch", "tensorflow") if name in sys.modules]))
"""


def test_a_bucket_gets_the_same_events_and_neither_torch_nor_tensorflow_is_imported(tmp_path):
    for name in ("torch", "tensorflow"):  # so that an attempt to import one would succeed
        (tmp_path / f"{name}.py").touch()
    with serving() as bucket:
        environment = os.environ | bucket.environment(tmp_path) | {"PYTHONPATH": str(tmp_path)}
        environment["EPATH_USE_TF"] = "0"  # epath itself prefers TensorFlow's file system, where there is one
        command = [sys.executable, "-c", IN_A_BUCKET]
        imported = subprocess.check_output(command, env=environment, cwd=tiny_runs.ROOT, timeout=200)
        (tmp_path / "copy").mkdir()
        for name, content in bucket.files("run/tensorboard/").items():
            (tmp_path / "copy" / name).write_bytes(content)
    assert json.loads(imported) == []
    assert read(tmp_path / "copy")["loss"] == [(0, 1), (1, 1), (2, 2)]
