import json
import subprocess
import sys
from pathlib import Path

import pytest

from jaxrl.config import RewardConfig
from jaxrl.errors import UserError
from jaxrl.rewards.grade import grade_file


def printed(capsys):
    out, err = capsys.readouterr()
    return [json.loads(line) for line in out.splitlines()], err


def test_one_line_per_row_with_failures_apart_from_wrong_answers(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("Response;Answer\nAnswer: 25;025\n;4\nAnswer: 1;\n")
    assert grade_file(str(tmp_path / "rows.csv"), RewardConfig("dapo_math")) == 1
    assert printed(capsys) == (
        [
            {"correct": True, "reward": 1},
            {"correct": False, "reward": -1},
            {"correct": False, "reward": None, "error": "the label is empty"},
        ],
        "1 of 3 correct (33.3%); 1 could not be scored.\n",
    )


def test_rows_stay_in_order_and_a_rewards_prints_stay_out_of_them(tmp_path, capsys):
    (tmp_path / "slow.py").write_text(
        "import time\nprint('loading')\n"
        "def reward(r):\n    print('scoring')\n    time.sleep(0.02 * (r.row['id'] % 2))\n"
        "    return {'reward': 1, 'id': r.row['id']}"
    )
    (tmp_path / "rows.json").write_text(json.dumps([{"response": "a", "id": index} for index in range(30)]))
    assert grade_file(str(tmp_path / "rows.json"), RewardConfig(f"{tmp_path}/slow.py:reward", concurrency=3)) == 0
    assert printed(capsys)[0] == [{"correct": True, "reward": 1, "id": index} for index in range(30)]


@pytest.mark.parametrize("state", ["", "CALLS.append(1); "])
def test_what_a_rewards_subprocess_prints_stays_out_of_the_commands_output(tmp_path, state):
    (tmp_path / "r.py").write_text(f"import os\nCALLS = []\ndef reward(r): {state}return os.system('echo noise') + 1")
    (tmp_path / "rows.jsonl").write_text('{"response": "a"}')
    # With state, and its file loaded here, the reward runs in the command's own process.
    program = f"from jaxrl import cli, user_code; user_code.load_function('{tmp_path}/r.py:reward'); exit(cli.main())"
    command = [sys.executable, "-c", program, "grade", tmp_path / "rows.jsonl", f"--reward={tmp_path}/r.py:reward"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert result.stdout == '{"correct": true, "reward": 1.0}\n'
    assert "noise" in result.stderr
    assert ("trainer's process" in result.stderr) == bool(state)


def test_tokens_and_finish_reason_reach_the_reward_from_csv(tmp_path, capsys):
    (tmp_path / "r.py").write_text("reward = lambda r: sum(r.tokens) * (r.finish_reason == 'length')")
    (tmp_path / "rows.csv").write_text('Response,Tokens,Finish Reason\na,"[3, 4]",Length\n')
    grade_file(str(tmp_path / "rows.csv"), RewardConfig(f"{tmp_path}/r.py:reward"))
    assert printed(capsys)[0] == [{"correct": True, "reward": 7}]


def test_each_fault_of_a_reward_is_told_and_counted_apart_from_wrong_answers(tmp_path, capsys):
    (tmp_path / "r.py").write_text("import time\nreward = lambda r: eval(r.text)")
    faults = {
        "1 / 0": "ZeroDivisionError: division by zero (r.py, line 2)",
        "time.sleep(60)": "timed out after 1 s (reward.timeout)",
        "float('nan')": "got nan",
        "-float('inf')": "got -inf",
        "None": "got None",
        "'yes'": "got 'yes'",
    }
    (tmp_path / "rows.json").write_text(json.dumps([{"response": text} for text in ("1", "0", *faults)]))
    config = RewardConfig(f"{tmp_path}/r.py:reward", timeout=1, retries=0)
    assert grade_file(str(tmp_path / "rows.json"), config) == 6
    (right, wrong, *failed), summary = printed(capsys)
    assert (right, wrong) == ({"correct": True, "reward": 1}, {"correct": False, "reward": 0})
    for line, cause in zip(failed, faults.values(), strict=True):
        assert line["reward"] is None and line["error"].endswith(cause)
    assert summary == "1 of 8 correct (12.5%); 6 could not be scored.\n"


def test_a_bad_file_prints_no_verdict(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text('{"response": "1", "answer": 1}\n' * 500 + '{"answer": 1}')
    with pytest.raises(UserError, match="line 501: no column `response`"):
        grade_file(str(tmp_path / "rows.jsonl"), RewardConfig("dapo_math"))
    assert printed(capsys) == ([], "")
