"""KServe v2 over HTTP, with Triton's extensions for binary tensors, configuration and loading."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response

from mpd.network.tensors import parameters
from mpd.serving import contract
from mpd.serving.contract import Signature
from mpd.serving.server import encoder_routes
from mpd.serving.server.admission import CostEstimate
from mpd.serving.server.kserve_request import INLINE_VALUES, VERSION, KServeRequest
from mpd.serving.server.models import ServedEncoder, ServedModel
from mpd.serving.server.registry import model_of, registry_of
from mpd.serving.server.schemas import GET_ERRORS, POST_ERRORS, errors, tensor_route

MODEL = "/v2/models/{name}"
VERSIONED = f"{MODEL}/versions/{VERSION}"

router = APIRouter(tags=["KServe v2"])
_writing = CostEstimate()  # of writing each probability of a response


@router.post(f"{VERSIONED}/infer", include_in_schema=False)
@router.post(
    f"{MODEL}/infer",
    **tensor_route({"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": ["A joy to watch."]}),
)
async def infer(name: str, request: Request) -> Response:
    """From `text`, and `text2` for pairs, to `label`, `probabilities`, `cut` and `fingerprint`.

    A cascade adds `stage`. The request's `parameters` may hold `threshold`, `max_novelty` and `novelty`.
    """
    parsed = await KServeRequest.read(request, served := model_of(request, name))
    requested = parsed.requested_outputs(list(_signatures(served)[1]))
    if isinstance(served, ServedEncoder):
        return await parsed.respond(await encoder_routes.encode(request, served, parsed.inputs), requested)
    options = contract.read_parameters(served.model, parameters(parsed.message), requested)
    texts = registry_of(request).check_texts(contract.read_texts(parsed.inputs, served.model.pairs), served)
    request.scope["text_count"] = len(texts)
    values = len(texts) * len(served.model.classes)
    with served.admit(texts, _writing.seconds * values) as reservation:
        scores, _ = await served.classify(texts, options, reservation)
        return await served.workers.run(
            lambda: parsed.response(contract.write_scores(scores, served.fingerprint, options), requested),
            values <= INLINE_VALUES,
            _writing,
            values,
        )


@router.get("/v2/health/live")
async def live() -> dict[str, bool]:
    """Answers as soon as the port is open."""
    return {"live": True}


@router.get("/v2/health/ready", responses=errors(503))
async def ready(request: Request) -> dict[str, bool]:
    """Answers 200 once every model is loaded and warmed up."""
    registry_of(request).check_ready()
    return {"ready": True}


@router.get("/v2", responses=errors(401))
async def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration"]
    return {"name": "mpd", "version": version("multi-prompt-decoder"), "extensions": extensions}


@router.get(f"{VERSIONED}/ready", include_in_schema=False)
@router.get(f"{MODEL}/ready", responses=GET_ERRORS)
async def model_ready(name: str, request: Request) -> dict[str, Any]:
    return {"name": model_of(request, name).name, "ready": True}


@router.get(VERSIONED, include_in_schema=False)
@router.get(MODEL, responses=GET_ERRORS)
async def model_metadata(name: str, request: Request) -> dict[str, Any]:
    inputs, outputs = (
        [
            {"name": name, "datatype": datatype, "shape": [-1, *dims]}
            for name, (datatype, dims) in each.items()
        ]
        for each in _signatures(model_of(request, name))
    )
    return {"name": name, "versions": [VERSION], "platform": "mpd", "inputs": inputs, "outputs": outputs}


@router.get(f"{VERSIONED}/config", include_in_schema=False)
@router.get(f"{MODEL}/config", responses=GET_ERRORS)
async def model_config(name: str, request: Request) -> dict[str, Any]:
    """The configuration, in Triton's format. The parameter `classes` names the columns of `probabilities`."""
    served, values = model_of(request, name), {}
    if not isinstance(served, ServedEncoder):
        model = served.model
        values = contract.parameters(
            model.space, served.fingerprint, model.limits, model.text_columns, model.stages[-1].recipe
        )
    inputs, outputs = (
        [
            {"name": name, "data_type": contract.config_type(kind), "dims": dims}
            for name, (kind, dims) in each.items()
        ]
        for each in _signatures(served)
    )
    return {
        "name": name,
        "platform": "mpd",
        "max_batch_size": registry_of(request).limits.max_texts,
        "input": inputs,
        "output": outputs,
        "parameters": {key: {"string_value": value} for key, value in values.items()},
    }


@router.post("/v2/repository/index", responses=POST_ERRORS)
async def repository_index(request: Request) -> list[dict[str, str]]:
    registry = registry_of(request)
    state = "READY" if registry.ready else "LOADING"
    return [{"name": name, "version": VERSION, "state": state} for name in registry.folders]


@router.post("/v2/repository/models/{name}/load", responses=POST_ERRORS)
async def reload_model(name: str, request: Request) -> dict[str, str]:
    """Read the model's folder again now. If it is broken, the answer is 422, and the old model stays."""
    registry = registry_of(request)
    await registry.in_background(registry.reload, model_of(request, name).name)
    return {"name": name, "fingerprint": contract.short_fingerprint(registry.find(name).fingerprint)}


def _signatures(served: ServedModel) -> tuple[Signature, Signature]:
    if isinstance(served, ServedEncoder):
        return encoder_routes.INPUTS, encoder_routes.outputs(served)
    model = served.model
    outputs = contract.outputs(model.classes, model.has_novelty, model.is_cascade, contract.marks_of(model))
    return contract.inputs(model.pairs), outputs
