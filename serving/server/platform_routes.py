"""The routes that other platforms' clients expect: text-embeddings-inference's, and SageMaker's."""

import math
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from mpd.errors import MPDError
from mpd.inference.scores import Scores
from mpd.serving.contract import RequestOptions
from mpd.serving.server.admission import HttpError
from mpd.serving.server.json_routes import (
    answer,
    classifier_of,
    classify_body,
    read_json,
    validated,
)
from mpd.serving.server.registry import registry_of
from mpd.serving.server.schemas import (
    POST_ERRORS,
    ClassifyRequest,
    ClassifyResponse,
    Prediction,
    PredictParameters,
    PredictRequest,
    errors,
    json_body,
)

REGRESSION_LABEL = "value"
_SMALLEST = 1e-30  # probability, so that every logit is finite

Predictions = list[Prediction] | list[list[Prediction]]

router = APIRouter(tags=["Other platforms"])
_PREDICT: dict[str, Any] = {
    "response_model": Predictions,
    "responses": POST_ERRORS,
    "openapi_extra": json_body("PredictRequest"),
}


@router.post("/", include_in_schema=False)
@router.post("/predict", **_PREDICT)
async def predict(request: Request) -> Response:
    """As text-embeddings-inference: each text's classes with their scores, the answer first."""
    return await _predict(request, validated(PredictRequest, read_json(request)), None)


@router.post("/v1/models/{name}/predict", **_PREDICT)
async def predict_with(name: str, request: Request) -> Response:
    """The same, on a server with several models."""
    return await _predict(request, validated(PredictRequest, read_json(request)), name)


@router.post(
    "/invocations",
    response_model=ClassifyResponse | Predictions,
    responses=POST_ERRORS,
    openapi_extra=json_body("ClassifyRequest", "PredictRequest"),
)
async def invocations(request: Request) -> Response:
    """SageMaker's route. It answers `texts` as /v1/classify does, and `inputs` as /predict does."""
    if isinstance(value := read_json(request), dict) and "inputs" in value:
        return await _predict(request, validated(PredictRequest, value), None)
    return await classify_body(request, validated(ClassifyRequest, value))


@router.get("/health", responses=errors(503))
@router.get("/ping", responses=errors(503))
async def ping(request: Request) -> dict[str, bool]:
    """Answers 200 once every model is loaded and warmed up."""
    registry_of(request).check_ready()
    return {"ready": True}


async def _predict(request: Request, body: PredictRequest, name: str | None) -> Response:
    served, parameters = classifier_of(request, name), body.parameters or PredictParameters()
    model, inputs = served.model, body.inputs
    is_batch = isinstance(inputs, list) and isinstance(inputs[0], list)
    if isinstance(inputs, list) and not is_batch and len(inputs) > 1 + model.pairs:
        raise MPDError('Here a list of texts is one pair. Send a batch as [["first"], ["second"]].')
    own = "softmax" if model.space.exclusive else "sigmoid"
    if parameters.function_to_apply not in (None, "none", own):
        raise MPDError(f"This classifier's scores come from a {own}. Leave out function_to_apply.")
    options = RequestOptions.of(model, None, None, False)
    texts = registry_of(request).check_texts(inputs if is_batch else [inputs], served)
    logits = body.raw_scores or parameters.function_to_apply == "none"
    must_fit = body.truncate is False or body.truncation_direction.lower() == "left"
    write = partial(_write_predictions, top_k=parameters.top_k, logits=logits, must_fit=must_fit)
    lists = await answer(request, served, texts, options, lambda scores, _: write(scores))
    # Hugging Face's client sends `parameters`, and expects a list for each text even if there is only one.
    return Response(b"[%s]" % lists if is_batch or body.parameters else lists, media_type="application/json")


def _write_predictions(scores: Scores, top_k: int | None, logits: bool, must_fit: bool) -> bytes:
    """A list for each text, with commas between them. A refused text's list is empty."""
    if must_fit and scores.cut.any():
        raise HttpError(413, 'A text is too long, and only its end can be cut. Send "truncate": true.')
    if scores.space.kind == "regression":
        names, values = [REGRESSION_LABEL], np.array(scores.predictions)[:, None]
        order = np.zeros_like(values, int)
    else:
        names = [
            label if isinstance(label, str) else to_json(label).decode() for label in scores.space.classes
        ]
        values = _logits(scores) if logits else scores.probabilities
        # A class's own threshold, or the median of grades, may choose a class that is not the likeliest.
        order = np.lexsort((-scores.probabilities, ~scores.given))[:, :top_k]
    lists, parents = [], scores.parents()
    for row, record in enumerate(scores.records(top_k=1)):
        marks = {name: True for name in ("cut", "fallback") if record.get(name)}
        classes = [] if record["label"] is None else order[row].tolist()
        found = list(zip([names[index] for index in classes], values[row, classes].tolist(), strict=True))
        if parent := parents.get(row):  # in a hierarchy, it stands in for all the classes
            found = [(parent[0], math.log(parent[1]) if logits else parent[1])]
        lists.append([{"label": label, "score": score, **marks} for label, score in found])
    return to_json(lists)[1:-1]


def _logits(scores: Scores) -> np.ndarray:
    """Logits whose softmax or sigmoid gives the probabilities, at whichever stage they were made."""
    logs = np.log(scores.probabilities.clip(_SMALLEST))
    return logs if scores.space.exclusive else logs - np.log((1 - scores.probabilities).clip(_SMALLEST))
