"""`jaxrl serve`: the embedded sampler behind OpenAI's chat routes, and behind those of a fleet's server."""
