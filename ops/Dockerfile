# From the repository's root:  docker build -f ops/Dockerfile -t histvault .
FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY histvault histvault
RUN python -m venv /opt/histvault \
    && /opt/histvault/bin/pip install --no-cache-dir --constraint constraints.txt '.[all]'

FROM python:3.13-slim
COPY --from=build /opt/histvault /opt/histvault
RUN useradd --uid 10001 --create-home histvault && install -d -o histvault /data
USER 10001
ENV PATH=/opt/histvault/bin:$PATH HISTVAULT_DATA_DIR=/data HISTVAULT_METRICS_ADDRESS=0.0.0.0:9464
ENTRYPOINT ["histvault"]
