MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)

.PHONY: serve test test-gpu lint

serve: .venv/.serve
	exec $(BIN)/bulkhead serve --model-path "$(MODEL)" $(ARGS)

test: .venv/.dev
	$(BIN)/python -m compileall -q bulkhead  # for its many processes, even where they may not cache
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".$(if $(GPU),[cuda])"
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[dev$(GPU)]"
	touch $@ .venv/.serve
