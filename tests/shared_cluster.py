"""A test cluster that stays up between tests. Each pytest worker has one for each process tracker."""

import atexit
import re
import subprocess

# A script needs a cluster of its own if it changes the cluster, or counts on being its first job.
NEEDS_OWN = re.compile(
    r"\b(ip|mount|scancel|scontrol|sbatch|salloc|status|hostname|cut_off|kill_node)\s|CLUSTER_DIR|[^\d.][12]\.0\b"
)
SETTINGS = {"HARDWARE", "LOOPBACK_HOSTNAME", "DEAD_NIC", "UNLISTED_NODES"}

_running = {}


class SharedCluster:
    def __init__(self, command, env):
        import psutil  # `make test-gpu` does without it where there is no cluster

        hold = 'echo "$CLUSTER_DIR"; read -r _'  # until its standard input closes
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([*command, "bash", "-c", hold], env=env, cwd="/", text=True, **pipes)
        self.directory = self.process.stdout.readline().strip()
        assert self.directory, "the test cluster did not start"
        below = psutil.Process(self.process.pid).children(recursive=True)
        self.login = next(one.pid for one in below if one.name() == "slurmctld")
        atexit.register(self.stop)

    def enter(self, directory, env):
        """The command that runs the rest of its line on the login host, and the variables for it."""
        command = ["nsenter", f"--target={self.login}", "--mount", "--net", "--uts", "--pid", "--cgroup"]
        own = {
            "CLUSTER_DIR": self.directory,
            "SLURM_CONF": f"{self.directory}/slurm.conf",
            "TMPDIR": f"{self.directory}/tmp",
            "PATH": f"{self.directory}/bin:{env['PATH']}",
        }
        return [*command, "env", f"--chdir={directory}"], env | own

    def stop(self):
        self.process.stdin.close()
        self.process.wait(60)


def take(command, tracker, path):
    """This worker's cluster. It is used again only after `give_back`, which a failed launch does not reach."""
    key = bool(tracker)
    return _running.pop(key, None) or SharedCluster(command, {"PATH": path, **tracker})


def give_back(cluster, tracker):
    _running[bool(tracker)] = cluster
