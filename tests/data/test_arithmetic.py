import hashlib
import re
from collections import Counter

from jaxrl.data.arithmetic import arithmetic_rows


def sums(split):
    found = [re.fullmatch(r"What is (\d+) ([-+x]) (\d+)\?", row["question"]) for row in arithmetic_rows(split)]
    return [(int(match[1]), match[2], int(match[3])) for match in found]


def test_labels_are_right():
    for split in ("train", "test"):
        for (a, sign, b), row in zip(sums(split), arithmetic_rows(split), strict=True):
            assert row["answer"] == str(eval(f"{a} {sign.replace('x', '*')} {b}"))


def test_train_is_everything_but_the_test_questions_and_their_swaps():
    train, test = sums("train"), sums("test")
    swaps = {(b, sign, a) for a, sign, b in test if sign in "+x"}
    everything = {(a, sign, b) for a in range(50) for b in range(10) for sign in "+-x"}
    assert len(test) == len(set(test)) == 200
    assert sorted(train) == sorted(everything - set(test) - swaps)


def test_the_test_split_is_spread_evenly():
    test = sums("test")
    # Three standard deviations of a uniform draw.
    assert all(47 <= count <= 87 for count in Counter(sign for _, sign, _ in test).values())
    assert abs(sum(a + b for a, _, b in test) / 200 - 29) < 3.1


def test_the_test_split_never_changes():
    questions = "".join(row["question"] for row in arithmetic_rows("test"))
    assert hashlib.sha256(questions.encode()).hexdigest()[:12] == "6f1407473b33"
