# The image is the portable bundle (packaging/bundle.py) on a glibc base. So the init container can copy the very
# program that was tested into an application's image, and the base's own Python is needed only to build.
# BASE_IMAGE: any Debian or Ubuntu image with Python 3.10 or later and pip, for amd64 or arm64.
ARG BASE_IMAGE=python:3.13-slim-bookworm

FROM ${BASE_IMAGE} AS build
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends bash-static gcc libc6-dev >/dev/null
WORKDIR /src
COPY pyproject.toml constraints.txt ./
COPY packaging packaging
RUN python3 packaging/bundle.py --tree /opt/gpuvalidate --only runtime
COPY . .
RUN python3 packaging/bundle.py --tree /opt/gpuvalidate --only product

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="gpuvalidate" \
      org.opencontainers.image.description="Tells whether an NVIDIA GPU node can run work and, if not, why"
# NCCL opens these by name when the load test sends its all-reduce through the RDMA adapters.
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends libibverbs1 ibverbs-providers >/dev/null \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/gpuvalidate /opt/gpuvalidate
# The GPU Operator starts everything through sh. A static one survives a bad LD_LIBRARY_PATH, and it is bash because
# dash reads the $(<file) of the operator's wait scripts as empty.
COPY --from=build /bin/bash-static /usr/local/bin/bash-static
COPY --from=build /usr/share/doc/bash-static/copyright /usr/local/share/doc/bash-static/copyright
RUN ln -s /opt/gpuvalidate/bin/gpuvalidate /opt/gpuvalidate/bin/nvidia-validator /usr/local/bin/ \
    && echo /usr/local/nvidia/lib64 >/etc/ld.so.conf.d/nvidia.conf \
    && ln -sf /usr/local/bin/bash-static /bin/sh
# GKE mounts the driver at /usr/local/nvidia and runs no ldconfig, so ld.so.conf alone would not find it.
# "void" asks the NVIDIA runtime for nothing; the device plugin overrides it in a pod that is given a GPU.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=${PATH}:/usr/local/nvidia/bin \
    NVIDIA_VISIBLE_DEVICES=void \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["gpuvalidate"]
CMD []
