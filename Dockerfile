# A server for one model. docs/guides/deploy.md says how to run it.
#
# NOT BUILT: this file is linted, and its steps have been run on a CPU without Docker, but we have made no image of it.

# torch's wheels bring their own CUDA libraries, and the NVIDIA Container Toolkit mounts the driver.
FROM python:3.11-slim-bookworm

# g++ builds our CPU kernel, and stays because Triton and torch.compile need it at run time.
# Debian keeps only the newest version of a package, so a pinned one would soon not install.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl g++ tini \
    && rm -rf /var/lib/apt/lists/*

# These are most of the image. In a layer of their own, they outlast a change to the source.
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch triton

# An install goes on without the C++ kernel if that does not compile, but an image must not.
# `init` puts the ready configs and the samples in /app.
ARG EXTRAS=gpu,cache-dit,transfer
COPY . /src/
WORKDIR /app
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[${EXTRAS}]" \
    && rm -rf /src/build \
    && python -c "from visualgen.kernels import library; library.require()" \
    && visualgen init /app

# The server writes only to /data, /cache and /tmp. Their mode lets it run under any user id.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache visualgen \
    && install --directory --mode 1777 /data /cache
USER 10001:10001
VOLUME ["/data", "/cache"]

# Weights, Triton's kernels and the choices of --fast are kept under HOME. torch.compile would use /tmp.
# Some clusters mount the driver in /usr/local/nvidia, and leave it to the image to look there.
ENV HOME=/cache \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

EXPOSE 8000
# Healthy means ready for work. The first start may have to download the weights.
HEALTHCHECK --start-period=1h --interval=10s --timeout=5s \
    CMD ["curl", "--fail", "--silent", "--show-error", "--noproxy", "*", "http://127.0.0.1:8000/health"]

# tini reaps the ranks that a dead worker leaves. It passes SIGTERM to the server alone, so the worker can finish.
# Give the model and any more flags as arguments, and the key as VISUALGEN_API_KEY in the environment.
ENTRYPOINT ["tini", "-s", "--", "visualgen", "serve", \
    "--host", "0.0.0.0", "--port", "8000", "--storage", "/data/storage", "--log_format", "json"]
CMD ["pocket-4step"]
