# The gateway. A worker runs on the machine that holds the repositories, not in this image.

FROM python:3.15-slim AS build
# stringzilla has no wheel for this Python, so it is built from source.
RUN apt-get update && apt-get install -y --no-install-recommends g++ libc6-dev
WORKDIR /source
COPY . .
RUN python -m venv /opt/workbridge \
    && /opt/workbridge/bin/pip install --no-cache-dir --constraint constraints.txt '.[postgres]'

FROM python:3.15-slim
RUN useradd --uid 10001 --create-home --home-dir /var/lib/workbridge workbridge
COPY --from=build /opt/workbridge /opt/workbridge
ENV PATH=/opt/workbridge/bin:$PATH \
    WORKBRIDGE_HOST=0.0.0.0 \
    WORKBRIDGE_PORT=8750 \
    WORKBRIDGE_STATE_DIR=/var/lib/workbridge
USER 10001
VOLUME /var/lib/workbridge
EXPOSE 8750
HEALTHCHECK --interval=5s --timeout=3s --start-period=10s CMD ["python", "-c", \
    "import os, urllib.request as r; r.urlopen(f'http://127.0.0.1:{os.environ[\"WORKBRIDGE_PORT\"]}/healthz')"]
ENTRYPOINT ["workbridge"]
CMD ["serve"]
