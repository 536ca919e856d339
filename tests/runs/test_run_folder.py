import jax
import numpy as np
import pytest

from jaxrl.config import CheckpointConfig
from jaxrl.errors import UserError
from jaxrl.runs import checkpoints
from jaxrl.runs.run_folder import RunFolder


def test_a_path_whose_checkpoints_could_not_be_read_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UserError, match=r"has \[ and \]"):
        RunFolder(str(tmp_path / "g[1]*?#x" / "run")).lock()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["g*?#x", "a b%20[", "é{0}"])
def test_other_odd_paths_work(tmp_path, name):
    folder, weights = RunFolder(str(tmp_path / name)), {"w": jax.numpy.arange(4.0)}
    folder.lock()
    saver = checkpoints.Saver(folder.path, CheckpointConfig())
    saver.save(1, {"params": weights}, {})
    saver.wait()
    np.testing.assert_array_equal(
        checkpoints.read_params(checkpoints.resume_point(folder.path), weights)["w"], range(4)
    )
    folder.unlock()


def test_zeroed_lines_of_a_crashed_host_are_dropped_and_the_rest_kept(tmp_path):
    folder = RunFolder(str(tmp_path))
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 0}\n{"st\0\0\0\0}\n\0\0{"step": 2}\n{"step": 3}\n\0\0\0')
    assert [line["step"] for line in folder.metrics()] == [0, 2, 3]
    assert folder.roll_back(2) and (tmp_path / "metrics.jsonl").read_bytes() == b'{"step": 0}\n{"step": 2}\n'
