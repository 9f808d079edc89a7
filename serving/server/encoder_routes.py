"""The routes of an encoder that is served without a head. `mpd.encoders.remote` is their client."""

import asyncio
from dataclasses import asdict, fields
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request, Response

from mpd.encoders.remote import FORMAT
from mpd.errors import MPDError
from mpd.network.tensors import Tensors
from mpd.prompts import PADDING, Prompts
from mpd.serving.contract import Signature
from mpd.serving.server.admission import HttpError, ServerLimits
from mpd.serving.server.kserve_request import KServeRequest
from mpd.serving.server.models import ServedEncoder
from mpd.serving.server.registry import model_of, registry_of
from mpd.serving.server.schemas import GET_ERRORS, tensor_route
from mpd.tasks.task import MAX_TEMPLATES

MAX_WORDS, MAX_NEIGHBOURS = 256, 100  # in a request
MAX_TEMPLATE_TOKENS = 1024  # beyond the model's length, as the templates of a row share positions
INPUTS: Signature = {field.name: ("INT64", [-1]) for field in fields(Prompts)}
_IDS = tensor_route({"name": "ids", "datatype": "INT64", "shape": [2], "data": [7, 8]})

router = APIRouter(tags=["Encoder"])


def describe(model: ServedEncoder, limits: ServerLimits) -> dict[str, Any]:
    spec = asdict(model.encoder.spec)
    return {"format": FORMAT, "spec": spec, "max_rows": limits.max_texts, "max_words": MAX_WORDS}


def outputs(model: ServedEncoder) -> Signature:
    spec = model.encoder.spec
    if not spec.masked:
        return {"pooled": ("FP32", [spec.width])}
    return {"states": ("FP32", [-1, len(spec.layers), spec.width]), "transformed": ("FP32", [-1, spec.width])}


async def encode(request: Request, model: ServedEncoder, inputs: Tensors) -> Tensors:
    """Validate and encode the input tensors of a KServe infer request."""
    prompts = _prompts(inputs, model)
    registry_of(request).check_text_count(len(prompts))
    request.scope["text_count"] = len(prompts)
    return dict(await model.encode(prompts))


@router.get("/v1/models/{name}/tokenizer", responses=GET_ERRORS)
async def tokenizer(name: str, request: Request) -> Response:
    """The encoder's tokenizer.json."""
    text = await asyncio.to_thread(_encoder(request, name).encoder.tokenizer.to_str)
    return Response(text, media_type="application/json")


@router.post("/v1/models/{name}/word-rows", **_IDS)
async def word_rows(name: str, request: Request) -> Response:
    """The LM head's `rows` and `biases` for the token `ids`."""
    parsed = await KServeRequest.read(request, model := _encoder(request, name))
    rows, biases = model.encoder.word_rows(_ids(parsed.inputs, model))
    return await parsed.respond(
        {"rows": rows, "biases": biases}, parsed.requested_outputs(["rows", "biases"])
    )


@router.post("/v1/models/{name}/neighbours", **_IDS)
async def neighbours(
    name: str, request: Request, count: Annotated[int, Query(ge=1, le=MAX_NEIGHBOURS)] = 10
) -> Response:
    """The `ids` and `cosines` of the LM head's nearest rows to each of the token `ids`."""
    parsed = await KServeRequest.read(request, model := _encoder(request, name))
    nearest, cosines = await registry_of(request).in_background(
        model.encoder.neighbours, _ids(parsed.inputs, model), count
    )
    return await parsed.respond(
        {"ids": nearest, "cosines": cosines}, parsed.requested_outputs(["ids", "cosines"])
    )


def _encoder(request: Request, name: str) -> ServedEncoder:
    model = model_of(request, name)
    if not isinstance(model, ServedEncoder):
        raise HttpError(404, f"{name} is a classifier. This route is for an encoder, from mpd export MODEL.")
    return model


def _ids(inputs: Tensors, model: ServedEncoder) -> np.ndarray:
    if not model.encoder.spec.masked:
        raise MPDError(f"{model.name} is a sentence model, with no LM head.")
    ids = inputs.get("ids", np.empty(0))
    if ids.dtype != np.int64 or ids.ndim != 1 or not 1 <= len(ids) <= MAX_WORDS:
        raise MPDError(f'Give "ids", INT64 of shape [N], with N from 1 to {MAX_WORDS}.')
    _check_range("ids", ids, 0, model.vocabulary)
    return ids


def _prompts(inputs: Tensors, model: ServedEncoder) -> Prompts:
    """Check everything that the graph assumes, as these rows will share a batch with other callers'."""
    spec = model.encoder.spec
    if set(inputs) != set(INPUTS) or any(v.dtype != np.int64 or v.ndim != 2 for v in inputs.values()):
        raise MPDError(
            f"{model.name} is an encoder. It takes the inputs {list(INPUTS)}, each INT64 of rank 2."
        )
    prompts = Prompts(**inputs)
    shape, (rows, masks) = prompts.input_ids.shape, prompts.mask_positions.shape
    if not (prompts.position_ids.shape == prompts.owners.shape == shape and rows == shape[0]) or 0 in shape:
        raise MPDError(
            "input_ids, position_ids and owners need one shape, [N, L], and mask_positions N rows."
        )
    if shape[1] > (longest := spec.max_length + MAX_TEMPLATE_TOKENS):
        raise MPDError(f"A row has {shape[1]:,} tokens, over the limit of {longest:,}.")
    if not spec.masked <= masks <= MAX_TEMPLATES:
        raise MPDError(f"mask_positions needs {spec.masked:d} to {MAX_TEMPLATES} columns, not {masks}.")
    _check_range("input_ids", prompts.input_ids, 0, model.vocabulary)
    _check_range("position_ids", prompts.position_ids, 0, spec.max_length)
    _check_range("owners", prompts.owners, PADDING, MAX_TEMPLATES + 1)
    padding = prompts.owners == PADDING
    if padding[:, 0].any() or (padding[:, :-1] > padding[:, 1:]).any():
        raise MPDError(
            f"Each row must start with a token, and have its padding (owner {PADDING}) at the end."
        )
    if ((prompts.mask_positions < 0) | (prompts.mask_positions >= prompts.lengths[:, None])).any():
        raise MPDError("mask_positions must lie within their rows.")
    return prompts


def _check_range(name: str, values: np.ndarray, low: int, end: int) -> None:
    if values.min() < low or values.max() >= end:
        raise MPDError(f"{name} must lie from {low} to {end - 1}.")
