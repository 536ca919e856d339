"""A loop of one's own, which filters and rescores groups:  python examples/own_loop.py [--config.KEY=VALUE]

Stop or kill it at any time. Run again, it resumes from its last checkpoint and ends with the same weights.
"""

import sys

import jaxrl
from jaxrl.flags import load_config

COST_PER_TOKEN = 0.01

config = load_config("grpo", ["--config.run_dir=runs/own-loop", "--config.checkpoint.every=4", *sys.argv[1:]])

with jaxrl.open_run(config) as run:
    while run.step < config.steps:
        batch = []
        for group in run.collect():
            # Where every response is wrong, a cost for length would only teach the model to give up early.
            if any(group.correct):
                pairs = zip(group.rewards, group.lengths, strict=True)
                batch.append(group.with_rewards(reward - COST_PER_TOKEN * length for reward, length in pairs))
        metrics = run.update(batch)
        print(f"Step {run.step} trained on {len(batch)} groups, and left out {metrics['groups/filtered']}.")
    print(run.evaluate())
    run.save()
