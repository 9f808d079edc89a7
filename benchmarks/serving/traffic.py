"""Callers: a fixed number that each wait for their answer, or a Poisson stream that waits for nobody."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np


@dataclass(frozen=True)
class Target:
    url: str
    body: Callable[[str], Any]
    health: str


@dataclass(frozen=True)
class Reply:
    text: str
    status: int
    seconds: float
    content: Any


def json_target(server: str, model: str) -> Target:
    return Target(f"{server}/v1/classify", lambda text: {"model": model, "texts": [text]}, server)


def kserve_target(server: str, model: str) -> Target:
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1, 1]}
    return Target(
        f"{server}/v2/models/{model}/infer", lambda text: {"inputs": [tensor | {"data": [text]}]}, server
    )


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def ask(http: aiohttp.ClientSession, target: Target, text: str, due: float | None = None) -> Reply:
    """Time counts from when the request was `due`, so that a late sender hides no delay."""
    began = time.perf_counter() if due is None else due
    if due is not None:
        await asyncio.sleep(due - time.perf_counter())
    async with http.post(target.url, json=target.body(text)) as reply:
        content = await reply.json(content_type=None)
    return Reply(text, reply.status, time.perf_counter() - began, content)


async def closed_loop(target: Target, texts: Sequence[str], callers: int) -> float:
    """The seconds in which `callers` get through the texts, one text a request."""
    left = iter(texts)

    async def caller() -> None:
        for text in left:
            if (reply := await ask(http, target, text)).status != 200:
                raise RuntimeError(f"{reply.status}: {reply.content}")

    async with session() as http:
        began = time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(callers)))
        return time.perf_counter() - began


async def open_loop(target: Target, texts: Sequence[str], rate: float) -> tuple[list[Reply], list[Reply]]:
    """The replies to texts that arrive at random at a mean `rate`, and to health checks made meanwhile."""
    rng, checks = random.Random(0), []
    arrivals = sorted(rng.uniform(0, len(texts) / rate) for _ in texts)  # a Poisson stream, given its count
    async with session() as http:
        start = time.perf_counter() + 0.1
        replies = asyncio.gather(
            *(ask(http, target, t, start + at) for t, at in zip(texts, arrivals, strict=True))
        )
        while not replies.done():
            began = time.perf_counter()
            async with http.get(f"{target.health}/v2/health/ready") as check:
                await check.read()
            checks.append(Reply("", check.status, time.perf_counter() - began, None))
            await asyncio.wait([replies], timeout=0.25)
        return await replies, checks


def milliseconds(seconds: Sequence[float]) -> dict[str, float]:
    levels = {"p50": 50, "p95": 95, "max": 100}
    return {name: round(1000 * float(np.percentile(seconds, level)), 1) for name, level in levels.items()}
