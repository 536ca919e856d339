"""A whole GRPO step of four-turn tool episodes against TRL's: 4 prompts x 8 episodes, each with three tool results.

Every turn is a thought and a call, and the fourth call is left unanswered. Questions, thoughts and results have
log-normal lengths. The tool answers at once, so nothing is gained by sampling while it runs. Both sides get the same
results, in the order of their own calls, so each step has exactly as many tokens on both.
"""

from collections.abc import Iterator

from benchmarks import grpo
from benchmarks.environments import Failed
from benchmarks.harness import Bench
from benchmarks.peers import search
from benchmarks.table import Line, ratio

TARGET = 4
TURNS = 4
SIZE = {"width": 384, "layers": 3}  # as in the `long` row
SMOKE_SIZE = {"width": 128, "layers": 1}
END = "<|im_end|>"
_QUERY = range(search.LONGEST_THOUGHT + 1, search.CLASSES)
# A call's tokens. A number stands for any word of that class.
CALL = (
    *("<tool_call>", '{"', "name", '": "', "search", '", "', "arguments", '": {"', "query", '":"'),
    *_QUERY,
    *('"}}', "</tool_call>", END),
)
_MOST_TOKENS = 672  # No episode reaches it.


def row(bench: Bench) -> Iterator[Line]:
    size = SMOKE_SIZE if bench.smoke else SIZE
    made = bench.call("a model that calls tools", "benchmarks.tool_model", {"folder": str(bench.folder()), **size})
    work = grpo.Work("tool episodes", made["model"], made["data"], _MOST_TOKENS, turns=TURNS)
    if bench.smoke:
        work = work._replace(prompts=1, samples=2)
    peers = [grpo.theirs(bench, work, "trl")] if bench.peers else []
    ours, *others = grpo.take_turns(bench, grpo.ours(bench, work), *peers)
    wanted = [_sampled_tokens(work, step) for step in range(1, bench.steps + 1)]
    _check("jaxrl sampled", ours.tokens, wanted)
    line = Line(f"GRPO step, tool episodes of {TURNS} turns", str(ours), target=f"{TARGET}x TRL")
    for theirs in others:
        _check("TRL sampled", theirs.tokens, wanted)
        lengths = [round(mean * work.prompts * work.samples) for mean in ours.each("response/length")]
        _check("With the tool's results, TRL had", theirs.each("tokens/in_responses"), lengths)
        speed, text = ratio(theirs.seconds, ours.seconds)
        line = line._replace(against=f"TRL: {theirs}", ratio=text, met=speed >= TARGET)
    yield line


def _sampled_tokens(work: grpo.Work, steps_before: int) -> int:
    """Of a step in which every episode has all its turns, and the tool answers every call."""
    calls = work.prompts * work.samples * (TURNS - 1)
    questions = [search.question(steps_before * work.prompts + i) for i in range(work.prompts)]
    results = [search.result(steps_before * calls + i) for i in range(calls)]
    return sum(search.thought_after(message) + len(CALL) for message in questions * work.samples + results)


def _check(what: str, found: list[float], wanted: list[int]) -> None:
    if found != wanted:
        raise Failed(f"{what} {found} tokens in its steps, where {wanted} were expected.")
