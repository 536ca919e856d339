"""Adapters that PEFT trains on tiny models. Needs torch."""

from tests.saved_runs import TOKENS


def train_adapter(base, folder, model=None, **options):
    """Saves an adapter for the folder `base` after a few large steps, and returns PEFT's model."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | options)
    model = peft.get_peft_model(model or AutoModelForCausalLM.from_pretrained(base), config)
    optimizer = torch.optim.Adam([value for value in model.parameters() if value.requires_grad], 0.03)
    tokens = torch.tensor(TOKENS[:24])[None]
    for _ in range(3):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return model.eval()
