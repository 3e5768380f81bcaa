"""Pods on a real Kubernetes of two nodes. No pod has a variable that its platform would not give it."""

import json
import re
import shlex
import shutil

import pytest
from harness import ALL_REDUCE, PROGRAMS, ROOT, SHELL_KIT, TRAIN, Result, platform

MANIFEST = ROOT / "kubernetes" / "job.yaml"

KUBE_KIT = """
set -e
pod() { kubectl get pods -l "batch.kubernetes.io/job-completion-index=$1" -o name; }
wait_for_pods() { until (($(kubectl get pods --no-headers 2>/dev/null | grep -cE "$2") >= $1)); do sleep 0.3; done; }
wait_for_ends() { wait_for_pods "$1" 'Completed|Error|OOMKilled'; }
kill_pod() { # the cluster's PID namespace holds this test's processes alone
  for pid in $(pgrep -x trampoline); do ! grep -qsxz JOB_COMPLETION_INDEX=$1 /proc/$pid/environ || kill -9 $pid; done
}
keep_logs() {
  kubectl get pods -o json >pods.json
  for pod in $(kubectl get pods -o name); do kubectl logs "$pod" >"${pod#pod/}.log" || :; done
}
trap keep_logs EXIT
"""

# What the shipped manifest asks of a cluster: GPUs to schedule by, a volume, and the secret of its header.
SITE = (
    """
for node in n1 n2; do
  kubectl patch node $node --subresource=status --type=merge -p '{"status": {"capacity": {"nvidia.com/gpu": "8"}}}'
done
kubectl apply -f - <<YAML
{apiVersion: v1, kind: PersistentVolume, metadata: {name: train},
 spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteMany], hostPath: {path: $PWD}}}
YAML
kubectl apply -f - <<YAML
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: train},
 spec: {accessModes: [ReadWriteMany], volumeName: train, resources: {requests: {storage: 1Gi}}}}
YAML
""".replace("\n{api", "\n---\n{api")
    + re.search(r"kubectl create secret.*", MANIFEST.read_text())[0]
)


class Kube:
    """Collects objects, and runs a script on a cluster that has them."""

    def __init__(self, job):
        self.job, self.objects = job, []

    def service(self, name):
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"app": "test"}}
        self.objects.append({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})

    def pod(self, name, line, **more):
        pod = self._template(line, **more)
        self.objects.append({"apiVersion": "v1", "kind": "Pod", **pod, "metadata": {**pod["metadata"], "name": name}})

    def indexed_job(self, name, count, line, **more):
        spec = {"completionMode": "Indexed", "completions": count, "parallelism": count, "backoffLimitPerIndex": 0}
        spec["template"] = self._template(line, **more)
        self.objects.append({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})

    def _template(self, line, env=None, container=None, **spec):
        variables = [
            {"name": name, **(value if isinstance(value, dict) else {"value": value})}
            for name, value in (env or {}).items()
        ]
        container = {
            "name": "main",
            "image": "registry.example/train:1",
            "command": shlex.split(line),
            "env": variables,
            "workingDir": "/data",
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
            **(container or {}),
        }
        volumes = [{"name": "data", "hostPath": {"path": str(self.job.directory)}}]
        spec = {"restartPolicy": "Never", "containers": [container], "volumes": volumes, **spec}
        return {"metadata": {"labels": {"app": "test"}}, "spec": spec}

    def run(self, script, timeout=240, **variables):
        """Returns each remaining pod's status and log, by its host name."""
        self.job.write("objects.json", json.dumps({"apiVersion": "v1", "kind": "List", "items": self.objects}))
        apply = "kubectl apply -f objects.json\n" if self.objects else ""
        (self.job.directory / "script.sh").write_text(SHELL_KIT + KUBE_KIT + apply + script)
        command = f"{ROOT}/kubernetes/cluster timeout --foreground {timeout} bash script.sh"
        result = self.job.run(command, timeout + 150, **variables)
        pods = {}
        for pod in json.loads(self.job.read("pods.json"))["items"]:
            ends = [one["state"].get("terminated", {}) for one in pod["status"].get("containerStatuses", [])]
            log = self.job.read(f"{pod['metadata']['name']}.log")
            name = pod["spec"].get("hostname") or pod["metadata"]["name"]
            assert name not in pods, f"{name} has failed, and was replaced: {log} {pods}"
            pods[name] = Result(ends[0].get("exitCode") if ends else None, log, log)
        assert result.status == 0, (result.err, pods)
        return dict(sorted(pods.items()))

    def all_reduce(self, count, **variables):
        """Runs that many pods to their end. Returns the host of each rank, once their sum is known to be right."""
        self.job.program(ALL_REDUCE)
        pods = self.run(f"wait_for_ends {count}", **variables)
        rows = [json.loads(line) for pod in pods.values() for line in re.findall(r'\{"rank.*\}', pod.ok().out)]
        assert not any(pod.said for pod in pods.values()), pods
        assert {row["total"] for row in rows} == {sum(range(len(rows) + 1))}
        return [row["host"] for row in sorted(rows, key=lambda row: row["rank"])]


@pytest.fixture
def kube(job):
    platform("kube")
    return Kube(job)


def manuals_line():
    return re.search(r"(?m)^    (trampoline --nnodes 2 .*)$", (ROOT / "docs/kubernetes.md").read_text())[1]


def test_the_manuals_line_in_an_indexed_job(kube, check_weights):
    shutil.copy(TRAIN, kube.job.directory)
    kube.service("workers")
    kube.indexed_job("train", 2, f"{manuals_line().replace(' gpu ', ' 2 ')} --save weights.pt", subdomain="workers")
    pods = kube.run("wait_for_ends 2")
    assert pods["train-1"].ok().out == ""
    check_weights(kube.job, pods["train-0"].ok().out, 4)


@pytest.mark.parametrize(
    "flags",
    [
        "--world-size 2 python",
        "--nnodes 2 --master-addr train-0.workers",
        "--nnodes 2 --rdzv-backend static --rdzv-endpoint train-0.workers:29400",
        "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint train-0.workers:29400",
        "--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint train-0.workers --max-restarts 1",
    ],
)
def test_other_lines_in_an_indexed_job(kube, flags):
    kube.service("workers")
    locked_down = {"securityContext": {"readOnlyRootFilesystem": True}}
    kube.indexed_job("train", 2, f"trampoline {flags} p.py", subdomain="workers", container=locked_down)
    hosts = kube.all_reduce(2)
    assert (sorted(hosts) if "c10d" in flags else hosts) == ["train-0", "train-1"]


@pytest.mark.parametrize("flags", ["", "--rdzv-backend c10d --rdzv-endpoint train-0.workers --max-restarts 1"])
def test_names_that_resolve_late(kube, flags):
    kube.job.program(ALL_REDUCE)
    kube.service("workers")
    kube.job.write("service.json", json.dumps(kube.objects.pop()))
    kube.indexed_job("train", 2, f"trampoline --nnodes 2 {flags} p.py", subdomain="workers")
    pods = kube.run("wait_for_pods 2 Running; sleep 3; kubectl apply -f service.json; wait_for_ends 2")
    assert [(pod.ok().column("total"), pod.said) for pod in pods.values()] == [([3], "")] * 2


@pytest.mark.parametrize("flags", ["", "--master-addr js-w-0-0.js", "--rdzv-backend c10d --rdzv-endpoint js-w-0-0.js"])
def test_pods_shaped_as_a_jobsets(kube, flags):
    """Its controller makes one indexed Job for each replica, and a Service with the set's name."""
    kube.service("js")
    for replica in (1, 0):
        kube.indexed_job(f"js-w-{replica}", 2, f"trampoline --nnodes 4 {flags} p.py", subdomain="js")
    hosts = kube.all_reduce(4)
    assert (sorted(hosts) if "c10d" in flags else hosts) == ["js-w-0-0", "js-w-0-1", "js-w-1-0", "js-w-1-1"]


def test_a_jobset_whose_subdomain_is_not_its_name(kube):
    kube.service("other")
    env = {"MASTER_ADDR": "js-w-0-0.other"}  # as the manual asks
    for replica in (1, 0):
        kube.indexed_job(f"js-w-{replica}", 1, "trampoline --nnodes 2 p.py", subdomain="other", env=env)
    assert kube.all_reduce(2) == ["js-w-0-0", "js-w-1-0"]


def test_pods_shaped_as_kubeflow_trainers(kube):
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    env = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_NODE_RANK": {"valueFrom": index}}
    env |= {"PET_MASTER_ADDR": "job-node-0-0.job", "PET_MASTER_PORT": "29500"}
    kube.service("job")
    kube.indexed_job("job-node-0", 2, "trampoline p.py", subdomain="job", env=env)
    assert kube.all_reduce(2) == ["job-node-0-0"] * 2 + ["job-node-0-1"] * 2


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_pods_shaped_as_a_pytorchjobs(kube, backend):
    """Kubeflow's older operator gives each pod a Service of its own. Only an elastic job has no master."""
    names = ["job-master-0", "job-worker-0"] if backend == "static" else ["job-worker-0", "job-worker-1"]
    for rank, name in enumerate(names):
        env = {"PET_NNODES": "2:2", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": f"{names[0]}:23456"}
        if backend == "static":
            env = {"PET_NNODES": "2", "PET_NODE_RANK": str(rank), "RANK": str(rank), "WORLD_SIZE": "4"}
            for prefix in ("", "PET_"):
                env |= {f"{prefix}MASTER_ADDR": names[0], f"{prefix}MASTER_PORT": "23456"}
        kube.service(name)
        kube.pod(name, "trampoline p.py", env={**env, "PET_NPROC_PER_NODE": "2"})
        kube.objects[-2]["spec"]["selector"] = kube.objects[-1]["metadata"]["labels"] = {"pod": name}
    assert sorted(kube.all_reduce(2)) == sorted(names * 2)


@pytest.mark.parametrize("form", ["inside", "instead"])
@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_the_pods_that_torchx_makes_for_mcad(kube, backend, form):
    """The wrapper runs inside the torchrun that TorchX writes, or instead of it."""
    made = kube.job.run(f"{platform('ray')}/bin/python {PROGRAMS}/mcad_pods.py {backend} {form}")
    kube.objects = json.loads(made.ok().out)["items"]
    hosts = kube.all_reduce(2)
    assert len(hosts) == 4 and len(set(hosts)) == 2


def test_an_indexed_job_on_the_hosts_network(kube):
    """A pod then has its node's name, so it cannot derive pod 0's."""
    apart = [{"labelSelector": {"matchLabels": {"app": "test"}}, "topologyKey": "kubernetes.io/hostname"}]
    network = {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet", "subdomain": "workers"}
    network["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}
    kube.service("workers")
    kube.indexed_job("train", 2, "trampoline --nnodes 2 --master-addr train-0.workers p.py", **network)
    assert sorted(kube.all_reduce(2)) == ["n1", "n2"]


@pytest.mark.parametrize(
    "index, how, variables",
    [(1, "deleted", {}), (0, "deleted", {"DNS_CACHE": "1"}), (1, "killed", {}), (0, "killed", {})],
)
def test_the_manifest_resumes_after_the_loss_of_a_pod(kube, index, how, variables):
    shutil.copy(PROGRAMS / "checkpoints.py", kube.job.directory / "train.py")
    loss = f"kubectl delete $(pod {index})"
    if how == "killed":
        loss = f"lost=$(pod {index}); kill_pod {index}; wait_for_ends 1; kubectl delete $lost"
    script = f"""{SITE}
        touch hold-7
        kubectl apply -f {MANIFEST}
        wait_for held-7-{{0,1,2,3}}
        pod {1 - index} >survivor
        kubectl logs --follow $(pod {index}) >lost.log &
        sleep 1; {loss}
        rm hold-7
        kubectl wait --for=condition=Complete --timeout=200s job/train
        pod {1 - index} | cmp - survivor
    """
    pods = kube.run(script, 300, **variables)
    assert [pod.status for pod in pods.values()] == [0, 0]
    began = re.findall(r"began at step (\d+)", kube.job.read("lost.log") * (index == 0) + pods["train-0"].out)
    assert began == ["0", "7" if how == "deleted" else "5"]


def test_the_manifest_ends_when_the_wrapper_gives_up(kube):
    kube.job.write("train.py", "raise SystemExit(3)")
    pods = kube.run(
        f"{SITE}\nkubectl apply -f {MANIFEST}; kubectl wait --for=condition=Failed --timeout=200s job/train"
    )
    assert pods and all(pod.status == 3 and "has had 10 restarts" in pod.said for pod in pods.values())


def test_a_job_with_no_subdomain(kube):
    kube.indexed_job("train", 2, "trampoline --nnodes 2 --init-timeout 20 -- true")
    first, second = kube.run("wait_for_ends 2").values()
    second.refused("subdomain", "headless Service", status=2)
    assert first.status and "subdomain" in first.said


def test_a_job_with_no_service(kube):
    kube.indexed_job("train", 2, "trampoline --nnodes 2 --init-timeout 5 -- true", subdomain="workers")
    for pod in kube.run("wait_for_ends 2").values():
        pod.refused("kubectl get pods", "headless Service")


def test_a_pods_memory_limit(kube):
    kube.job.program("meet()\nheld = b'x' * (RANK << 30)\ntime.sleep(600)")
    kube.service("workers")
    limit = {"resources": {"limits": {"memory": "300Mi"}}}
    kube.indexed_job("train", 2, "trampoline --nnodes 2 --grace 0 p.py", subdomain="workers", container=limit)
    for pod in kube.run("wait_for_ends 2").values():
        pod.refused("rank 1 on train-1", "the limit is 300 MiB", "resources.limits.memory", status=137)
        assert "--mem" not in pod.said


@pytest.mark.parametrize(
    "line", ["--nnodes 2 --master-addr absent --node-rank 1 p.py", "--nnodes 2 p.py", "python p.py", "sleep 600"]
)
def test_sigterm_ends_pid_1(kube, line):
    """The first two wait at the rendezvous, and the others are lone ranks."""
    kube.job.program("time.sleep(600)")
    kube.pod("lone", f"trampoline {line}", terminationGracePeriodSeconds=600)
    kube.objects[0]["metadata"]["finalizers"] = ["test.example/keep"]
    kube.run("wait_for_pods 1 Running; sleep 3; kubectl delete --wait=false pod/lone; wait_for_ends 1", 60)
    status = json.loads(kube.job.read("pods.json"))["items"][0]["status"]
    assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 143


def test_every_pod_has_the_answer_or_says_where_it_is(kube):
    kube.job.program("meet(); wait_for('fail')\nif RANK == 1: raise ValueError('bad batch')\ntime.sleep(600)")
    kube.service("workers")
    kube.indexed_job("train", 3, "trampoline --nnodes 3 --grace 0 p.py", subdomain="workers")
    pods = kube.run("""
        wait_for up0 up1 up2
        for index in 0 2; do kubectl exec $(pod $index) -- trampoline status &>status-$index || :; done
        touch fail; wait_for_ends 3
    """)
    assert "3 ranks on 3 nodes" in kube.job.read("status-0")
    assert "coordinator is on train-0" in kube.job.read("status-2")
    for pod in pods.values():
        assert pod.status == 1 and pod.said.count("rank 1 on train-1 failed first") == 1 and "bad batch" in pod.said


def test_every_pod_says_why_the_rendezvous_has_failed(kube):
    kube.service("workers")
    line = "trampoline --nnodes 2 --timeout 1$(JOB_COMPLETION_INDEX) -- true"
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    kube.indexed_job("train", 2, line, subdomain="workers", env={"JOB_COMPLETION_INDEX": {"valueFrom": index}})
    for pod in kube.run("wait_for_ends 2").values():
        pod.refused("ranks disagree on --timeout", status=2)


def test_every_pod_says_that_the_first_is_gone(kube):
    kube.job.program("meet(); time.sleep(600)")
    kube.service("workers")
    kube.indexed_job("train", 3, "trampoline --nnodes 3 --grace 0 p.py", subdomain="workers")
    pods = kube.run("""
        wait_for up0 up1 up2
        kill_pod 0
        wait_for_ends 3
    """)
    assert all("train-0" in pods[name].said for name in ("train-1", "train-2"))
