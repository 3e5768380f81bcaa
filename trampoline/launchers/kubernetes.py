"""Kubernetes: an indexed Job, or a JobSet of them. A pod is told only its index within its own Job."""

import re
import socket
from collections.abc import Mapping
from dataclasses import replace

from .identity import Identity
from .process import Context

ADVICE = (
    "see whether all pods run (kubectl get pods). They find pod 0 by name, which needs a headless Service that "
    "selects them, with publishNotReadyAddresses: true, and that Service's name as their `subdomain`"
)
SUBDOMAIN_FIX = (
    "add a headless Service for the Job's pods, and give the pod template that Service's name as `subdomain`"
)


def is_pod(env: Mapping[str, str]) -> bool:
    """Whether Kubernetes runs this job. A Slurm whose nodes are pods is still Slurm."""
    return "KUBERNETES_SERVICE_HOST" in env and "SLURM_JOB_ID" not in env


def refine(identity: Identity, context: Context) -> Identity:
    """Works out the first pod's name from this one's, and in a JobSet this pod's order."""
    # Behind a headless Service, pod 3 is "train-3.workers.default.svc.cluster.local".
    # In a JobSet, pod 3 of replica 1 is "train-workers-1-3.train.default.svc.cluster.local".
    name, dot, domain = socket.getfqdn(context.host).partition(".")
    job, _, index = name.rpartition("-")
    if index != str(identity.rank):  # under hostNetwork, the name is the node's
        return identity
    replica = re.fullmatch(r"(.+)-(\d+)", job)
    in_jobset = replica and domain and replica[1].startswith(f"{domain.partition('.')[0]}-")
    first = f"{replica[1]}-0-0" if replica and in_jobset else f"{job}-0"
    master = identity.coordinator_host or first + dot + domain
    if replica and int(replica[2]) and master.partition(".")[0] == f"{replica[1]}-0-0":
        identity = replace(identity, order=(int(replica[2]), int(index)))
    return replace(identity, coordinator_host=master, lacks_subdomain=not (domain or identity.coordinator_host))
