#!/bin/sh
# The image's arguments are those of mpd serve. SageMaker gives the one word "serve" instead.
if [ "$*" = serve ]; then
    set -- /opt/ml/model --port "${SAGEMAKER_BIND_TO_PORT:-8080}" --workers "${SAGEMAKER_MODEL_SERVER_WORKERS:-1}"
fi
exec mpd serve --host 0.0.0.0 "$@"
