# This image has not been built or run by the project: its tests have neither Docker nor a GPU.
#
#     docker build -f runtime/Dockerfile -t dflash-trt .
#     docker run --gpus all -v "$PWD/qwen3-8b:/bundle" dflash-trt build /bundle
#     docker run --gpus all -v "$PWD/qwen3-8b:/bundle" -v dflash-cache:/cache -p 127.0.0.1:8000:8000 -e DFLASH_TRT_API_KEY dflash-trt
#
# Engines fit only the TensorRT that built them, so build them in this image.
ARG BASE=nvcr.io/nvidia/tensorrt:26.02-py3
FROM ${BASE}

COPY pyproject.toml README.md LICENSE /src/
COPY dflash_trt /src/dflash_trt
# TensorRT comes with the image, and Triton with torch.
RUN pip install --no-cache-dir "/src[serve]" "polygraphy>=0.53"

# Measured step costs and compiled kernels. Mount a volume here, or each container makes them again.
ENV DFLASH_TRT_CACHE=/cache/dflash-trt TRITON_CACHE_DIR=/cache/triton TORCHINDUCTOR_CACHE_DIR=/cache/inductor
VOLUME /cache

EXPOSE 8000
ENTRYPOINT ["dflash-trt"]
CMD ["serve", "/bundle", "--host", "0.0.0.0"]
