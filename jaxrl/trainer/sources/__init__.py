"""Where batches come from: `rollouts.py` samples and scores them, and `supervised.py` reads them. Each has a setup."""

from jaxrl.config import Config
from jaxrl.trainer.sources.rollout_setup import RolloutSetup
from jaxrl.trainer.sources.supervised_setup import SupervisedSetup
from jaxrl.trainer.sources.types import Setup


def prepare_source(config: Config) -> Setup:
    """Does what the source needs done before JAX starts."""
    return SupervisedSetup() if config.sft.enabled else RolloutSetup(config)
