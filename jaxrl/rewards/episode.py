"""The `episode` reward: what the episode itself returned."""

from collections.abc import Mapping

from jaxrl.config import RewardConfig
from jaxrl.rewards.arguments import refuse_arguments
from jaxrl.rewards.grader import Grader, RewardFailed
from jaxrl.rewards.types import Response, Score


class EpisodeScore(Grader):
    uses_episode_score = True

    def __init__(self, config: RewardConfig, inner: Mapping[str, Grader]) -> None:
        refuse_arguments(config)

    async def score(self, response: Response) -> Score:
        if response.episode_score is None:
            raise RewardFailed("episode: the episode returned no reward")
        return response.episode_score
