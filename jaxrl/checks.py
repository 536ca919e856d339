"""All that can be checked of a config before its files are read: the settings' own rules, and its episode's."""

from collections.abc import Iterator

from jaxrl.config import Config
from jaxrl.config.appo import AppoConfig
from jaxrl.config.tasks import entry_of, held_out_configs, task_configs
from jaxrl.config.validation import check_settings, settings_warnings, warn_of_no_effect
from jaxrl.errors import UserError, naming
from jaxrl.rollout.episodes import episode_kind, unused_kinds


def check_config(config: Config | AppoConfig) -> None:
    """Raises UserError for the first setting that has a bad value or contradicts another."""
    check_settings(config)
    if isinstance(config, Config):
        _check_episodes(config)


def config_warnings(config: Config) -> Iterator[str]:
    """Yields a warning for settings that are probably not meant. They are allowed, since an override may leave them."""
    for name, episode in unused_kinds(config):
        yield from warn_of_no_effect(config, f"rollout.episode={name}", *episode.own_settings)
    yield from settings_warnings(config)


def _check_episodes(config: Config) -> None:
    for name, task in task_configs(config).items():
        with naming(entry_of(config, name)):
            _check_overlong_buffer(task)
            episode_kind(task).check_settings()
    for name, held_out in held_out_configs(config).items():
        with naming(entry_of(config, name)):
            episode_kind(held_out).check_settings()
    for _, unused in unused_kinds(config):
        unused.check_unused()


def _check_overlong_buffer(config: Config) -> None:
    budget = episode_kind(config).response_budget()
    if config.algorithm.overlong_buffer > budget:
        raise UserError(
            f"algorithm.overlong_buffer ({config.algorithm.overlong_buffer}) is longer than the {budget} tokens that "
            "rollout.max_new_tokens allows a trajectory."
        )
