"""A process that reads `[text, label, timeout]` lines and answers each with `true` or `false`."""

import ctypes
import json
import logging
import resource
import signal
import sys

_PR_SET_PDEATHSIG = 1
_MEMORY_BYTES = 4 << 30


def main() -> None:
    # Stuck inside one huge multiplication, Python runs neither threads nor handlers: only the kernel can end it.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Die with the parent.
        if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    logging.disable()  # math-verify warns that its own time-outs are off.
    replies = sys.stdout
    sys.stdout = sys.stderr  # What a library prints must not be taken for a reply.

    import sympy.core.random

    from jaxrl.rewards.math_answers import is_correct

    is_correct(r"\boxed{\frac{x}{2}}", "x + 1")  # The first parse is slow; keep it out of the time-out.
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        text, label, timeout = json.loads(line)
        signal.alarm(int(min(timeout, 1e6)) + 5)  # Ends an orphan where there is no prctl.
        sympy.core.random.seed(0)  # SymPy tests some equalities at random points.
        verdict = is_correct(text, label)
        signal.alarm(0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main()
