"""An example of tool use: the model may end a turn with `<calc>EXPRESSION</calc>`, and is told the result."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from fractions import Fraction

from jaxrl.data.types import Problem
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes.kind import EpisodeKind
from jaxrl.rollout.turns import Turns
from jaxrl.rollout.types import Episode, Limits, Trajectory

_CALL = re.compile(r"<calc>([^<]*)</calc>")
# Operators as models and the built-in task write them.
_SPELLINGS = str.maketrans({"^": "**", "x": "*", "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/"})
_ARITHMETIC = re.compile(r"[0-9.eE+\-*/%()\s]+")
_REFUSAL = "error: only numbers, brackets, + - * / // % and whole powers are allowed"
_MOST_CHARACTERS = 200
_MOST_BITS = 4096
_OPERATORS: dict[type, Callable[..., Fraction | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


async def calculator(sampler: Turns, problem: Problem, max_calls: int = 4) -> Trajectory:
    """Answers each turn's last call, until the model makes none, is cut off or has made `max_calls`."""
    sequence = await sampler.generate(problem.tokens)
    for _ in range(max_calls):
        calls = _CALL.findall(sampler.last_turn(sequence))
        if sequence.finish_reason != "stop" or not calls:
            break
        sequence = await sampler.reply(sequence, f"<result>{calculate(calls[-1])}</result>")
    return Trajectory((sequence,))


class Calculator(EpisodeKind):
    def load(self, *, evaluating: bool = False) -> Episode:
        return self.bind_arguments(calculator)

    def limits(self, prompt: int, *, evaluating: bool = False) -> Limits:
        response = self.max_new_tokens(evaluating=evaluating)
        # A later turn's prompt is the whole sequence so far.
        return Limits(prompt=prompt + response - 1, sequence=prompt + response, sequences=1, budget=response)

    def check_chat(self, chat: Chat) -> None:
        chat.check_second_turn()

    def prompt_warnings(self, example: str) -> Iterator[str]:
        if "<calc>" not in example:
            yield "This prompt does not tell the model about `<calc>`. Set data.system_prompt."


def calculate(expression: str) -> str:
    """Does exact arithmetic on numbers, and nothing else. A mistake is answered in words, for the model to read."""
    if len(expression) > _MOST_CHARACTERS:
        return "error: too long"
    expression = expression.strip().translate(_SPELLINGS)
    if not _ARITHMETIC.fullmatch(expression):
        return _REFUSAL  # Python's parser would print warnings about some other text
    try:
        value = _evaluate(ast.parse(expression, mode="eval").body)
        return str(value) if value.denominator == 1 else f"{float(value):.12g}"
    except ZeroDivisionError:
        return "error: division by zero"
    except OverflowError:
        return "error: too large"
    except (SyntaxError, ValueError):
        return _REFUSAL


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=number) if type(number) in (int, float):
            return Fraction(str(number))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            return Fraction(_OPERATORS[type(sign)](_evaluate(operand)))
        case ast.BinOp(op=op) if type(op) in _OPERATORS:
            left = _evaluate(node.left)
            right = _evaluate(node.right)
            power = isinstance(op, ast.Pow)
            if power and right.denominator != 1:
                raise ValueError
            result_bits = _bits(left) * abs(right) if power else _bits(left) + _bits(right)
            if result_bits > _MOST_BITS:
                raise OverflowError
            return Fraction(_OPERATORS[type(op)](left, right))
    raise ValueError


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())
