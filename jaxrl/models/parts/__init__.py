"""The pieces that families build their layers from.

Attributes and weight layouts are those of Hugging Face checkpoints. Activations have no batch axis: packed rows lie end
to end along `tokens`.
"""
