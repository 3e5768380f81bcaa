# What the tests in tests/platforms run on. Each is a directory of .envs, and is complete once it has `installed`.

PLATFORMS := frameworks scripts prefixes intel mvapich apptainer lmod environment-modules kube ray sagemaker trixie oldest newest

conda = micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge
# An environment that also sees the torch and wrapper of .venv, or of the environment whose bin is the argument.
overlay = $(PYTHON) -m venv $(@D) && \
	$(or $1,$(BIN))/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	>$$(echo $(@D)/lib/*/site-packages)/base.pth && $(@D)/bin/pip install --quiet
apt = DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends

.envs/frameworks/installed: | .venv/installed-for-tests
	$(overlay) accelerate deepspeed hydra-core jax lightning submitit transformers
	touch $@

# Every library in trampoline/boot/source/libraries.py, on a CUDA build of torch. tests/scripts runs there.
.envs/scripts/installed: trampoline/boot/source/libraries.py | .envs/cuda/installed
	$(call overlay,.envs/cuda/bin) '$(CUDA_TORCH)' torchvision torchaudio torchdata einops timm scipy pandas scikit-learn h5py \
		transformers datasets evaluate accelerate peft trl diffusers sentencepiece tiktoken webdataset \
		opencv-python-headless matplotlib wandb tensorboard rich termcolor hydra-core tyro fire rootutils psutil \
		lightning pytorch-lightning fairscale pycocotools seaborn
	touch $@

.envs/prefixes/installed:
	$(conda) conda numactl pixi uv
	touch $@

.envs/intel/installed:
	$(PYTHON) -m venv $(@D) && $(@D)/bin/pip install --quiet impi-rt
	touch $@

.envs/mvapich/installed:
	$(conda) mvapich
	ln -sf libmpi.so $(@D)/lib/libmpi.so.12 # the name that mpi4py's wheel asks for
	touch $@

.envs/apptainer/installed:
	$(conda) apptainer
	touch $@

# Both of the tools that sites use for module files.
.envs/lmod/installed .envs/environment-modules/installed:
	$(conda) $(notdir $(@D))
	touch $@

# For kubernetes/cluster. Debian's packages are only unpacked, so that no daemon is installed on the machine.
.envs/kube/installed:
	$(conda) kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 coredns
	$(apt) etcd-server openssl
	cd $(@D) && apt-get download -qq containerd runc containernetworking-plugins
	for package in $(@D)/*.deb; do dpkg --extract $$package $(@D) && rm $$package; done
	touch $@

# Later releases of Ray ask clouds' metadata servers even with statistics off.
.envs/ray/installed: | .venv/installed-for-tests
	$(overlay) 'ray[default]==2.40.0' torchx==0.7.0 kubernetes==25.3.0 'click<8.2' 'setuptools<80'
	# It finds its own address by a route to a public one. Aim that, and its look for TPUs, at the test cluster.
	sed -i 's/8\.8\.8\.8\|metadata\.google\.internal/10.77.0.1/' \
		$(@D)/lib/*/site-packages/ray/_private/services.py $(@D)/lib/*/site-packages/ray/_private/accelerators/tpu.py
	touch $@

.envs/sagemaker/installed: | .venv/installed-for-tests
	$(overlay) sagemaker-training
	touch $@

# Debian 13, for Slurm 24.11 and for a torch with its own mpi backend and no libuv.
.envs/trixie/installed:
	$(apt) debootstrap debian-archive-keyring
	debootstrap --variant=minbase trixie $(@D) >/dev/null
	printf '#!/bin/sh\nexit 101\n' | install /dev/stdin $(@D)/usr/sbin/policy-rc.d # starts no daemon
	chroot $(@D) env $(apt) slurmd slurmctld slurm-client iproute2 procps hostname openmpi-bin \
		python3-torch python3-mpi4py python3-click >/dev/null
	touch $@

.envs/oldest/installed:
	$(conda) python=3.10 'pytorch-cpu=2.8' 'libblas=*=*openblas' numpy click=8.1 mpi4py mpich
	touch $@

.envs/newest/installed:
	$(conda) python=3.14 pytorch-cpu 'libblas=*=*openblas' numpy click mpi4py mpich
	touch $@
