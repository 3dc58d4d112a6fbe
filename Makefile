PYTHON ?= python3
BIN := .venv/bin
LOGS := build/bench
# Many tests wait for other processes, so three at a time suit two cores.
PARALLEL ?= -n 3 --dist worksteal

.PHONY: demo test test-avx2 test-gpu test-interpreted test-large browser soak faults lint wheel bench bench-gpu clean

demo: .venv/.base
	$(BIN)/python examples/picture.py demo/picture.png
	$(BIN)/haloband run demo/picture.png demo/edges.png gaussian:sigma=2 sobel scale:factor=4 \
		--dtype uint8 --cluster local --workers 2 --bands 2 --overwrite
	@echo "Look at demo/picture.png and demo/edges.png."

# The tests start many processes. None should compile the source again, or spin BLAS threads.
test: .venv/.test
	$(BIN)/python -m compileall -q src/haloband/*/ src/haloband/*.py
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)

# The leaves' tests again, on the narrower code of an AVX-512 machine.
test-avx2: .venv/.test
	HALOBAND_VECTOR_UNIT=avx2 $(BIN)/pytest $(PARALLEL) tests/workers/cpu tests/workers/leaves tests/networks

# The same tests on a GPU, and those of its own.
test-gpu: .venv/.test .venv/.gpu
	$(BIN)/pytest --device cuda tests/workers/gpu tests/workers/leaves tests/networks

# The GPU's leaves with no GPU: small cases under Triton's interpreter, and compiled but not run.
test-interpreted: .venv/.test .venv/.gpu
	TRITON_INTERPRET=1 $(BIN)/pytest $(PARALLEL) --device cuda tests/workers/gpu

test-large: .venv/.test
	HALOBAND_TEST_LARGE=1 $(BIN)/pytest tests/workers/formats/test_large.py

browser: .venv/.test .venv/.browser
	$(BIN)/pytest tests/service/browser.py

soak: .venv/.test
	HALOBAND_TEST_LARGE=1 $(BIN)/pytest -s tests/service/soak.py tests/service/test_schema.py

faults: .venv/.test
	$(BIN)/python -m tests.workers.cluster.faultrun 0 52

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/.lint
	rm -rf build dist
	$(BIN)/python -m build --wheel

bench: SHELL := bash -o pipefail
bench: .venv/.bench
	mkdir -p $(LOGS)
	for name in filters shapes layers overheads file_shapes files startup cluster service; do \
		$(BIN)/python -m benchmarks.$$name | tee $(LOGS)/$$name || exit; done
	$(BIN)/python -m benchmarks.networks $(MODELS) | tee $(LOGS)/networks
	$(BIN)/python -m benchmarks.chart $(LOGS)/speed.png \
		$(addprefix $(LOGS)/,filters shapes networks layers file_shapes)

# Also needs the build of CuPy for the machine's CUDA.
bench-gpu: .venv/.gpu
	$(BIN)/python -m benchmarks.gpu.filters
	$(BIN)/python -m benchmarks.gpu.shapes
	$(BIN)/python -m benchmarks.gpu.bus
	$(BIN)/python -m benchmarks.gpu.networks $(MODELS)

clean:
	rm -rf .venv build dist demo src/*.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
