"""What continues token ids: the embedded sampler, or a fleet of SGLang servers."""
