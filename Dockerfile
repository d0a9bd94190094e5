# docker build -t zoapmc .                           CPU
# docker build -t zoapmc --build-arg TORCH=cu130 .   CUDA; run it with --gpus all
FROM python:3.12-slim
ARG TORCH=cpu
RUN pip install --no-cache-dir torch --index-url "https://download.pytorch.org/whl/${TORCH}"
COPY . /src
RUN pip install --no-cache-dir "/src[astro,medical,mri,cluster]" && rm -r /src \
    && useradd --create-home --uid 1000 zoapmc && install -d -o zoapmc /data
USER zoapmc
# These stay writable when the container runs under the caller's own user id.
ENV MPLCONFIGDIR=/tmp/matplotlib HF_HOME=/tmp/huggingface
WORKDIR /data
ENTRYPOINT ["zoapmc"]
CMD ["--help"]
