# The GPU runtime; docs/training.md has its usage. It runs as a user other than root, and has the C compiler and Python
# headers that Triton needs, but no nvcc.
# The base images, their apt packages and PyTorch's CUDA wheel are untested. The pip steps built the extensions on
# Debian 12, with Python 3.11, nvcc 13.0 and PyTorch's CPU build, and doctor, train and generate then ran on the CPU.
# CUDA's major version must be that of the PyTorch in constraints.txt.
ARG CUDA=13.0.1

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends g++ python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /source
# The dependencies have a layer of their own, so that a change to the sources does not download them again.
COPY constraints.txt pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY . .
# With the GPUs named, a CUDA extension that does not compile fails the build.
ARG CUDA_ARCH=8.0,9.0,10.0,12.0
RUN FUSEWRIGHT_BUILD_EXT=1 FUSEWRIGHT_CUDA_ARCH="$CUDA_ARCH" \
    pip install --no-cache-dir --no-build-isolation --no-deps .

FROM nvidia/cuda:${CUDA}-base-ubuntu24.04
# Triton compiles its launchers at run time, with a C compiler and Python's headers. It brings its own ptxas.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev python3 python3-dev \
    && rm -rf /var/lib/apt/lists/*
# Downloads and compiled kernels go under the home folder. Any user may write there, so `docker run --user` works.
RUN useradd --uid 10001 --create-home fusewright && install -d -m 1777 /home/fusewright /work
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HOME=/home/fusewright USER=fusewright
USER 10001
WORKDIR /work
CMD ["fusewright", "doctor"]
