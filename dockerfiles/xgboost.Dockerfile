# Built by `tensortap build xgboost`, which supplies the context: wheels/ with the lists of requirements
# (and, for a build with no network, their wheels), and tensortap/ with tensortap's own wheel.
# The base image needs python3 (3.10 or later) with its venv module, and nothing else.
ARG BASE_IMAGE=python:3.11-slim

# A stage of its own keeps the wheels out of the image.
FROM ${BASE_IMAGE} AS libraries
ARG PIP_NO_INDEX=0
ENV PIP_FIND_LINKS=/wheels PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv --system-site-packages /opt/venv
COPY wheels /wheels
RUN /opt/venv/bin/pip install -r /wheels/requirements.txt

FROM ${BASE_IMAGE}
COPY --from=libraries /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
COPY tensortap /tmp/tensortap
RUN pip install --no-index --no-deps --no-cache-dir --disable-pip-version-check /tmp/tensortap/*.whl \
 && rm -r /tmp/tensortap \
 && printf '#!/bin/sh\nexec tensortap train\n' > /opt/venv/bin/train \
 && chmod 755 /opt/venv/bin/train
# SageMaker starts an image with the single argument `train`.
CMD ["train"]
