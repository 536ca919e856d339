"""`jaxrl export --adapter`: a LoRA run's checkpoint as a PEFT folder.

SGLang takes one rank and one scale for a whole adapter, so every module gets the same. A module that needs several
updates, such as a fused projection whose parts each have an adapter, gets their sum: an update of the sum of their
ranks. Ranks are filled up as a new adapter starts, with A drawn and B zero, so that the filling can still be trained.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from etils import epath
from safetensors.numpy import save_file

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.adapter import PEFT_PREFIX, adapted_tensor
from jaxrl.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, configs_of
from jaxrl.models.checkpoints.names import adapter_names, stored_tensors, tensor_shape
from jaxrl.models.checkpoints.tensors import read_whole
from jaxrl.models.weights import draw_lora_a
from jaxrl.trainer.export_files import causal_model_class, write_json, write_small_files
from jaxrl.trainer.export_source import TrainedModel, exporting

log = logging.getLogger("jaxrl")

# SGLang joins these projections. It fails on an adapter that has a key without its values, or drops the key.
_SGLANG_ALSO_NEEDS = {
    "q_proj": ("v_proj",),
    "k_proj": ("q_proj", "v_proj"),
    "v_proj": ("q_proj",),
    "up_proj": ("gate_proj",),
    "q_a_proj": ("kv_a_proj_with_mqa",),
    "kv_a_proj_with_mqa": ("q_a_proj",),
}


@dataclass
class _Module:
    """One of transformers' linear layers, and its updates at the run's scale: the sum of each B times its A."""

    outputs: int
    inputs: int
    a: list[np.ndarray] = field(default_factory=list)
    b: list[np.ndarray] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return sum(map(len, self.a))

    def add(self, rows: slice, b: np.ndarray, a: np.ndarray) -> None:
        """Adds an update to some of the outputs."""
        self.a.append(a.astype(np.float32))
        self.b.append(np.zeros((self.outputs, len(a)), np.float32))
        self.b[-1][rows] = b


def export(run_dir: str, out: str, step: int | None = None, dtype: str = "float32") -> epath.Path:
    """Writes `out`, which appears only when whole. Returns the checkpoint that it read."""
    with exporting(run_dir, out, step) as (trained, folder):
        lora = trained.model.lora
        if not lora.rank:
            raise UserError(f"{run_dir} has no adapter, since its model.lora_rank is 0. Export it without --adapter.")
        modules = _modules(trained)
        adapted = _adapted(modules)
        rank = max(modules[name].rank for name in adapted)
        tensors = {}
        for name in adapted:
            module = modules[name]
            spare = rank - module.rank
            module.add(slice(None), np.zeros((module.outputs, spare)), draw_lora_a(name, (spare, module.inputs), 0))
            tensors[f"{PEFT_PREFIX}{name}.lora_A.weight"] = np.concatenate(module.a).astype(jnp.dtype(dtype))
            tensors[f"{PEFT_PREFIX}{name}.lora_B.weight"] = np.concatenate(module.b, 1).astype(jnp.dtype(dtype))
        save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        write_small_files(trained, folder, dtype)
        (folder / "config.json").unlink()  # With it, transformers would look here for the base model's weights.
        alpha = lora.alpha * rank / lora.rank
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": _base_path(trained),
            "r": rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "target_modules": _target_modules(trained, modules, adapted),
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": True,
        }
        write_json(folder / ADAPTER_CONFIG, config)
    return trained.checkpoint


def _modules(trained: TrainedModel) -> dict[str, _Module]:
    """Every matrix of the layers but the experts', by its module's name, with all that differs from the base model.

    That is the run's adapter, and whatever the run merged of an adapter that it started from.
    """
    model = trained.model
    adapter = trained.base.adapter if trained.began_with_adapter else None
    if adapter and (adapter.config.decomposed or adapter.replacements):
        raise _not_low_rank("use_dora" if adapter.config.decomposed else min(adapter.replacements))
    modules: dict[str, _Module] = {}
    for name, weight in model.weights.items():
        if weight.adapter:
            continue
        merged = trained.base.updates(name, weight, merged=True) if adapter else {}
        if weight.axes[0] != "layers" or len(weight.shape) != 3 or "experts" in weight.axes:
            if merged:
                raise _not_low_rank(f"an update to {name}")
            continue
        factors = [trained.read(factor) for factor in adapter_names(name) if factor in model.weights]
        outputs, inputs = tensor_shape(weight)
        rows = weight.slot.as_slice if weight.slot else slice(None)
        for index, stored in stored_tensors(name, weight):
            empty = _Module(weight.slot.total_rows if weight.slot else outputs, inputs)
            module = modules.setdefault(_module_name(trained, adapted_tensor(stored, weight)), empty)
            if factors:
                lora_a, lora_b = factors
                module.add(rows, lora_b[index], lora_a[index])
            if update := merged.get(index):
                b = read_whole(update.b).astype(np.float32) * update.scale / model.lora.scale
                module.add(rows, b, read_whole(update.a))
    return modules


def _not_low_rank(part: str) -> UserError:
    return UserError(
        f"The run started from an adapter with {part}, which a plain LoRA adapter of the layers' projections cannot "
        "hold. Export it without --adapter."
    )


def _module_name(trained: TrainedModel, tensor: str) -> str:
    """The path of a tensor's module in the model that `AutoModelForCausalLM` builds."""
    name = trained.model.family.module_name(tensor).removesuffix(".weight")
    return name.replace("model.", "model.language_model.", 1) if _loads_with_towers(trained) else name


def _loads_with_towers(trained: TrainedModel) -> bool:
    return causal_model_class(trained.hf_config["model_type"]).endswith("ForConditionalGeneration")


def _adapted(modules: dict[str, _Module]) -> list[str]:
    """The modules that have an update, and those that SGLang needs beside them."""
    names = {name for name, module in modules.items() if module.rank}
    for name in list(names):
        parent, _, last = name.rpartition(".")
        names |= {f"{parent}.{other}" for other in _SGLANG_ALSO_NEEDS.get(last, ())} & modules.keys()
    return sorted(names)


def _target_modules(trained: TrainedModel, modules: dict[str, _Module], adapted: list[str]) -> list[str]:
    """Last names such as `q_proj` where PEFT would match nothing more by them, and otherwise whole paths."""
    if trained.model.arch.experts or "text_config" in trained.hf_config:
        return adapted
    by_last_name = defaultdict(set)
    for name in modules:
        by_last_name[name.rpartition(".")[2]].add(name)
    whole = {last: names for last, names in by_last_name.items() if names <= set(adapted)}
    return sorted([*whole, *set(adapted).difference(*whole.values())])


def _base_path(trained: TrainedModel) -> str:
    """The base model's name, or a path that works from any folder. Warns if that is not where the model is."""
    path = trained.latest_model_path
    try:
        if trained.began_with_adapter or Path(path).expanduser().is_dir():
            path = trained.base.base_path  # checks that the weights are the run's
        else:
            configs_of(path)  # A fingerprint would need all of a hub model's weights.
    except UserError as error:
        log.warning("%s Set base_model_name_or_path in the export's %s to the base model.", error, ADAPTER_CONFIG)
        return path
    folder = Path(path).expanduser()
    if (folder / ADAPTER_CONFIG).exists():
        log.warning("Before you load this export, move the older adapter out of its base model's folder, %s.", path)
    return str(folder.resolve()) if folder.is_dir() else path
