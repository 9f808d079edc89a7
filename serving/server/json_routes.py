"""The JSON routes: classifying texts, and describing the models."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from mpd.errors import MPDError
from mpd.inference import explain
from mpd.inference.scores import Scores
from mpd.serving.contract import RequestOptions, short_fingerprint
from mpd.serving.server import encoder_routes
from mpd.serving.server.admission import CostEstimate, HttpError
from mpd.serving.server.batcher import TURN_SIZE
from mpd.serving.server.middleware import header, json_response
from mpd.serving.server.models import ServedClassifier, ServedEncoder, ServedModel
from mpd.serving.server.registry import model_of, registry_of
from mpd.serving.server.schemas import (
    GET_ERRORS,
    POST_ERRORS,
    ClassifyRequest,
    ClassifyResponse,
    ModelInfo,
    ModelList,
    json_body,
)
from mpd.serving.server.stage import Explanations
from mpd.serving.server.workers import INLINE_SIZE
from mpd.texts import Text

MAX_EXPLAINED = 2048  # the most texts times classes that one request may have explained
_OTHER_FIELDS = 16  # a record's other fields take about as long to write as this many numbers

Body = TypeVar("Body", bound=BaseModel)

router = APIRouter(tags=["JSON"])
_writing = CostEstimate()  # of writing each probability of a response


@router.post(
    "/v1/classify",
    response_model=ClassifyResponse,
    responses=POST_ERRORS,
    openapi_extra=json_body("ClassifyRequest"),
)
async def classify(request: Request) -> Response:
    """Labels and probabilities, in the order of the texts."""
    return await classify_body(request, validated(ClassifyRequest, read_json(request)))


async def classify_body(request: Request, body: ClassifyRequest) -> Response:
    served = classifier_of(request, body.model)
    model = served.model
    explained_classes = min(body.top_k or explain.CLASSES, len(model.classes)) if body.explain else 0
    if len(body.texts) * explained_classes > MAX_EXPLAINED:
        raise MPDError(f"A request can explain {MAX_EXPLAINED:,} scores. Send fewer texts, or lower top_k.")
    options = RequestOptions.of(model, body.threshold, body.max_novelty, body.novelty)
    texts = registry_of(request).check_texts(body.texts, served)
    write = partial(_write_results, options=options, top_k=body.top_k)
    results = await answer(request, served, texts, options, write, explained_classes)
    opening = to_json({"model": served.name, "fingerprint": short_fingerprint(served.fingerprint)})
    return Response(
        b'%s,"results":[%s]}' % (opening.removesuffix(b"}"), results), media_type="application/json"
    )


async def answer(
    request: Request,
    served: ServedClassifier,
    texts: list[Text],
    options: RequestOptions,
    write: Callable[[Scores, Explanations], bytes],
    explained_classes: int = 0,
) -> bytes:
    """Admit and classify the texts, and `write` their results as JSON, in parts that commas then join."""
    request.scope["text_count"] = len(texts)
    record_size = len(served.model.classes) + _OTHER_FIELDS
    with served.admit(texts, _writing.seconds * record_size * len(texts), explained_classes) as reservation:
        scores, explanations = await served.classify(texts, options, reservation, explained_classes)
        pieces, step = [], max(1, TURN_SIZE // record_size)
        inline = len(texts) * record_size <= INLINE_SIZE and not explained_classes
        for start in range(0, len(texts), step):
            part = scores.take(slice(start, start + step)) if len(texts) > step else scores
            write_part = partial(write, part, explanations[start : start + step])
            pieces.append(await served.workers.run(write_part, inline, _writing, len(part.cut) * record_size))
    return b",".join(pieces)


def classifier_of(request: Request, name: str | None) -> ServedClassifier:
    if isinstance(served := model_of(request, name), ServedEncoder):
        raise MPDError(f"{served.name} is an encoder. Train a classifier on it: mpd train TRAIN --model URL")
    return served


def read_json(request: Request) -> Any:
    """The parsed body, or None if the request does not say that it is JSON."""
    # Requiring this content type blocks cross-site requests, as a browser must then send a CORS preflight.
    kind = header(request.scope, b"content-type").partition(";")[0].strip().lower()
    try:
        is_json = kind.startswith("application/") and kind.endswith(("/json", "+json"))
        return json.loads(request.scope["body"]) if is_json else None
    except json.JSONDecodeError as error:
        raise MPDError(f"The body is not valid JSON, at character {error.pos}: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise HttpError(400, "The body is not UTF-8, or is nested too deeply.") from None


def validated(schema: type[Body], value: Any) -> Body:
    """Raises the first error in one sentence. Pydantic's own message would quote the request."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    if not (place := first["loc"]):
        example = '{"texts": ["..."]}' if schema is ClassifyRequest else '{"inputs": "..."}'
        raise MPDError(
            f"Send a JSON object such as {example}, with the header Content-Type: application/json"
        )
    if place[0] == "texts" and len(place) > 1:
        raise MPDError(f"At index {place[1]}, expected a text, a record, or a pair as a list of two texts.")
    if place[0] == "inputs" and len(place) > 1:
        raise MPDError('"inputs" is a text, a pair ["a", "b"], or a batch such as [["first"], ["second"]].')
    raise MPDError(f"{'.'.join(map(str, place))[:40]}: {first['msg']}. See /docs.")


def _write_results(
    scores: Scores, explanations: Explanations, options: RequestOptions, top_k: int | None
) -> bytes:
    """The results as JSON, without the list's brackets. Pydantic writes numbers faster than `json` does."""
    records = scores.records(options.threshold, top_k, options.max_novelty)
    for record, explanation in zip(records, explanations, strict=False):
        record |= explanation
    return to_json(records)[1:-1]


@router.get("/v1/models", response_model=ModelList, responses=GET_ERRORS)
async def list_models(request: Request) -> Response:
    """The models, and the server's limits."""
    registry = registry_of(request)
    models = [_describe(registry.find(name), request) for name in registry.folders]
    return json_response({"models": models, "limits": asdict(registry.limits)})


@router.get("/v1/models/{name}", response_model=ModelInfo, responses=GET_ERRORS)
async def describe_model(name: str, request: Request) -> Response:
    return json_response(_describe(model_of(request, name), request))


def _describe(served: ServedModel, request: Request) -> dict[str, Any]:
    identity = {"name": served.name, "fingerprint": short_fingerprint(served.fingerprint)}
    if isinstance(served, ServedEncoder):
        return {
            **identity,
            "kind": "encoder",
            "encoder": encoder_routes.describe(served, registry_of(request).limits),
        }
    model = served.model
    return {
        **identity,
        "kind": model.space.kind,
        "classes": model.classes,
        "pairs": model.pairs,
        "text_columns": list(model.text_columns),
        "stages": len(model.stages),
        "novelty": model.has_novelty,
        "threshold": model.limits.threshold,
        "max_novelty": model.limits.max_novelty,
        "class_thresholds": model.limits.by_class(model.classes),
        "grades": model.space.grades,
        "hierarchy": model.space.hierarchy,
        "none_label": model.space.none,
        "audit": served.audit.agreement and served.audit.agreement.summary(),
        "encoder": None,
    }
