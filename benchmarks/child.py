"""`python -m benchmarks.child ROOT MODULE ARGUMENTS FILE` writes what `MODULE.measure(**ARGUMENTS)` returns, as JSON.

`benchmarks` is already imported by then, and every other package comes from the checkout ROOT.
"""

import importlib
import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    root, module, arguments, file = sys.argv[1:]
    os.chdir(root)
    sys.path.insert(0, root)
    returned = importlib.import_module(module).measure(**json.loads(arguments))
    Path(file).write_text(json.dumps(returned or {}))
