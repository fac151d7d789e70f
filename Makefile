# The interpreter that makes .venv, and how many files compile at once.
PYTHON ?= python3
JOBS ?= $(shell nproc)
# Whether to build the CUDA plugin: ON, OFF, or AUTO where nvcc and torch allow.
CUDA ?= AUTO
# For the demo: make demo TEXT=book.txt ARGS="--steps 200 --out runs/book"
TEXT ?= build/python-docs.txt
export TEXT PYTHON CXX

BIN := .venv/bin
CONFIGURE = $(BIN)/cmake -S . -B build -G Ninja --log-level=WARNING -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	-DCMAKE_MAKE_PROGRAM="$$PWD/$(BIN)/ninja" -DPython_EXECUTABLE="$$PWD/$(BIN)/python"

.PHONY: build demo test check format bench sanitize tsan try-install fuzz clean

build:
	@NEEDS_HEADERS=1 scripts/setup build
	@echo "== Building the library, the examples and the Python extension"
	@$(CONFIGURE) -DSHARDINE_PYTHON=ON -DSHARDINE_CUDA=$(CUDA)
	@$(BIN)/cmake --build build -j $(JOBS)
	@$(BIN)/cmake --install build --prefix python/shardine > /dev/null

demo:
	@scripts/setup build
	@echo "== Building the library and the demo"
	@$(CONFIGURE)
	@$(BIN)/cmake --build build -j $(JOBS) --target gpt
	@$(BIN)/python examples/gpt/python_docs.py build/python-docs.txt
	@echo "== Training"
	@build/examples/gpt/gpt --text "$$TEXT" $(ARGS)

test: build
	@scripts/setup test
	@echo "== Building the C++ tests"
	@$(CONFIGURE) -DSHARDINE_TESTS=ON
	@$(BIN)/cmake --build build -j $(JOBS)
	@echo "== Running the C++ tests"
	@$(BIN)/ctest --test-dir build -j $(JOBS) --output-on-failure --timeout 600
	@echo "== Running the Python tests"
	@$(BIN)/python -m pytest -n $$(($(JOBS) + 1)) --dist worksteal # some tests mostly wait

check: build
	@scripts/setup test check
	@$(CONFIGURE) -DSHARDINE_TESTS=ON
	@JOBS=$(JOBS) scripts/check

format:
	@scripts/setup check
	@scripts/check --fix

# Some of them: make bench ONLY="training memory"
bench: build
	@scripts/setup test bench
	@$(BIN)/python benchmarks/run_all.py $(if $(ONLY),--only $(ONLY))

sanitize tsan:
	@scripts/setup build
	@JOBS=$(JOBS) scripts/sanitize $@

try-install:
	scripts/try-install $(ARGS)

fuzz: build
	scripts/fuzz $(SECONDS)

clean:
	rm -rf build python/shardine/_C.*.so python/shardine/_build.py python/shardine/include python/shardine/lib
