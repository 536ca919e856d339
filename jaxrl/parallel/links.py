from contextlib import contextmanager


class Links:
    stop_signal = 0

    def __init__(self, c):
        pass

    @staticmethod
    def start_jax(c):
        pass

    def broadcast(self, m):
        pass

    @contextmanager
    def running_command(self):
        yield

    def __enter__(self):
        return self

    def __exit__(self, *a):
        pass
