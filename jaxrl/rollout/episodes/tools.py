"""Function calling in the model's own format, with the Python functions of `rollout.episode_args` as the tools."""

from functools import cached_property, partial
from typing import Any

from jaxrl.data.messages import tool_name
from jaxrl.data.types import Problem, ToolSchema
from jaxrl.errors import UserError
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes.kind import EpisodeKind
from jaxrl.rollout.toolbox import Tool, load_tools, run_calls
from jaxrl.rollout.turns import Turns
from jaxrl.rollout.types import Episode, Limits, Trajectory

_DEFAULTS: dict[str, Any] = {"tools": [], "max_turns": 8, "on_error": "reply"}


async def call_tools(
    sampler: Turns, problem: Problem, tools: dict[str, Tool], max_turns: int, drop_on_error: bool
) -> Trajectory:
    """Answers each turn's calls, until the model makes none, is cut off or has had `max_turns`."""
    offered = {name: tools[name] for name in map(tool_name, problem.tools)}
    sequence = await sampler.generate(problem.tokens)
    for _ in range(max_turns - 1):
        calls = sampler.tool_calls(sequence, problem.tools)
        if not calls:
            break
        sequence = await sampler.reply(sequence, await run_calls(calls, offered, drop_on_error=drop_on_error))
    return Trajectory((sequence,))


class Tools(EpisodeKind):
    def load(self, *, evaluating: bool = False) -> Episode:
        arguments: dict[str, Any] = _DEFAULTS | self.config.rollout.episode_args
        drop_on_error = arguments["on_error"] == "drop"
        return partial(call_tools, tools=self._tools, max_turns=arguments["max_turns"], drop_on_error=drop_on_error)

    def limits(self, prompt: int, *, evaluating: bool = False) -> Limits:
        response = self.max_new_tokens(evaluating=evaluating)
        # A later turn's prompt is the whole sequence so far.
        return Limits(prompt=prompt + response - 1, sequence=prompt + response, sequences=1, budget=response)

    def tool_schemas(self) -> list[ToolSchema]:
        return [tool.schema for tool in self._tools.values()]

    def check_settings(self) -> None:
        arguments = _DEFAULTS | self.config.rollout.episode_args
        for name in arguments.keys() - _DEFAULTS.keys():
            raise UserError(f"The episode `tools` takes {', '.join(_DEFAULTS)} in rollout.episode_args; got `{name}`.")
        max_turns = arguments["max_turns"]
        if type(max_turns) is not int or max_turns < 1:
            raise UserError(f"max_turns in rollout.episode_args must be a whole number from 1; got {max_turns!r}.")
        if arguments["on_error"] not in ("reply", "drop"):
            raise UserError(f"on_error in rollout.episode_args must be reply or drop; got {arguments['on_error']!r}.")

    def check_chat(self, chat: Chat) -> None:
        chat.check_tools()
        chat.check_second_turn("tool")

    @cached_property
    def _tools(self) -> dict[str, Tool]:
        specs = self.config.rollout.episode_args.get("tools")
        if not specs or not isinstance(specs, list | tuple):
            raise UserError(
                "The episode `tools` needs a list of functions, as in "
                f'rollout.episode_args={{"tools": ["tools.py:search"]}}; got {specs!r:.80}.'
            )
        return load_tools(specs)
