"""What SageMaker's container does on one host of two, through its training toolkit."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

base = Path("/opt/ml")  # each node of the test cluster has its own mounts
private = f"mount -t tmpfs tmpfs /opt; mkdir -p {base}/input/config; cp -r {os.getcwd()}/code {base}"
subprocess.run(["sh", "-ec", private], check=True)
config = {"current_host": socket.gethostname(), "hosts": ["n01", "n02"], "network_interface_name": "eth0"}
for name, value in {"resourceconfig": config, "hyperparameters": {}, "inputdataconfig": {}}.items():
    (base / "input/config" / f"{name}.json").write_text(json.dumps(value))
agent = Path("rsh").absolute()
os.environ.update(SAGEMAKER_BASE_DIR=str(base), HOME=str(base), OMPI_MCA_plm_rsh_agent=str(agent))
os.environ["PATH"] = f"/usr/bin:{os.environ['PATH']}"  # Open MPI's mpirun
os.environ["MPI4PY_LIBMPI"] = "libmpi.so.40"

from sagemaker_training import entry_point, environment, mpi, runner  # noqa: E402

if sys.argv[1] == "MPI":
    Path("n02.json").write_text(json.dumps(config | {"current_host": "n02"}))
    private += f"; cp {os.getcwd()}/n02.json {base}/input/config/resourceconfig.json"
    agent.write_text(f"#!/bin/bash\nexec node-rsh $1 '{private};' \"${{@:2}}\"")
    agent.chmod(0o755)
    mpi.MasterRunner._setup = lambda self: None
entry_point.run(
    f"{base}/code", "entry.py", [], environment.Environment().to_env_vars(), runner_type=runner.RunnerType[sys.argv[1]]
)
