# The `kbit` command, for CPUs (the default) or, with `--target cuda`, for NVIDIA GPUs too.
# docs/install.md shows how to run the images.

FROM debian:12-slim AS sources
WORKDIR /src
RUN apt-get update && apt-get install -y --no-install-recommends make \
    && rm -rf /var/lib/apt/lists/*
# The packages come first, so that a change to the sources does not install them again.
COPY Makefile ./
COPY scripts scripts
RUN make install-build
COPY . .

FROM sources AS build-cpu
RUN make build && cmake --install build --prefix /staged --strip

FROM sources AS build-cuda
ARG CUDA_ARCHITECTURES="75;80;89;90;120"
# NVIDIA's wheels are the toolkit without the links that CMake looks for.
RUN scripts/install-packages python3-pip \
    && pip install --no-cache-dir --no-deps --target /wheels -r scripts/requirements-cuda.txt \
    && mv /wheels/nvidia/cu13 /usr/local/cuda \
    && mv /wheels/nvidia/nccl/include/* /usr/local/cuda/include \
    && mv /wheels/nvidia/nccl/lib/* /usr/local/cuda/lib \
    && ln -s lib /usr/local/cuda/lib64 \
    && ln -s libcudart.so.13 /usr/local/cuda/lib/libcudart.so \
    && ln -s libcublas.so.13 /usr/local/cuda/lib/libcublas.so \
    && ln -s libcublasLt.so.13 /usr/local/cuda/lib/libcublasLt.so \
    && ln -s libnccl.so.2 /usr/local/cuda/lib/libnccl.so
ENV PATH=/usr/local/cuda/bin:$PATH
# The build leaves out a module whose tools it cannot find, so `ls` insists on both.
RUN make build CUDA_ARCHITECTURES="$CUDA_ARCHITECTURES" \
    && cmake --install build --prefix /staged --strip \
    && ls /staged/lib/libkbit_cuda.so /staged/lib/libkbit_nccl.so

FROM debian:12-slim AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends \
      ca-certificates libcurl4 libedit2 libfmt9 libonig5 libsimdjson14 libssl3 libutf8proc2 \
      libyaml-cpp0.7 openmpi-bin \
    && rm -rf /var/lib/apt/lists/*
# Anyone may write to these folders, so that `docker run --user` works with any id.
RUN useradd --uid 1000 --create-home kbit && mkdir -m 1777 /cache /work
ENV XDG_CACHE_HOME=/cache
WORKDIR /work
EXPOSE 8000
ENTRYPOINT ["kbit"]

FROM runtime AS cuda
COPY --from=build-cuda /usr/local/cuda/lib/libcublasLt.so.13 /usr/local/cuda/lib/libnccl.so.2 /usr/local/lib/
COPY --from=build-cuda /staged /usr/local
RUN ldconfig
# NVIDIA's container runtime reads these, and mounts the host's driver.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000

FROM runtime AS cpu
COPY --from=build-cpu /staged /usr/local
USER 1000:1000
