"""The model that a run starts from, before any weight is read."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl.config import Config
from jaxrl.config.tasks import task_configs
from jaxrl.errors import UserError
from jaxrl.learner.reference import reference_kind
from jaxrl.models.checkpoints.bucket_cache import copy_files
from jaxrl.models.checkpoints.files import has_adapter, read_json, read_small_files, small_files
from jaxrl.models.checkpoints.quantisation import unquantised
from jaxrl.models.checkpoints.reader import HFCheckpoint, architecture_of, includes_adapter
from jaxrl.models.transformer import Transformer
from jaxrl.planning.shapes import build_model
from jaxrl.runs import checkpoints
from jaxrl.runs.run_folder import RunFolder
from jaxrl.trainer.stop_tokens import find_stop_tokens

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("jaxrl")


@dataclass
class BaseModel:
    """Each part is opened on first use, which may download it. On host 0, the start-up and the `Worker` share one."""

    config: Config

    @cached_property
    def pretrained(self) -> HFCheckpoint:
        """The model at `model.path`. A run that began without the adapter which is there now goes on without it."""
        path = self.config.model.path
        if has_adapter(path) and self._earlier_fingerprint and not includes_adapter(self._earlier_fingerprint):
            with suppress(UserError):
                plain = HFCheckpoint(path, with_adapter=False)
                if plain.fingerprint() == self._earlier_fingerprint:
                    log.warning("This run began without the adapter in %s, so that stays left out.", path)
                    return plain
        return HFCheckpoint(path)

    @cached_property
    def model(self) -> Transformer:
        return build_model(self.config, self.pretrained.arch)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self.pretrained.tokenizer()

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end a response: the model's own, its template's end of turn, and `rollout.stop_tokens`."""
        data = [task.data for task in task_configs(self.config).values()]
        own = self.pretrained.end_tokens()
        return find_stop_tokens(self.tokenizer, self.pretrained.arch.vocab, own, data, self.config.rollout.stop_tokens)

    def folder_for_servers(self) -> Path:
        """The model path of the SGLang servers that start here. It needs weights only without `sglang.dummy_load`."""
        if not self.config.sglang.dummy_load:
            return self.pretrained.folder_with_weights().resolve()
        folder = small_files(self.config.model.path).resolve()
        hf_config = read_json(folder / "config.json")
        plain = unquantised(hf_config)  # The trainer sends plain weights, whatever it read.
        if plain.pop("auto_map", None) and "text_config" not in plain:  # So that servers run none of the model's code.
            plain["model_type"] = architecture_of(self.config.model.path).family
        if plain == hf_config:
            return folder
        return copy_files(str(folder), read_small_files(folder) | {"config.json": json.dumps(plain).encode()}, {})

    def check(self) -> None:
        """Refuses a checkpoint that lacks weights or a tokenizer, and stop tokens that the model does not have."""
        self.pretrained.check(self.model.weights)
        has_begun = self._earlier_fingerprint and self._earlier_fingerprint == self.pretrained.fingerprint()
        if not has_begun:  # A run that began with tied tables keeps them.
            self.pretrained.check_head()
            for path in self._other_models():
                HFCheckpoint(path).check_head()
        _ = self.stop_tokens
        self._announce_adapter()

    @cached_property
    def _earlier_fingerprint(self) -> str:
        """That of the model which this run, or the one of `model.init_from`, began with. Empty if there is neither."""
        with suppress(UserError):  # The start-up refuses such folders in its own time.
            if description := RunFolder(self.config.run_dir).description:
                return description["model_fingerprint"]
            if init_from := self.config.model.init_from:
                return checkpoints.read_record(checkpoints.find(init_from)).get("model_fingerprint", "")
        return ""

    def _other_models(self) -> list[str]:
        """The paths of the run's other models that have a head."""
        config = self.config
        has_own_reference = config.kl.coef and reference_kind(config) == "model"
        return [path for path in (config.distill.teacher, config.kl.reference if has_own_reference else "") if path]

    def _announce_adapter(self) -> None:
        adapter = self.pretrained.adapter
        if adapter is None:
            return
        split = self.pretrained.for_training(self.model.weights)
        base_weights = {name: weight for name, weight in self.model.weights.items() if not weight.adapter}
        merged, unmerged = (
            sum(len(split.updates(name, weight, merged=is_merged)) for name, weight in base_weights.items())
            for is_merged in (True, False)
        )
        log.info(
            "model.path has a PEFT adapter of rank %d on %s. Of its updates, %d are kept as LoRA and %d are merged.",
            adapter.config.rank,
            self.pretrained.base_path,
            unmerged,
            merged,
        )
        if merged and self.config.model.dtype == "bfloat16":
            keep = f"model.lora_rank={adapter.config.rank}, on all of the adapter's modules, keeps them apart"
            log.warning(
                "In bfloat16, merging rounds away changes that are under about 1/256 of their weights. %s.",
                "model.dtype=float32 keeps them" if adapter.config.decomposed else keep,
            )
        adapter.warn_of_towers()
