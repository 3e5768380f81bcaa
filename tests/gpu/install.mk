# What the tests in tests/gpu run on. pytest itself stays in .venv.

CUDA_TORCH ?= torch==2.14.1

# 5.5 GB. The last two packages are the headers that the stand-in is compiled with.
.envs/cuda/has-torch:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet '$(CUDA_TORCH)' numpy mpich 'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*'
	touch $@

# After .venv, because two editable installs at once would write the same egg-info.
.envs/cuda/installed: setup.cfg .envs/cuda/has-torch | .venv/installed-for-tests
	$(@D)/bin/pip install --quiet --editable '.[mpi]'
	touch $@

.envs/stand-in/installed: .envs/cuda/installed $(wildcard tests/gpu/stand_in/*)
	tests/gpu/stand_in/build .envs/cuda/lib/python3*/site-packages $(@D)
	touch $@

# A directory for PYTHONPATH. torch 2.13 crashes on a default NCCL group that is not the first, and 2.14 does not.
.envs/cuda-2.13/installed: | .envs/cuda/installed
	.envs/cuda/bin/pip install --quiet --no-deps --upgrade --target $(@D) 'torch===2.13.0'
	ln -sfn $(CURDIR)/.envs/cuda/lib/python3*/site-packages/nvidia $(@D)/nvidia
	touch $@
