"""Each function measures one claim, for a classifier of single texts."""

import asyncio
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.serving import traffic
from benchmarks.serving.flood import flood, http_request
from benchmarks.serving.servers import free_ports, mpd_server, running, triton_server
from benchmarks.serving.traffic import (
    Target,
    closed_loop,
    json_target,
    kserve_target,
    milliseconds,
    open_loop,
)
from mpd import MPDClassifier
from mpd.serving.nvidia.repository import TritonOptions, write_models

CALLERS = 32
SHARES = {
    "mpd": (0.1, 0.3, 0.5, 0.7, 0.9, 1.1),
    "triton": (0.1, 0.3, 0.5, 0.7, 0.9, 1.1),
    "wrapper": (0.3, 0.7, 1.1),
}

Result = dict[str, Any]


@contextmanager
def started(name: str, classifier: Path, texts: list[str]) -> Iterator[Target]:
    """One of the three servers, with its defaults, after a first request."""
    with tempfile.TemporaryDirectory() as repository:
        if name == "triton":
            write_models({classifier.name: classifier}, Path(repository), TritonOptions(), overwrite=False)
            server, target = triton_server(Path(repository)), kserve_target
        elif name == "wrapper":
            (port,) = free_ports(1)
            command = [sys.executable, "-m", "benchmarks.serving.wrapper", classifier, port]
            server, target = running(command, port), json_target
        else:
            server, target = mpd_server(classifier), json_target
        with server as up:
            asyncio.run(closed_loop(target(up.url, classifier.name), texts[-2:], 1))
            yield target(up.url, classifier.name)


def latency(classifier: Path, texts: list[str], count: int = 100) -> Result:
    """One text at a time. Each goes to the library and to both servers, in rotating order."""
    model = MPDClassifier.load(classifier)
    model.predict_proba(texts[-2:])
    times: dict[str, list[float]] = {"library": [], "mpd": [], "triton": []}

    async def rotate(targets: dict[str, Target]) -> None:
        async with traffic.session() as http:
            for text, order in zip(texts[:count], itertools.cycle(itertools.permutations(times))):
                for name in order:
                    began = time.perf_counter()
                    if name == "library":
                        model.predict_proba([text])
                    elif (reply := await traffic.ask(http, targets[name], text)).status != 200:
                        raise RuntimeError(reply.content)
                    times[name].append(time.perf_counter() - began)

    with started("mpd", classifier, texts) as ours, started("triton", classifier, texts) as triton:
        asyncio.run(rotate({"mpd": ours, "triton": triton}))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    return {
        "texts": count,
        "ms": {name: milliseconds(seconds) for name, seconds in times.items()},
        "added_to_p50": {
            name: round(medians[name] / medians["library"] - 1, 3) for name in ("mpd", "triton")
        },
    }


def throughput(classifier: Path, texts: list[str], count: int = 288) -> Result:
    """`predict_proba` on all the texts at once, against 32 callers. The wrapper gets an eighth of them."""
    model = MPDClassifier.load(classifier)
    model.predict_proba(texts[-8:])
    texts = texts[:count]
    by_length = sorted(texts, key=len)
    sample = [text for text in texts if text in by_length[4::8]]  # with the lengths of the whole
    rates: dict[str, list[float]] = {"offline": [], "mpd": [], "triton": [], "wrapper": []}
    with (
        started("mpd", classifier, texts) as ours,
        started("triton", classifier, texts) as triton,
        started("wrapper", classifier, texts) as wrapper,
    ):
        targets = {"mpd": ours, "triton": triton, "wrapper": wrapper}
        for name in "triton", "offline", "mpd", "wrapper", "mpd", "offline":  # so that a drift cancels
            sent, began = sample if name == "wrapper" else texts, time.perf_counter()
            if name == "offline":
                model.predict_proba(sent)
            else:
                asyncio.run(closed_loop(targets[name], sent, CALLERS))
            rates[name].append(round(len(sent) / (time.perf_counter() - began), 2))
    means = {name: statistics.harmonic_mean(values) for name, values in rates.items()}
    return {
        "texts": count,
        "callers": CALLERS,
        "texts_per_second": rates,
        "share_of_offline": {name: round(means[name] / means["offline"], 3) for name in targets},
        "times_the_wrapper": {name: round(means[name] / means["wrapper"], 1) for name in ("mpd", "triton")},
    }


def rate(classifier: Path, texts: list[str], count: int = 4) -> Result:
    """Requests a second of one text each, against an empty route. Each runs twice for `count` seconds."""
    with mpd_server(classifier) as server:
        port, empty = server.http.base_url.port or 0, [http_request(f"{server.url}/v2/health/live")]
        as_json, as_tensors = (
            [http_request(target.url, target.body(text)) for text in texts]
            for target in (each(server.url, classifier.name) for each in (json_target, kserve_target))
        )
        loads = {
            "json": (as_json, CALLERS),
            "empty": (empty, CALLERS),
            "kserve": (as_tensors, CALLERS),
            "json_one_caller": (as_json, 1),
        }
        asyncio.run(flood(port, as_json, CALLERS, count / 4))
        latencies: dict[str, list[float]] = {name: [] for name in loads}
        wall, cpu = dict.fromkeys(loads, 0.0), dict.fromkeys(loads, 0.0)
        for name in *loads, *reversed(loads):  # so that a drift cancels
            began, spent = time.perf_counter(), server.cpu_seconds()
            latencies[name] += asyncio.run(flood(port, *loads[name], count))
            wall[name] += time.perf_counter() - began
            cpu[name] += server.cpu_seconds() - spent
    rates = {name: len(latencies[name]) / wall[name] for name in loads}
    return {
        "callers": CALLERS,
        "requests_per_second": {name: round(value) for name, value in rates.items()},
        "share_of_empty": {name: round(rates[name] / rates["empty"], 2) for name in ("json", "kserve")},
        "server_cpu_microseconds": {name: round(1e6 * cpu[name] / len(latencies[name])) for name in loads},
        "ms": {name: milliseconds(seconds) for name, seconds in latencies.items()},
    }


def workers(classifier: Path, texts: list[str], count: int = 3) -> Result:
    """Texts a second from one worker and from two, at 1 and at 32 texts a request.

    The callers share the cores. At 32 texts they need almost none, which leaves room for a second worker.
    """
    rates: dict[str, list[float]] = {}
    with (
        mpd_server(classifier, "--quiet", "--threads", 1) as one,
        mpd_server(classifier, "--quiet", "--threads", 1, "--workers", 2) as two,
    ):
        servers = {"one": one, "two": two}
        for size, name in itertools.product((1, 32), ("one", "two", "two", "one")):  # so that a drift cancels
            url, port = f"{servers[name].url}/v1/classify", servers[name].http.base_url.port or 0
            starts = range(0, len(texts) - size + 1, size)
            requests = [http_request(url, {"texts": texts[start : start + size]}) for start in starts]
            asyncio.run(flood(port, requests, CALLERS, count / 6))
            began, answers = time.perf_counter(), len(asyncio.run(flood(port, requests, CALLERS, count)))
            rates.setdefault(f"{name}_{size}", []).append(
                round(size * answers / (time.perf_counter() - began))
            )
    gains = {size: round(sum(rates[f"two_{size}"]) / sum(rates[f"one_{size}"]), 2) for size in (1, 32)}
    return {"callers": CALLERS, "texts_per_second": rates, "gain_by_texts_a_request": gains}


def curve(classifier: Path, texts: list[str], capacities: dict[str, float], count: int = 10) -> Result:
    """Latency at shares of each server's capacity, each for `count` seconds and at least 10 texts."""
    points: dict[str, list[Result]] = {name: [] for name in SHARES}
    for name, shares in SHARES.items():
        with started(name, classifier, texts) as target:
            for rate in (share * capacities[name] for share in shares):
                sent = list(itertools.islice(itertools.cycle(texts), max(10, round(rate * count))))
                replies, _ = asyncio.run(open_loop(target, sent, rate))
                answered = [reply.seconds for reply in replies if reply.status == 200]
                point = {"offered": round(rate, 2), "sent": len(sent), "answered": len(answered)}
                points[name].append(point | milliseconds(answered))
    return {"points": points}


def overload(classifier: Path, texts: list[str], capacities: dict[str, float], count: int = 12) -> Result:
    """Five times our capacity for `count` seconds. Every answer is compared with the library's."""
    rate = 5 * capacities["mpd"]
    sent = list(itertools.islice(itertools.cycle(texts), round(rate * count)))
    with started("mpd", classifier, texts) as target:
        replies, checks = asyncio.run(open_loop(target, sent, rate))
    accepted, refused = ([reply for reply in replies if reply.status == status] for status in (200, 429))
    expected = MPDClassifier.load(classifier).classify([reply.text for reply in accepted])
    return {
        "offered_per_second": round(rate, 1),
        "sent": len(sent),
        "accepted": len(accepted),
        "equal_to_library": sum(r.content["results"] == [e] for r, e in zip(accepted, expected, strict=True)),
        "accepted_ms": milliseconds([reply.seconds for reply in accepted]),
        "refused": len(refused),
        "refused_ms": milliseconds([reply.seconds for reply in refused]) if refused else None,
        "health_checks": len(checks),
        "health_checks_ok": sum(check.status == 200 for check in checks),
        "health_ms": milliseconds([check.seconds for check in checks]),
    }


def memory(classifier: Path, texts: list[str], count: int = 50_000) -> Result:
    """Resident memory after each tenth of the requests. No text comes twice, and both routes are used."""
    fresh = (f"{number} {text}" for number, text in enumerate(itertools.cycle(texts)))
    with mpd_server(classifier, "--quiet", "--threads", 1) as server:
        sizes = [server.megabytes()]
        for target in (json_target, kserve_target) * 5:
            sent = list(itertools.islice(fresh, count // 10))
            asyncio.run(closed_loop(target(server.url, classifier.name), sent, CALLERS))
            sizes.append(server.megabytes())
    return {"requests": count, "megabytes": [round(size, 1) for size in sizes]}


def classifiers(classifier: Path, texts: list[str], count: int = 20) -> Result:
    """Resident memory with one copy of the folder and with `count`, after the same number of requests."""
    sizes = {}
    with tempfile.TemporaryDirectory(dir=classifier.parent) as scratch:
        copies = [
            shutil.copytree(classifier, Path(scratch, f"c{n}"), copy_function=os.link) for n in range(count)
        ]
        for served in copies[:1], copies:
            with mpd_server(*served) as server:
                for folder, text in zip(itertools.cycle(served), texts[:count]):
                    asyncio.run(closed_loop(json_target(server.url, folder.name), [text], 1))
                sizes[len(served)] = round(server.megabytes())
    return {"megabytes": sizes, "ratio": round(sizes[count] / sizes[1], 3)}
