# docker build --tag nemo-aligner .
# The base needs Python 3.11 or later, with pip. If it has torch, that must be 2.11 or later.
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:26.04-py3
FROM ${BASE_IMAGE}

ARG EXTRAS=megatron,pytriton,serve,wandb
COPY . /opt/nemo-aligner
RUN sh /opt/nemo-aligner/docker/install.sh python3 "${EXTRAS}"

WORKDIR /workspace
CMD ["nemo-aligner", "--help"]
