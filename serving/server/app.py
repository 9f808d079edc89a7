"""The FastAPI application: its routes, its OpenAPI document and its error handlers."""

import asyncio
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from mpd.network.tensors import HEADER
from mpd.serving.server import encoder_routes, json_routes, kserve_routes, platform_routes
from mpd.serving.server.admission import InProgress
from mpd.serving.server.middleware import FastRoutes, RequestMiddleware, error_response, exception_response
from mpd.serving.server.registry import ModelRegistry, registry_of
from mpd.serving.server.schemas import ClassifyRequest, PredictRequest, errors

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'"
)

router = APIRouter()


class App(FastAPI):
    """FastAPI wrapped in `RequestMiddleware`. Pages from `origins` may call it from a browser."""

    def __init__(
        self,
        registry: ModelRegistry,
        key: str | None,
        origins: Sequence[str] = (),
        in_progress: InProgress | None = None,
    ) -> None:
        super().__init__(
            title="mpd",
            version=version("multi-prompt-decoder"),
            servers=[{"url": "."}],  # relative, as the server may stand behind a proxy's path
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            exception_handlers={
                HTTPException: _no_route,
                RequestValidationError: _invalid_parameter,
                Exception: _unhandled,
            },
        )
        self.registry, self._has_key = registry, bool(key)
        for routes in (
            json_routes.router,
            kserve_routes.router,
            encoder_routes.router,
            platform_routes.router,
            router,
        ):
            self.include_router(routes)
        self._outermost: ASGIApp = RequestMiddleware(
            super().__call__, registry.limits, key, _fast_routes(registry), in_progress or InProgress()
        )
        if origins:  # outermost, since a CORS preflight has no API key
            self._outermost = CORSMiddleware(
                self._outermost,
                allow_origins=origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After", HEADER],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self
        await self._outermost(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        for body in ClassifyRequest, PredictRequest:
            schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
            document["components"]["schemas"] |= schema.pop("$defs", {}) | {body.__name__: schema}
        if self._has_key:  # gives /docs its button for the key
            document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"key": []}]
        return document


@router.get("/", include_in_schema=False)
async def show_page() -> Response:
    page = (files(__package__) / "page.html").read_bytes()
    return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})


@router.get("/docs", include_in_schema=False)
async def show_docs() -> Response:
    return get_swagger_ui_html(openapi_url="openapi.json", title="mpd")


@router.get("/metrics", tags=["Operations"], response_class=PlainTextResponse, responses=errors(401))
async def show_metrics(request: Request) -> Response:
    """The metrics, in Prometheus's text format."""
    text = await asyncio.to_thread(registry_of(request).all_metrics)
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


def _fast_routes(registry: ModelRegistry) -> FastRoutes:
    """The routes that classify, which the middleware calls without FastAPI's routing."""
    fast_routes: dict[str, Any] = {}
    route: Any
    for route in *json_routes.router.routes, *kserve_routes.router.routes, *platform_routes.router.routes:
        if route.endpoint in (json_routes.classify, platform_routes.predict, platform_routes.invocations):
            fast_routes[route.path] = route, route.endpoint
        elif route.endpoint in (kserve_routes.infer, platform_routes.predict_with):
            for name in registry.folders:
                fast_routes[route.path.format(name=name)] = route, partial(route.endpoint, name)
    return fast_routes


async def _no_route(request: Request, error: HTTPException) -> Response:
    return error_response(error.status_code, f"{error.detail}. See /docs.", error.headers)


async def _invalid_parameter(request: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    return error_response(422, f"{first['loc'][-1]}: {first['msg']}. See /docs.")


async def _unhandled(request: Request, error: Exception) -> Response:
    return exception_response(error)
