"""A run's logs are written in the background."""

import threading

import pytest

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.runs.resume import Progress
from jaxrl.runs.run import Run, Wording
from jaxrl.runs.run_folder import RunFolder


def open_run(folder):
    run = Run(RunFolder(str(folder)), Config(), Progress(step=1), Wording("", "", str))
    run.describe({"settings": {}})
    return run


@pytest.mark.parametrize("ending", ["checkpoint", "close"])
def test_a_slow_write_holds_up_no_step_but_a_checkpoint_and_the_end_wait_for_it(tmp_path, ending):
    may_write = threading.Event()
    with open_run(tmp_path) as run:
        run.log_responses(1, lambda: [{"waited": may_write.wait(10)}])
        run.log({})
        assert not list(run.folder.metrics())
        threading.Timer(0.05, may_write.set).start()
        if ending == "checkpoint":
            with run.saving():
                assert len(list(run.folder.metrics())) == 1
    assert len(list(run.folder.metrics())) == 1
    assert (tmp_path / "trajectories/step_000001.jsonl").read_text() == '{"waited": true}\n'


def test_no_checkpoint_and_no_line_follows_a_write_that_failed(tmp_path):
    may_write = threading.Event()
    with open_run(tmp_path) as run:
        (tmp_path / "trajectories").touch()
        run.log_responses(1, lambda: [{"waited": may_write.wait(10)}])
        run.log({})
        may_write.set()
        for _ in range(2):
            with pytest.raises(UserError, match="Cannot write"), run.saving():
                pytest.fail("It saved.")
    assert not list(run.folder.metrics())
