"""The models that a run may have besides the policy: a critic, a reference and a teacher."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.learner.reference import reference_model
from jaxrl.models.checkpoints.reader import HFCheckpoint, architecture_of
from jaxrl.models.critic import Critic
from jaxrl.models.transformer import Params, Transformer

# The untrained weights of each auxiliary model, by its field's name in `AuxiliaryModels`.
AuxiliaryParams = Mapping[str, Params]


class AuxiliaryModels(NamedTuple):
    """Each is None if the run does not use it. They share the policy's mesh and read its packed rows."""

    critic: Critic | None = None
    reference: Transformer | None = None
    teacher: Transformer | None = None

    @staticmethod
    def of(policy: Transformer, config: Config) -> "AuxiliaryModels":
        critic = reference = teacher = None
        if config.critic.enabled:
            arch = architecture_of(config.critic.path) if config.critic.path else policy.arch
            critic = Critic(arch, policy.layout, policy.lora, policy.remat)
        if config.kl.coef:
            reference = reference_model(policy, config)
        if config.distill.teacher:
            teacher = Transformer(architecture_of(config.distill.teacher), policy.layout, remat=policy.remat)
        return AuxiliaryModels(critic, reference, teacher)


def weight_paths(config: Config) -> dict[str, str]:
    """The checkpoint that each auxiliary model is loaded from, if the run has that model."""
    return {
        "critic": config.critic.path or config.model.path,
        "reference": config.kl.reference or config.model.path,
        "teacher": config.distill.teacher,
    }


def check_auxiliary(policy: Transformer, config: Config, vocabulary: Mapping[str, int]) -> None:
    """Refuses a critic or a teacher whose checkpoint does not fit, or that cannot read the policy's token ids."""
    critic, _, teacher = AuxiliaryModels.of(policy, config)
    paths = weight_paths(config)
    for model, setting, path in (
        (critic, "critic.path", paths["critic"]),
        (teacher, "distill.teacher", paths["teacher"]),
    ):
        if model is None:
            continue
        pretrained = HFCheckpoint(path)
        pretrained.check(model.weights)
        if pretrained.tokenizer().get_vocab() != vocabulary or model.arch.vocab < len(vocabulary):
            raise UserError(f"{setting} {path} has another tokenizer than model.path.")
    if teacher and config.distill.estimator == "exact" and teacher.arch.vocab != policy.arch.vocab:
        raise UserError(
            f"The teacher pads its vocabulary to {teacher.arch.vocab} and the policy to {policy.arch.vocab}. "
            "Set distill.estimator=sampled."
        )
