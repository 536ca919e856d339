"""From scored groups to new weights: packing, the objective, the train step and the optimiser."""
