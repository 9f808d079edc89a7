# From the repository's root:
#   docker build -f docker/serve.Dockerfile -t mpd-serve .
#   docker run -p 127.0.0.1:8000:8000 -v "$PWD/sentiment:/models/sentiment:ro" mpd-serve /models/sentiment
# On SageMaker, it serves the classifier in /opt/ml/model on port 8080.
FROM python:3.12-slim

# For a GPU: --build-arg EXTRAS=serve,gpu. That installs the CUDA libraries, so the host needs only the driver.
ARG EXTRAS=serve
# Triton, which runs our GPU kernels, builds a C file when it first launches one.
RUN case "$EXTRAS" in *gpu*) \
    apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*;; \
    esac
COPY docker/entrypoint.sh /entrypoint.sh
COPY . /src
RUN pip install --no-cache-dir "/src[$EXTRAS]" && rm -rf /src && useradd --create-home --uid 1000 mpd

USER 1000
EXPOSE 8000 8080
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
HEALTHCHECK --start-period=2m CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/v2/health/ready')"]
ENTRYPOINT ["sh", "/entrypoint.sh"]
