"""Runs commands through nono in the workspace given as the argument. It runs on Python 3.14.

It reads one JSON request per stdin line and writes one JSON response per stdout line.
"""

import json
import os
import sys
import time

from nono_py import AccessMode, CapabilitySet, sandboxed_exec

capabilities = CapabilitySet()
for directory in filter(os.path.isdir, ("/usr", "/bin", "/lib", "/lib64", "/etc")):
    capabilities.allow_path(directory, AccessMode.READ)
capabilities.allow_file("/dev/null", AccessMode.READ_WRITE)
capabilities.allow_path(sys.argv[1], AccessMode.READ_WRITE)
capabilities.block_network()

for line in sys.stdin:
    request = json.loads(line)
    start_time = time.perf_counter()
    result = sandboxed_exec(
        capabilities,
        ["/bin/bash", "-c", request["params"]["command"]],
        cwd=request["params"]["cwd"],
        env=[("PATH", "/usr/local/bin:/usr/bin:/bin")],
    )
    response = {
        "milliseconds": (time.perf_counter() - start_time) * 1000,
        "status": result.exit_code,
        "stdout": result.stdout.decode(),
        "stderr": result.stderr.decode(),
    }
    print(json.dumps({"id": request["id"], "result": response}), flush=True)
