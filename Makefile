PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
LINT_DIRECTORY := build/lint
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile \
	--no-loadscope-reorder

.PHONY: install demo test test-quick test-detectron2 lint

install: .venv/installed

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/sgg demo

test: install
	$(PYTEST)

test-quick: install
	$(PYTEST) -m "not slow"

# detectron2 is not on PyPI, so it has an environment of its own.
.detectron2/bin/python:
	$(CONDA) create --yes --quiet --prefix ./.detectron2 --override-channels --channel conda-forge \
		python=3.12 'detectron2=*=cpu*' 'setuptools<81' pip

.detectron2/installed: pyproject.toml setup.py | .detectron2/bin/python
	.detectron2/bin/python -m pip install --editable . pytest hypothesis
	touch $@

test-detectron2: .detectron2/installed
	.detectron2/bin/python -c "import detectron2.model_zoo"
	.detectron2/bin/python -m pytest tests/integrations/test_detectron2.py

# mypy and import-linter read the installed layout, in which the sibling directories are inside sgg.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(LINT_DIRECTORY)/sgg && mkdir -p $(LINT_DIRECTORY)
	cp -pR sgg pyproject.toml $(LINT_DIRECTORY)
	cp -pR baselines data_prep evaluation $(LINT_DIRECTORY)/sgg
	cd $(LINT_DIRECTORY) && $(CURDIR)/$(BIN)/mypy
	cd $(LINT_DIRECTORY) && $(CURDIR)/$(BIN)/lint-imports
