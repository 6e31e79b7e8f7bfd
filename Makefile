# Every target sets up .venv first. PYTHON chooses the interpreter, TORCH_INDEX_URL torch's build.

PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11 python3.14; do \
	$$name -c 'import tomllib' 2>/dev/null && echo $$name && exit; done; echo python3)
BIN := .venv/bin
RASTERIZER := submodules/diff-gaussian-rasterization
BUILD_INPUTS := pyproject.toml setup.py $(RASTERIZER)/native_build.py \
	$(wildcard $(addprefix $(RASTERIZER)/*/csrc/,common/* cpu/*))

.PHONY: demo install test lint clean

demo: .venv/installed
	$(BIN)/python demo.py

install: .venv/installed-capture

test: .venv/installed-test,lint tests/node_modules
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 \
		--dist worksteal $(PYTEST_FLAGS)

lint: .venv/installed-test,lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

# Keeps the downloaded packages and every trained model.
clean:
	rm -rf build $(RASTERIZER)/build .venv/installed*

# The name of a stamp lists the extras that were installed.
.venv/installed .venv/installed-capture .venv/installed-test,lint: $(BUILD_INPUTS)
	@command -v $(PYTHON) >/dev/null || { echo "Missing: Python 3.11 or later ($(PYTHON))."; exit 1; }
	$(PYTHON) tools/make_venv.py $(word 2,$(subst -, ,$@))
	@touch $@

tests/node_modules: tests/package.json
	@if command -v npm >/dev/null; then \
		npm install --prefix tests --no-package-lock --no-audit --no-fund && touch $@; \
	else echo "Missing: Node.js and npm. The tests that read our exports with splat-transform will skip."; fi
