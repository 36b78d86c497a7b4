# From the repository's root: docker build -f k8s/Dockerfile -t YOUR_REGISTRY/memplane:0.1.0 .
# One image serves CPUs and GPUs. CUDA's libraries come as wheels, and its driver from the node.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with gcc, and nvcc needs g++. NIXL needs the system's verbs for RDMA.
RUN apt-get update && apt-get install -y --no-install-recommends gcc g++ git pandoc libibverbs1 ibverbs-providers ibverbs-utils librdmacm1 libnuma1 && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 1000 --no-create-home --home-dir /home/memplane memplane

ARG ROOT=
ARG UV_COMPILE_BYTECODE=1
ARG UV_NO_CACHE=1
COPY requirements.lock $ROOT/src/
RUN python3 -m venv $ROOT/opt/memplane && $ROOT/opt/memplane/bin/pip install --quiet uv
COPY pyproject.toml README.md LICENSE $ROOT/src/
RUN $ROOT/opt/memplane/bin/uv pip install --quiet --python $ROOT/opt/memplane/bin/python --constraint $ROOT/src/requirements.lock -r $ROOT/src/pyproject.toml
# vLLM turns FlashInfer and DeepGEMM off unless it finds a toolkit. The wheels hold one, but for a few names.
RUN mkdir -p $ROOT/usr/local && ln -s $ROOT/opt/memplane/lib/python3.*/site-packages/nvidia/cu13 $ROOT/usr/local/cuda
RUN cd -P $ROOT/usr/local/cuda && ln -s lib lib64 && ln -s libcudart.so.13 lib/libcudart.so && ln -s ../../../triton/backends/nvidia/bin/cuobjdump ../../../triton/backends/nvidia/bin/nvdisasm bin/
# Several gigabytes, which save every new pod minutes of compiling. An image for CPUs needs none: give 0.
ARG GPU_KERNELS=1
RUN [ "$GPU_KERNELS" = 0 ] || PIP_NO_CACHE_DIR=1 /opt/memplane/bin/python -m flashinfer download-kernels
COPY . $ROOT/src/
RUN $ROOT/opt/memplane/bin/uv pip install --quiet --python $ROOT/opt/memplane/bin/python --no-deps $ROOT/src
# KubeRay may start Ray in a login shell, which forgets PATH.
RUN mkdir -p $ROOT/usr/local/bin && ln -s $ROOT/opt/memplane/bin/ray $ROOT/opt/memplane/bin/memplane $ROOT/opt/memplane/bin/ninja $ROOT/usr/local/bin/
# Without this file in its home, a Ray head asks cloud metadata services where it is.
RUN mkdir -p $ROOT/home/memplane && echo '{}' > $ROOT/home/memplane/ray_bootstrap_config.yaml
RUN chown -R 1000:1000 /home/memplane

ENV PATH=/opt/memplane/bin:$PATH:/usr/local/nvidia/bin HOME=/home/memplane NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells neither the loader nor the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000
WORKDIR /home/memplane
