# Adds autotune to a vLLM image, in an environment of its own, so that neither changes the other's packages.
#   docker build --build-arg BASE=vllm/vllm-openai:v0.32.0 --tag autotune .
ARG BASE=vllm/vllm-openai:latest
FROM ${BASE}
USER root

# pip reads these, for a mirror.
ARG PIP_INDEX_URL
ARG PIP_TRUSTED_HOST
COPY pyproject.toml README.md /tmp/autotune/
COPY autotune /tmp/autotune/autotune
RUN python3 -m venv /opt/autotune \
    && /opt/autotune/bin/python -I -m pip install --no-cache-dir --quiet '/tmp/autotune[parquet,postgres]' \
    && rm -r /tmp/autotune

# For a base image that is not root, name its user.
ARG RUN_AS=root
USER ${RUN_AS}
# With -I, the image's PYTHONPATH reaches vLLM and not autotune.
ENTRYPOINT ["/opt/autotune/bin/python", "-I", "-m", "autotune"]
CMD ["--help"]
