PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test quick lint triton-server

install: .venv/installed

# The plain install, which has no torch. The demo needs no more.
.venv/plain: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@ .venv/plain

demo: .venv/plain
	$(BIN)/mpd demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# mypy and import-linter can't follow the mapping of four folders into one package, so they read the installed one.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target build/site .
	touch build/site/mpd/kernels/__init__.py
	cd build/site && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache
	cd build/site && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p mpd

triton-server: install
	bash serving/nvidia/setup.sh
