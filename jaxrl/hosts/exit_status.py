"""The statuses that tell whatever restarts a host why it ended. tpu/jobset.yaml and tpu/worker.sh rely on them."""

FAILED = 1
# Another host never came, or has gone. If that one failed, its own status says so. This is EX_TEMPFAIL in sysexits.h.
HOST_MISSING = 75
