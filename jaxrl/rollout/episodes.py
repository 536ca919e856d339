"""Episodes: async functions from a sampler and a problem to a trajectory."""

from jaxrl.data.types import Problem
from jaxrl.rollout.types import Sampler, Sampling, Trajectory


async def single_turn(sampler: Sampler, problem: Problem, sampling: Sampling, key: tuple[int, ...]) -> Trajectory:
    return Trajectory((await sampler.generate(problem.tokens, sampling, (*key, 0)),))
