#!/usr/bin/env bash
# Sets up llama.cpp's server and three small models, against which the tests of hosted models run.
# It needs micromamba, and the project's .venv for the converter's torch and transformers.
set -euo pipefail

BUILD='llama.cpp=8646=cpu*' # later builds come without a working converter
target=${MPD_TEST_LLAMA:-${XDG_CACHE_HOME:-$HOME/.cache}/mpd-tests/llama}
here=$(cd "$(dirname "$0")" && pwd)
python=$here/../.venv/bin/python

wanted=$(cat "$0" "$here/random_llm.py" | sha256sum)
if [ "$(cat "$target/stamp" 2>/dev/null)" = "$wanted" ]; then exit 0; fi
rm -rf "${target:?}"/{env,converter,stamp}
mkdir -p "$target"

download() {
    "$python" -c "import sys, huggingface_hub as hub
print(hub.snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.txt', 'model.safetensors']))" "$1"
}
convert() {
    PYTHONPATH=$target/converter "$python" "$target/env/bin/convert_hf_to_gguf.py" "$1" \
        --outfile "$target/$2.gguf" --outtype "$3" 2>"$target/$2.log" || { tail "$target/$2.log" >&2; exit 1; }
}

micromamba create --yes --quiet --prefix "$target/env" --channel conda-forge "$BUILD" &
server=$!
"$python" -m pip install --quiet --disable-pip-version-check --no-deps --target "$target/converter" \
    gguf==0.19.0 sentencepiece==0.2.3
encoder=$(download sentence-transformers/all-MiniLM-L6-v2)
chat=$(download HuggingFaceTB/SmolLM2-135M-Instruct)
PYTHONPATH=$target/converter "$python" "$here/random_llm.py" "$target/random.gguf"
wait "$server"

convert "$chat" chat q8_0 &
first=$!
convert "$encoder" embeddings f16
wait "$first"
echo "$wanted" >"$target/stamp"
echo "llama.cpp is set up in $target"
