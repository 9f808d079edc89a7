#!/bin/bash
# Sets up NVIDIA's Triton Inference Server with no container, from NVIDIA's nvidia-pytriton wheel.
# Then:  .triton-server/tritonserver --model-repository REPOSITORY
# It needs Linux on x86-64 with glibc 2.35 or later, and a Python with a shared libpython (set PYTHON to choose).
set -euo pipefail

WHEEL=nvidia-pytriton==0.7.0 # Triton 2.51, with the Python backend only
root=$(cd "$(dirname "$0")/../.." && pwd)
target=$root/.triton-server
python=${PYTHON:-python3}

wanted=$({ cat "$0" "$root/pyproject.toml"; "$python" -VV; echo "$root"; } | sha256sum)
if [ "$(cat "$target/stamp" 2>/dev/null)" = "$wanted" ]; then exit 0; fi

setting() { "$python" -c "import sysconfig; print(sysconfig.get_config_var('$1'))"; }
version=$(setting py_version_short)
libdir=$(setting LIBDIR)
if [ "$(uname -sm)" != "Linux x86_64" ] || [ ! -e "$libdir/libpython$version.so.1.0" ]; then
    echo "This needs Linux on x86-64, and libpython$version.so.1.0 in $libdir. Or use docker/triton.Dockerfile." >&2
    exit 1
fi

# The backend's stub crashes under numpy 2, so it gets an environment of its own.
[ -e "$target/venv/lib/python$version" ] || "$python" -m venv --clear "$target/venv"
pip() { "$target/venv/bin/python" -m pip --quiet --disable-pip-version-check "$@"; }
pip install --no-compile "numpy<2" --editable "$root"
pip install --no-compile --no-deps --upgrade --target "$target/wheel" "$WHEEL"

server=$target/wheel/pytriton/tritonserver
cp "$server/python_backend_stubs/$version/triton_python_backend_stub" "$server/backends/python/"
chmod +x "$server/bin/tritonserver" "$server/backends/python/triton_python_backend_stub"

cat >"$target/tritonserver" <<LAUNCHER
#!/bin/bash
export PATH="$target/venv/bin:\$PATH"
export PYTHONPATH="$target/venv/lib/python$version/site-packages"
export LD_LIBRARY_PATH="$target/wheel/nvidia_pytriton.libs:$libdir\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
# Triton would listen on every address. A later --http-address or --grpc-address overrides these.
exec "$server/bin/tritonserver" --backend-directory "$server/backends" \\
    --http-address 127.0.0.1 --grpc-address 127.0.0.1 "\$@"
LAUNCHER
chmod +x "$target/tritonserver"
echo "$wanted" >"$target/stamp"
echo "Triton is set up: $target/tritonserver --model-repository REPOSITORY"
