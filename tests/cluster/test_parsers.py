"""Node lists and Python's command line, with seeded random cases against an independent answer."""

import random

from trampoline.system.ranges import unfold_hosts


def test_slurm_folds_what_we_unfold(cluster):
    chance = random.Random(0)
    hosts = [f"{chance.choice('ab')}{chance.randint(0, 30):0{chance.randint(1, 3)}}" for _ in range(200)]
    assert unfold_hosts(cluster.run(f"scontrol show hostlist {','.join(hosts)}").ok().out) == hosts
