"""The built-in task: one operation on two operands under 50."""

import hashlib
import operator
from itertools import product

OPERATIONS = {"+": operator.add, "-": operator.sub, "x": operator.mul}
TEST_SIZE = 200


def arithmetic_rows(split: str) -> list[dict[str, str]]:
    # Ordering by hash is a uniform shuffle that no seed or library version changes.
    sums = sorted(product(range(50), OPERATIONS, range(50)), key=lambda s: hashlib.sha256(repr(s).encode()).digest())
    test = sums[:TEST_SIZE]
    held_out = {*test, *((b, sign, a) for a, sign, b in test if sign != "-")}
    chosen = test if split == "test" else [s for s in sums if s not in held_out]
    return [{"question": f"What is {a} {sign} {b}?", "answer": str(OPERATIONS[sign](a, b))} for a, sign, b in chosen]
