"""Importing mpd turns ONNX Runtime's telemetry off, unless the user has chosen."""

import os
import subprocess
import sys

import pytest


def run(script, *arguments, **variables):
    others = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, env=others | variables, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_the_setting_is_there_before_the_runtime_is_imported(variables, expected):
    script = """
import os, sys

def stop_at_the_runtime(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(stop_at_the_runtime)
import mpd.encoders.cpu
"""
    assert run(script, **variables).strip() == expected
