"""Every shipped preset, found the way that a user finds them."""

import asyncio
import functools
import itertools

import jax
import pytest

from jaxrl.config import RewardConfig
from jaxrl.config.tasks import most_prompt_tokens
from jaxrl.data.columns import ANSWER_COLUMNS, find_column, read_label
from jaxrl.data.sources import read_rows
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.learner.batches import make_batches
from jaxrl.learner.packing import PackingSpec
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.models.families import read_architecture
from jaxrl.planning import shapes, tracing
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.rewards.scoring import Scorer
from jaxrl.rewards.types import Response
from jaxrl.rollout.limits import limits
from tests import published, tiny
from tests.tiny_runs import ROOT

SHAPES = {
    "Qwen/Qwen2.5-1.5B-Instruct": "qwen2.5-1.5b",
    "Qwen/Qwen2.5-3B-Instruct": "qwen2.5-3b",
    "Qwen/Qwen3-8B-Base": "qwen3-8b",
    "Qwen/Qwen3-30B-A3B-Base": "qwen3-30b-a3b",
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": "r1-distill-qwen-1.5b",
    "deepseek-ai/DeepSeek-V4-Flash": "deepseek-v4-flash",
}
COPIES = {
    "openai/gsm8k:main": "gsm8k/test.jsonl",
    "DigitalLearningGmbH/MATH-lighteval:default": "math500/test.jsonl",
    "agentica-org/DeepScaleR-Preview-Dataset": "deepscaler/dsr_sub_verl.parquet",
    "open-r1/DAPO-Math-17k-Processed:all": "dapo/dapo_math_17k_verl.parquet",
    "HuggingFaceH4/aime_2024@train": "aime/aime24_verl.parquet",
}
# What a prompt asks for, and a response that obeys it.
FORMATS = {r"\boxed{}": r"1 and 2 give $\boxed{%s}$.", "####": "1 and 2.\n#### %s", "Answer:": "1 and 2.\nAnswer: %s"}


def presets_of(recipe):
    with pytest.raises(UserError, match="It has: ") as refusal:
        load_config(f"{recipe}:?")
    names = str(refusal.value).partition("It has: ")[2][:-1].split(", ")
    return [recipe, *(f"{recipe}:{name}" for name in names if name != "none")]


ALL = [name for file in sorted((ROOT / "configs").glob("*.py")) for name in presets_of(file.stem)]
PRESETS = [name for name in ALL if not name.startswith("appo")]
rl_presets = pytest.mark.parametrize("name", [name for name in PRESETS if not name.startswith("sft")])


@pytest.fixture(scope="module")
def scorer():
    started = []
    yield functools.cache(lambda name: started.append(Scorer(RewardConfig(name))) or started[-1])
    for each in started:
        each.close()


def test_each_preset_is_documented_and_has_a_folder_of_its_own():
    page = (ROOT / "docs/recipes.md").read_text()
    assert [name for name in ALL if f"`{name}`" not in page] == []
    assert len({load_config(name).run_dir for name in ALL}) == len(ALL)


@rl_presets
def test_the_schedule_peaks_early_and_never_reaches_zero(name):
    config = load_config(name)
    trajectories = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
    spec, waits = PackingSpec(8, 1, None, trajectories, 8, 8), config.critic.warmup_steps
    early = range(waits + 1, waits + 2 + config.steps // 10)
    batches = [make_batches([], step, config, spec)[0][0] for step in (*early[:25], config.steps)]
    rates = [batch.learning_rate for batch in batches]
    assert max(rates[:-1]) == pytest.approx(config.optimizer.learning_rate) and min(rates) > 0
    assert min(batch.critic_rate for batch in batches) > 0


@rl_presets
def test_gold_answers_in_the_requested_format_are_all_correct(name, shared_data, scorer):
    config = load_config(name)
    asked = config.data.system_prompt + config.data.prompt_template
    form = next((form for request, form in FORMATS.items() if request in asked), "It is %s.")
    form = r"Perhaps \boxed{-1}.</think>" * ("DeepSeek" in config.model.path) + form

    async def wrong(source):
        rows = read_rows(
            str(shared_data / COPIES[source]) if source != "arithmetic" else source, "test", ANSWER_COLUMNS
        )
        for place, row in itertools.islice(rows, 30):
            label = gold = read_label(row, find_column(row, ANSWER_COLUMNS), place, required=True)
            if "MATH-lighteval" in source:  # which has only the worked solutions
                label = read_label(row, "solution", place, required=True)
            if not (await scorer(config.reward.name).score(Response(form % gold, [], "stop", label, row))).correct:
                return place

    assert not any([asyncio.run(wrong(source)) for source in {config.data.train, config.data.eval}])


@pytest.mark.parametrize(
    ("preset", "prompt", "sequence", "tokens"),
    [("24k", 2048, 10240, 24576), ("96k", 2048, 10240, 98304), ("15-chunk", 1096, 8192, 65536 - 15 * 1096)],
)
def test_delethink_has_the_published_budgets(preset, prompt, sequence, tokens):
    config = load_config(f"delethink:r1-1.5b-{preset}")
    found = limits(config, config.data.max_prompt_tokens)
    assert (found.prompt, found.sequence, found.budget) == (prompt + 4096, sequence, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PRESETS if name not in published.PRESETS.values()])
def test_the_step_traces(name, shared_data, tiny_folder):
    """A model with no published shapes in the shared folder is played by a tiny one.

    `planning/test_families.py` lowers the presets that are left out.
    """
    config = load_config(name)
    config.distill.teacher = config.distill.teacher and str(tiny_folder)
    if config.model.path in SHAPES:
        config.model.path = str(shared_data / "models" / SHAPES[config.model.path])
        arch = architecture_of(config.model.path)
    else:
        arch = read_architecture(tiny.hf_config("qwen2", max_position_embeddings=32768))
    config.mesh.expert = min(config.mesh.expert, 8 // config.mesh.context)
    model = shapes.build_model(config, arch, jax.devices()[:8])
    longest = most_prompt_tokens(config)
    sequence = shapes.sampling_limits(config, model.arch, longest).sequence
    if not config.sft.enabled:
        sampler_spec(config, model, sequence, (0,))
    state, metrics = tracing.trace_train_step(model, config, shapes.packing_spec(config, model, longest)).out_info
    terms = {"kl": config.kl.coef, "critic/loss": config.critic.enabled, "distill/kl": config.distill.teacher}
    assert {term for term in terms if term in metrics} == {term for term, wanted in terms.items() if wanted}
    assert all("lora" in weight for weight in state.params) == bool(config.model.lora_rank)
