"""Each command tries its fused GPU kernels before it reads a weight. tests/kernels/test_gpu.py has the trials."""

import json

import pytest

from jaxrl import cli
from jaxrl.models import kernel_checks, weights
from jaxrl.planning import shapes
from tests import tiny_runs
from tests.data.supervised.marking import chat


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Runs a command as if on a GPU where no fused kernel starts, and returns its last line."""
    monkeypatch.setattr(shapes, "uses_fused_kernels", lambda _, setting: setting == "fused")
    monkeypatch.setattr(kernel_checks, "_fault", lambda *_: "It could not start.")
    monkeypatch.setattr(weights, "load", lambda *_: pytest.fail("a weight was read"))

    def refusal(*arguments):
        with tiny_runs.on_devices(1):
            assert cli.main(list(arguments)) == 1
        line = capsys.readouterr().err.splitlines()[-1]
        assert "Set model.gpu_kernels=xla" in line
        return line

    return refusal


@pytest.mark.parametrize(
    ("command", "dtype", "kernel"),
    [
        ("train", "bfloat16", "attention"),
        ("train", "float32", "paged attention"),  # Training in float32 is plain.
        ("eval", "bfloat16", "paged attention"),
    ],
)
def test_a_run_stops(refusal, tiny_folder, task, tmp_path, command, dtype, kernel):
    flags = tiny_runs.flags(tiny_folder, task, tmp_path / "run", model__dtype=dtype)
    assert f"kernel for {kernel} fails" in refusal(command, *flags)


def test_a_held_out_loss_stops(refusal, tiny_folder, tmp_path):
    chats = tmp_path / "chats.jsonl"
    chats.write_text(json.dumps({"messages": chat("1+1", "2")}) + "\n")
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{{ '=' if m.role == 'user' else '</s>' }}{% endfor %}")
    settings = {
        "run_dir": tmp_path / "run",
        "model.path": tiny_folder,
        "model.dtype": "bfloat16",
        "data.train": chats,
        "data.eval": chats,
        "data.chat_template": template,
    }
    flags = (f"--config.{key}={value}" for key, value in settings.items())
    assert "kernel for attention fails" in refusal("eval", "--config=sft", *flags)


def test_a_server_stops(refusal, tiny_folder):
    assert "kernel for paged attention fails" in refusal("serve", str(tiny_folder), "--port=0")
