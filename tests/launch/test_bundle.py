from jaxrl.config import Config, DataConfig, EvalConfig, KLConfig
from tpu.bundle import named_files


def test_the_files_of_tasks_tools_and_nested_rewards_are_shipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = ["a/tools.py", "b/part.py", "c/rows.py", "d/grader.py", "held_out.csv", "set.csv"]
    for name in [*files, "e/unused.py"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    task = {"train": "c/rows.py:row", "eval": "held_out.csv", "episode_args": {"tools": ["a/tools.py:search"]}}
    task["reward_args"] = {"parts": {"style": {"name": "b/part.py:reward"}}, "rubric": "Mentions main.py: twice"}
    sets = {"hard": {"source": "set.csv", "reward": "d/grader.py:reward"}}
    assert named_files("dapo", Config(tasks={"agent": task}, eval=EvalConfig(sets=sets)), []) == files


def test_a_reference_is_shipped_whole_and_a_run_that_is_fine_tuned_on_without_its_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("trajectories", "checkpoints"):
        (tmp_path / "earlier" / folder).mkdir(parents=True)
    (tmp_path / "earlier/config.json").touch()
    assert named_files("dapo", Config(kl=KLConfig(reference="earlier")), []) == ["earlier"]
    as_data = named_files("sft", Config(data=DataConfig(train="earlier")), [])
    assert as_data == ["earlier/config.json", "earlier/trajectories"]
