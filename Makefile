# Every target first builds .venv if it is missing or out of date.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

INSTALLED := .venv/installed
EXECUTE := $(BIN)/jupyter nbconvert --execute --to notebook --output-dir outputs/notebooks
NOTEBOOKS := $(wildcard cookbooks/*.ipynb)
RUNS := $(NOTEBOOKS:cookbooks/%.ipynb=run-%)
# The models are small, so tests gain more from processes than from threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo lab test test-slow lint notebooks site gallery install $(RUNS)

demo: $(INSTALLED)
	$(EXECUTE) cookbooks/0[123]_*.ipynb
	@echo "Made outputs/blue_robot.png and outputs/drive.mp4. The executed notebooks are in outputs/notebooks."

lab: $(INSTALLED)
	$(BIN)/jupyter lab --ServerApp.root_dir=. --FileContentsManager.preferred_dir=cookbooks

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 lint notebooks
	$(PYTEST)

test-slow: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[gpu,site,test-slow]"
	@.ci/install-tools || echo "Tests will be skipped unless actionlint, chromium, aarch64-linux-gnu-g++ and qemu-aarch64 are installed."
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

notebooks: $(RUNS)

$(RUNS): run-%: cookbooks/%.ipynb $(INSTALLED)
	$(EXECUTE) $<

# Executes only the notebooks that are newer than their copies in outputs/notebooks.
site: $(NOTEBOOKS:cookbooks/%=outputs/notebooks/%) $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[site]"
	rm -rf outputs/site outputs/doctrees
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir site --doctree-dir outputs/doctrees . outputs/site
	@echo "Open outputs/site/index.html."

outputs/notebooks/%.ipynb: cookbooks/%.ipynb | $(INSTALLED)
	$(EXECUTE) $<

# The pictures in the README and the docs. The screenshot needs what `make test-slow` installs.
gallery: demo
	$(BIN)/pytest -q -m slow tests/test_playground.py
	cp outputs/contact_sheet.png outputs/clips.gif outputs/playground.png assets/gallery/

install: $(INSTALLED)

# Installing also compiles the C++ kernel.
$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard visualgen/kernels/csrc/*)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("visualgen needs Python 3.11 or newer: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[notebooks,test]"
	touch $@
