"""`trl_sft_side.py MODEL DATA RESULTS` saves the loss and the gradients of one step of TRL's `SFTTrainer`."""

import sys
import tempfile
from typing import Any

import datasets
import numpy as np
import transformers
import trl

# TRL's own marks for this template also take in the line break after the end-of-turn token, which no model writes.
TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
MARKED_TURN = (
    "{{ '<|im_start|>' + message.role + '\n' }}{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\n' }}"
)


class KeepGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        self.gradients = {name: weight.grad.numpy().copy() for name, weight in model.named_parameters()}


def main(model: str, data: str, results: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert TURN in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(TURN, MARKED_TURN)
    kept = KeepGradients()
    with tempfile.TemporaryDirectory() as folder:
        rows = datasets.Dataset.from_json(data, cache_dir=folder)
        settings = trl.SFTConfig(
            folder,
            max_steps=1,
            per_device_train_batch_size=len(rows) // 2,
            gradient_accumulation_steps=2,
            assistant_only_loss=True,
            max_grad_norm=0,
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer, callbacks=[kept])
        # transformers gives the padding token's embedding no gradient as an input, and SmolLM2 pads with <|im_end|>.
        trainer.model.get_input_embeddings().padding_idx = None
        loss = trainer.train().training_loss
    np.savez(results, version=f"TRL {trl.__version__}", loss=loss, **kept.gradients)


if __name__ == "__main__":
    main(*sys.argv[1:])
