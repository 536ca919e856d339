"""OpenAI's chat completions over HTTP. It knows nothing of episodes: a backend answers the requests."""
