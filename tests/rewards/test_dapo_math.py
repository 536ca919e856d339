import pyarrow.parquet as pq
import pytest

from jaxrl.config import RewardConfig
from jaxrl.data.dapo_math import DAPO_PROMPT_TEMPLATE
from jaxrl.rewards.dapo_math import dapo_math
from jaxrl.rewards.scoring import Scorer
from jaxrl.rewards.types import Response, Score


@pytest.mark.parametrize(
    ("text", "label", "reward"),
    [
        ("Answer: 25", "025", 1),
        ("Answer: 025", "025", 1),
        ("Answer: 51", "51.0", 1),
        ("Answer: 0", "000", 1),
        ("Answer: 100", "100.00", 1),
        ("Answer: 1", "100.00", -1),
        ("Answer: 1250", "1.250E+03", 1),
        ("Answer: -12345.25", "\N{MINUS SIGN}12,345.25", 1),
        ("Answer: 3.5", "\uff13\uff0e\uff15", 1),
        ("Answer: 125", "0.125", -1),
        ("Answer: 3\nANSWER : 4\nDone.", "4", 1),
        ("Answer: 4\nanswer: 3", "4", -1),
        ("Answer: Answer:\n4", "4", 1),
        (r"\boxed{4}", "4", -1),
        ("Answer: 4\n" + "x" * 290, "4", 1),
        ("Answer: 4\n" + "x" * 291, "4", -1),
        ("Answer: x = y = 1,000 dollars", "1000", 1),
        (r"Answer: so $\boxed{\frac12}$ or $3$", r"\frac{1}{2}", 1),
        (r"Answer: \textbf{90}^\circ", "90", 1),
        (r"Answer: \$ \sqrt2", r"\sqrt{2}", 1),
        ("Answer: (1,2)", "(12)", -1),
        ("Answer: 0.5", "1/2", -1),
        ("Answer:", "feet", -1),
    ],
)
def test_rules(text, label, reward):
    assert dapo_math(Response(text, [], "stop", label, {})) == reward


def test_a_wrong_answer_is_minus_one_and_not_correct(score_all):
    scorer = Scorer(RewardConfig(name="dapo_math"))
    assert score_all(scorer, [("Answer: 1", "1"), ("Answer: 2", "1")]) == [Score(1, True, {}), Score(-1, False, {})]
    scorer.close()


@pytest.mark.parametrize("name", ["dapo/dapo_math_17k_verl.parquet", "aime/aime24_verl.parquet"])
def test_gold_answers_in_the_format_that_the_prompt_asks_for(shared_data, name):
    assert "{prompt}" in DAPO_PROMPT_TEMPLATE
    form = DAPO_PROMPT_TEMPLATE.splitlines()[-1]
    for cell in pq.read_table(shared_data / name)["reward_model"].to_pylist():
        label = cell["ground_truth"]
        for offset, reward in ((0, 1), (1, -1)):
            text = "Working.\n" + form.replace("<your answer>", str(int(label) + offset))
            assert dapo_math(Response(text, [], "stop", label, {})) == reward
