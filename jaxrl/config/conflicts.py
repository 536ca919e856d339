"""Refuses settings that are each valid alone but cannot hold together."""

import math
from urllib.parse import urlsplit

from jaxrl.config.appo import AppoConfig, LatencyConfig, condition
from jaxrl.config.language import AlgorithmConfig, Config, HostsConfig, KLConfig, RolloutConfig, SGLangConfig
from jaxrl.config.supervised import check_supervised
from jaxrl.config.tasks import entry_of, task_configs, task_weights
from jaxrl.config.values import is_user_function
from jaxrl.errors import UserError

_UNUSED_BY_LATENCY_KIND = {"fixed": ("std_ms", "min_ms", "max_ms"), "uniform": ("mean_ms", "std_ms"), "normal": ()}


def check_conflicts(config: Config | AppoConfig) -> None:
    """Raises UserError for the first conflict. The types and ranges must have been checked already."""
    if not config.run_dir:
        raise UserError("run_dir is empty.")
    if not all(str(step).isdecimal() and int(step) > 0 for step in config.telemetry.profile_steps):
        raise UserError("telemetry.profile_steps takes step numbers from 1, such as 3,10.")
    if isinstance(config, AppoConfig):
        _check_atari(config)
    else:
        _check_language(config)


def is_server_url(url: str) -> bool:
    """Whether this is an http or https URL with a host, a valid port if any, and no user name."""
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.username
    except ValueError:
        return False


def _check_language(config: Config) -> None:
    if config.sft.enabled:
        check_supervised(config)
    elif not config.steps:
        raise UserError("steps must be at least 1; got 0.")
    for name, task in task_configs(config).items():
        section = entry_of(config, name) or "data"
        if not task.data.train:
            raise UserError(f"{section}.train is empty: name a file, a hub data set or `arithmetic`.")
        if task.data.replacement and not task.data.shuffle:
            raise UserError(f"{section}.replacement draws at random: it needs {section}.shuffle.")
    if not any(task_weights(config).values()):
        raise UserError("Every weight in `tasks` is 0, so there is nothing to train on.")
    _check_hosts(config.hosts)
    if config.eval.reward_args and config.eval.reward == "":
        raise UserError("eval.reward_args needs eval.reward.")
    if config.rollout.engine == "embedded":
        _check_embedded_sampler(config.rollout)
    elif config.rollout.engine == "sglang":
        _check_fleet(config.rollout, config.sglang, config.weights.store)
    _check_groups(config.algorithm, config.rollout)
    _check_advantage(config)
    _check_objective(config.algorithm)
    _check_kl(config.kl, config.algorithm.advantage)
    if config.importance.mask_old_tokens and not config.rollout.max_staleness:
        raise UserError("importance.mask_old_tokens has no effect at rollout.max_staleness=0.")


def _check_hosts(hosts: HostsConfig) -> None:
    has_valid_index = hosts.index is not None and hosts.count is not None and hosts.index < hosts.count
    if hosts.coordinator not in ("", "auto") and not has_valid_index:
        raise UserError("An explicit hosts.coordinator needs hosts.count, and hosts.index below it.")
    if not hosts.coordinator and hosts.count not in (None, 1):
        raise UserError("hosts.count needs hosts.coordinator.")


def _check_embedded_sampler(rollout: RolloutConfig) -> None:
    if rollout.max_staleness:
        raise UserError(
            "rollout.max_staleness must be 0 with the embedded sampler, which shares the trainer's devices. "
            "Set rollout.engine=sglang."
        )
    for key in ("urls", "urls_file", "oversample"):
        if getattr(rollout, key):
            raise UserError(f"rollout.{key} needs rollout.engine=sglang.")


def _check_fleet(rollout: RolloutConfig, sglang: SGLangConfig, weight_store: str) -> None:
    for url in rollout.urls:
        if not is_server_url(url):
            raise UserError(f"rollout.urls: {url!r} is not of the form http://host:port.")
    if sglang.colocate and rollout.max_staleness:
        raise UserError(
            "sglang.colocate needs rollout.max_staleness=0: the servers have no memory while the trainer runs."
        )
    if sglang.tensor % sglang.expert:
        raise UserError(
            f"sglang.expert ({sglang.expert}) must divide sglang.tensor ({sglang.tensor}), the GPUs of one server."
        )
    if "://" in weight_store and not weight_store.startswith(("gs://", "s3://")):
        raise UserError("weights.store must be a folder, a gs:// URL or an s3:// URL.")


def _check_groups(algorithm: AlgorithmConfig, rollout: RolloutConfig) -> None:
    if algorithm.mini_batches > rollout.prompts_per_step:
        raise UserError(
            f"algorithm.mini_batches ({algorithm.mini_batches}) is more than rollout.prompts_per_step "
            f"({rollout.prompts_per_step}); a mini-batch holds whole groups."
        )
    if rollout.samples_per_prompt == 1 and algorithm.advantage in ("z_score", "mean", "leave_one_out"):
        raise UserError(
            f"algorithm.advantage={algorithm.advantage} compares the responses of a group, so every advantage would "
            "be 0 with rollout.samples_per_prompt=1. Sample more, or use `gae` with a critic."
        )
    if rollout.samples_per_prompt == 1 and algorithm.dynamic_sampling:
        raise UserError("algorithm.dynamic_sampling would drop every group of one. Raise rollout.samples_per_prompt.")


def _check_advantage(config: Config) -> None:
    advantage = config.algorithm.advantage
    critic = config.critic
    if advantage == "gae" and not critic.enabled:
        raise UserError("algorithm.advantage=gae needs values. Set critic.enabled.")
    if advantage != "gae" and critic.enabled:
        raise UserError("critic.enabled has no effect unless algorithm.advantage=gae.")
    if critic.enabled and critic.warmup_steps >= config.steps:
        raise UserError(
            f"critic.warmup_steps ({critic.warmup_steps}) leaves none of the {config.steps} steps to the policy."
        )
    if advantage == "none" and not config.distill.teacher and not is_user_function(config.algorithm.objective):
        raise UserError(
            "algorithm.advantage=none ignores the reward, so it needs distill.teacher or your own algorithm.objective."
        )


def _check_objective(algorithm: AlgorithmConfig) -> None:
    objective = algorithm.objective
    if is_user_function(objective):
        return
    if objective not in ("ppo", "gspo", "cispo"):
        raise UserError(f"algorithm.objective must be ppo, gspo, cispo or file.py:function; got {objective!r}.")
    if algorithm.objective_args:
        raise UserError(f"algorithm.objective={objective} takes no algorithm.objective_args.")
    if objective == "cispo" and algorithm.dual_clip is not None:
        raise UserError(
            "algorithm.dual_clip has no effect on CISPO, which clips a weight and never a gradient. Set it to none."
        )


def _check_kl(kl: KLConfig, advantage: str) -> None:
    if kl.coef == 0:
        if kl.target is not None:
            raise UserError("kl.target adapts kl.coef by multiplying it, so kl.coef must start above 0.")
        return
    if kl.estimator == "exact" and kl.placement == "reward":
        raise UserError("kl.estimator=exact is differentiated directly: it needs kl.placement=loss.")
    if kl.estimator == "k1" and kl.placement == "loss":
        raise UserError(
            "kl.estimator=k1 in the loss has an expected gradient of 0. Use k2, k3 or exact, or kl.placement=reward."
        )
    if kl.placement == "reward" and advantage == "none":
        raise UserError("kl.placement=reward has no effect with algorithm.advantage=none.")


def _check_atari(config: AppoConfig) -> None:
    env = config.env
    appo = config.appo
    if not math.isclose(env.stride * env.obs_fps, env.env_fps):
        raise UserError(
            f"env.obs_fps ({env.obs_fps:g}) must divide env.env_fps ({env.env_fps:g}): a decision lasts whole frames."
        )
    _check_latency(config.latency)
    if appo.batch_size % appo.rollout:
        raise UserError(f"appo.rollout ({appo.rollout}) must divide appo.batch_size ({appo.batch_size}).")
    if appo.advantage == "vtrace" and appo.normalise_returns:
        raise UserError("appo.advantage=vtrace needs values in the rewards' units. Set appo.normalise_returns=false.")
    if config.checkpoint.keep_every % appo.decisions:
        raise UserError(f"checkpoint.keep_every must be a multiple of an iteration's {appo.decisions} decisions.")
    for name in (*config.eval.conditions, *config.eval.interim_conditions):
        condition(name, config)  # It refuses a name that it cannot read.


def _check_latency(latency: LatencyConfig) -> None:
    if latency.kind != "fixed" and latency.min_ms > latency.max_ms:
        raise UserError(f"latency.min_ms ({latency.min_ms:g}) is above latency.max_ms ({latency.max_ms:g}).")
    if latency.kind == "normal" and not latency.min_ms <= latency.mean_ms <= latency.max_ms:
        raise UserError(
            f"latency.mean_ms ({latency.mean_ms:g}) lies outside latency.min_ms and latency.max_ms, "
            "which clamp the draws."
        )
    defaults = LatencyConfig()
    for key in _UNUSED_BY_LATENCY_KIND[latency.kind]:
        if getattr(latency, key) != getattr(defaults, key):
            raise UserError(
                f"latency.{key} has no effect with latency.kind={latency.kind}. `fixed` takes mean_ms, `uniform` takes "
                "min_ms and max_ms, and `normal` all four."
            )
