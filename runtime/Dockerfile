# This image has not been built or run by the project: its tests have neither Docker nor a GPU.
#
#     docker build -f runtime/Dockerfile --build-arg USER_ID="$(id -u)" -t dflash-trt .
#     docker run --gpus all -v "$PWD/qwen3-8b:/bundle" -v dflash-cache:/cache dflash-trt build /bundle
#     docker run --gpus all -v "$PWD/qwen3-8b:/bundle" -v dflash-cache:/cache -p 127.0.0.1:8000:8000 -e DFLASH_TRT_API_KEY dflash-trt
#
# Engines fit only the TensorRT that built them, so build them in this image.
ARG BASE=nvcr.io/nvidia/tensorrt:26.02-py3
FROM ${BASE}

COPY pyproject.toml README.md LICENSE constraints.txt runtime/constraints-gpu.txt /src/
COPY dflash_trt /src/dflash_trt
# TensorRT comes with the image.
RUN pip install --no-cache-dir --constraint /src/constraints.txt --constraint /src/constraints-gpu.txt \
    "/src[serve,kernels]" polygraphy

# `build` writes into the mounted bundle, so this should be its owner. The base image may have given the id a name already.
ARG USER_ID=1000
RUN useradd --non-unique --uid "${USER_ID}" --no-log-init --no-create-home --home-dir /cache dflash \
    && install -d -o "${USER_ID}" -m 700 /cache
USER ${USER_ID}

# Downloads, bundles, measurements and compiled kernels. Mount a volume here, or each container makes them again.
# It is the home folder too, since that is where other libraries keep their caches.
ENV HOME=/cache HF_HOME=/cache/huggingface DFLASH_TRT_CACHE=/cache/dflash-trt \
    TRITON_CACHE_DIR=/cache/triton TORCHINDUCTOR_CACHE_DIR=/cache/inductor
VOLUME /cache

EXPOSE 8000
# A first start may download, convert and build for hours, and answers 503 meanwhile. The first 200 ends that grace.
HEALTHCHECK --start-period=6h --interval=30s --timeout=10s CMD ["python3", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]

ENTRYPOINT ["dflash-trt"]
# This listens beyond loopback, so it starts only if DFLASH_TRT_API_KEY is set.
CMD ["serve", "/bundle", "--host", "0.0.0.0"]
