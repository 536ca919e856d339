"""Many hosts as one program: start-up, commands from host 0, and liveness."""
