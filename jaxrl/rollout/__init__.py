"""Episodes, and gathering a batch of scored groups."""
