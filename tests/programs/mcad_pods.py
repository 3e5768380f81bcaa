"""Prints the pods and the Service that TorchX's `kubernetes_mcad` scheduler would submit, as CodeFlare does."""

import json
import os
import sys

from torchx.components.dist import ddp
from torchx.schedulers.kubernetes_mcad_scheduler import app_to_resource, sanitize_for_serialization

backend, form = sys.argv[1:]
mounts = ["type=bind", f"src={os.getcwd()}", "dst=/data"]
common = {"j": "2x2", "rdzv_backend": backend, "image": "registry.example/train:1", "cpu": 1, "memMB": 2000}
if form == "inside":
    app = ddp("--", "python", "/data/p.py", m="trampoline", mounts=mounts, **common)
else:
    app = ddp(script="/data/p.py", mounts=mounts, **common)
    app.roles[0].args[1] = app.roles[0].args[1].replace("torchrun", "trampoline", 1)
wrapper = sanitize_for_serialization(app_to_resource(app, "default", None, None, None, None, None))
items = [item["generictemplate"] for item in wrapper["spec"]["resources"]["GenericItems"]]
print(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
