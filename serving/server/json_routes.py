"""The JSON routes: classifying texts, and describing the models."""

import json
from dataclasses import asdict
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from pydantic_core import to_json

from mpd.errors import MPDError
from mpd.inference import explain
from mpd.inference.scores import Scores
from mpd.serving.contract import Asked, short
from mpd.serving.server import encoder_routes
from mpd.serving.server.admission import Pace
from mpd.serving.server.exchange import model_of, service_of
from mpd.serving.server.gate import header, json_reply
from mpd.serving.server.limits import Refusal
from mpd.serving.server.models import BareEncoder, Model
from mpd.serving.server.schemas import GET_ERRORS, POST_ERRORS, QUESTION, Answer, Listing, ModelInfo, Question
from mpd.serving.server.slices import QUICK, SLICE, take
from mpd.serving.server.stage import Reasons

MAX_EXPLAINED = 2048  # the most texts times classes that one request may have explained
_OTHER_FIELDS = 16  # a record's other fields take about as long to write as this many numbers

router = APIRouter(tags=["JSON"])
_writing = Pace()  # seconds to write each probability of a reply


@router.post("/v1/classify", response_model=Answer, responses=POST_ERRORS, openapi_extra=QUESTION)
async def classify(request: Request) -> Response:
    """Labels and probabilities, in the order of the texts."""
    question = _read_question(request)
    model = model_of(request, question.model)
    if isinstance(model, BareEncoder):
        raise MPDError(f"{model.name} is an encoder. Train a classifier on it: mpd train TRAIN --model URL")
    predictor = model.trained.predictor
    explained = min(question.top_k or explain.CLASSES, len(predictor.classes)) if question.explain else 0
    if len(question.texts) * explained > MAX_EXPLAINED:
        raise MPDError(f"A request can explain {MAX_EXPLAINED:,} scores. Send fewer texts, or lower top_k.")
    asked = Asked.of(predictor, question.threshold, question.max_novelty, question.novelty)
    texts = service_of(request).check_texts(question.texts, model)
    request.scope["texts"] = len(texts)

    record_size = len(predictor.classes) + _OTHER_FIELDS
    with model.admit(texts, _writing.seconds * record_size * len(texts), explained) as ticket:
        scores, reasons = await model.classify(texts, asked, ticket, explained)
        pieces, step = [], max(1, SLICE // record_size)
        quick = len(texts) * record_size <= QUICK and not explained
        for start in range(0, len(texts), step):
            part = take(scores, slice(start, start + step)) if len(texts) > step else scores
            write = partial(_write_results, part, reasons[start : start + step], asked, question.top_k)
            pieces.append(await model.lane.run(write, quick, _writing, len(part.cut) * record_size))
    head = to_json({"model": model.name, "fingerprint": short(model.fingerprint)})[:-1]
    return Response(b'%s,"results":[%s]}' % (head, b",".join(pieces)), media_type="application/json")


def _read_question(request: Request) -> Question:
    # Requiring this content type blocks cross-site requests, as a browser must then send a CORS preflight.
    kind = header(request.scope, b"content-type").partition(";")[0].strip().lower()
    try:
        is_json = kind.startswith("application/") and kind.endswith(("/json", "+json"))
        return Question.model_validate(json.loads(request.scope["body"]) if is_json else None)
    except ValidationError as error:
        raise MPDError(_first_problem(error)) from None
    except json.JSONDecodeError as error:
        raise MPDError(f"The body is not valid JSON, at character {error.pos}: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise Refusal(400, "The body is not UTF-8, or is nested too deeply.") from None


def _first_problem(error: ValidationError) -> str:
    """The first validation error in one sentence. Pydantic's own message would quote the request."""
    first = error.errors(include_input=False)[0]
    if not (place := first["loc"]):
        return 'Send a JSON object such as {"texts": ["..."]}, with the header Content-Type: application/json'
    if place[0] == "texts" and len(place) > 1:
        return f"At index {place[1]}, expected a text, or a pair as a list of two texts."
    return f"{str(place[0])[:40]}: {first['msg']}. See /docs."


def _write_results(scores: Scores, reasons: Reasons, asked: Asked, top_k: int | None) -> bytes:
    """The results as JSON, without the list's brackets. Pydantic writes numbers faster than `json` does."""
    records = scores.records(asked.threshold, top_k, asked.max_novelty)
    for record, explanation in zip(records, reasons, strict=False):
        record |= explanation
    return to_json(records)[1:-1]


@router.get("/v1/models", response_model=Listing, responses=GET_ERRORS)
async def list_models(request: Request) -> Response:
    """The models, and the server's limits."""
    service = service_of(request)
    models = [_describe(service.find(name), request) for name in service.folders]
    return json_reply({"models": models, "limits": asdict(service.limits)})


@router.get("/v1/models/{name}", response_model=ModelInfo, responses=GET_ERRORS)
async def describe_model(name: str, request: Request) -> Response:
    return json_reply(_describe(model_of(request, name), request))


def _describe(model: Model, request: Request) -> dict[str, Any]:
    named = {"name": model.name, "fingerprint": short(model.fingerprint)}
    if isinstance(model, BareEncoder):
        return {
            **named,
            "kind": "encoder",
            "encoder": encoder_routes.describe(model, service_of(request).limits),
        }
    predictor = model.trained.predictor
    return {
        **named,
        "kind": predictor.kind,
        "classes": predictor.classes,
        "pairs": predictor.pairs,
        "stages": len(predictor.stages),
        "novelty": predictor.has_novelty,
        "threshold": predictor.threshold,
        "max_novelty": predictor.max_novelty,
        "encoder": None,
    }
