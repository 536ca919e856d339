"""One response to the prompt."""

from jaxrl.data.types import Problem
from jaxrl.rollout.episodes.kind import EpisodeKind
from jaxrl.rollout.turns import Turns
from jaxrl.rollout.types import Episode, Limits, Trajectory


async def single_turn(sampler: Turns, problem: Problem) -> Trajectory:
    return Trajectory((await sampler.generate(problem.tokens),))


class SingleTurn(EpisodeKind):
    def load(self, *, evaluating: bool = False) -> Episode:
        self.refuse_arguments()
        return single_turn

    def limits(self, prompt: int, *, evaluating: bool = False) -> Limits:
        response = self.max_new_tokens(evaluating=evaluating)
        return Limits(prompt=prompt, sequence=prompt + response, sequences=1, budget=response)
