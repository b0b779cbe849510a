# MinIO's own images can no longer be pulled. This is conda-forge's build, which the tests run on.
FROM condaforge/miniforge3
RUN conda install --yes --quiet minio-server=2025.01.20.14.49.07 curl && conda clean --all --yes
ENTRYPOINT ["minio"]
