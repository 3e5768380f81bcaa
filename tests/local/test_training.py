"""The example trains to the same weights under every launcher, and from every kind of installation."""

from harness import BIN, TRAIN

TRAINING = f"trampoline -- {BIN}/python {TRAIN} --save weights.pt"


def test_no_launcher(job, check_weights):
    check_weights(job, job.run(TRAINING.replace("trampoline", "python -m trampoline", 1)).quiet().out, 1)


def test_mpiexec_on_one_host(job, check_weights):
    check_weights(job, job.run(f"mpiexec -n 2 {TRAINING}").quiet().out, 2)
