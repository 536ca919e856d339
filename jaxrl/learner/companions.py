"""The models that stand beside the policy: a critic, a reference and a teacher."""

from typing import Any, NamedTuple

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.models.critic import Critic
from jaxrl.models.source import Source, architecture_of
from jaxrl.models.transformer import Transformer


class Companions(NamedTuple):
    """They share the policy's mesh and its packed rows."""

    critic: Critic | None = None
    reference: Transformer | None = None
    teacher: Transformer | None = None

    @staticmethod
    def of(model: Transformer, config: Config) -> "Companions":
        layout, remat, critic, teacher = model.layout, model.remat, config.critic, config.distill.teacher
        return Companions(
            Critic(architecture_of(critic.path) if critic.path else model.arch, layout, model.lora, remat)
            if critic.enabled
            else None,
            Transformer(model.arch, layout, remat=remat) if config.kl.coef else None,
            Transformer(architecture_of(teacher), layout, remat=remat) if teacher else None,
        )


def paths(config: Config) -> dict[str, str]:
    """Where each companion's weights come from, if the run has it."""
    own = config.model.path
    return {"critic": config.critic.path or own, "reference": own, "teacher": config.distill.teacher}


def check(model: Transformer, config: Config, tokenizer: Any) -> None:
    """They all read the policy's token ids."""
    companions = Companions.of(model, config)
    for role, key in (("critic", "critic.path"), ("teacher", "distill.teacher")):
        if (other := getattr(companions, role)) is None:
            continue
        source = Source(paths(config)[role])
        source.check(other.weights)
        if source.tokenizer().get_vocab() != tokenizer.get_vocab() or other.arch.vocab < len(tokenizer):
            raise UserError(f"{key} {paths(config)[role]} has another tokenizer than model.path.")
    if companions.teacher and config.distill.estimator == "exact" and companions.teacher.arch.vocab != model.arch.vocab:
        raise UserError(
            f"The teacher pads its vocabulary to {companions.teacher.arch.vocab} and the policy to {model.arch.vocab}. "
            "Set distill.estimator=sampled."
        )
