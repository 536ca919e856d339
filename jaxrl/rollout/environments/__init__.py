"""What the `environment` episode needs to drive a user's object with `reset` and `step`."""
