PYTHON ?= python3
RUNS ?= 1
BIN := $(CURDIR)/.venv/bin
RUNNABLE := .venv/.runnable
READY := .venv/.ready
QUIETLY := $(PYTHON) .ci/quietly.py
PROTOC := build/protoc/.ready
PROTOS := $(wildcard proto/mmhandoff/v1/*.proto)
SERVICES := proto/mmhandoff/v1/encoder.proto proto/mmhandoff/v1/prefill.proto

# Without its bytecode, torch would be compiled again by every process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow lint bench soak proto

run: $(RUNNABLE)
	@$(BIN)/python -m mmhandoff.diagnostics.samples build/sample.mp4
	.venv/bin/mmhandoff run --video build/sample.mp4 "What shape is in this video, and what colour is it?"

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

test-slow: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m slow

lint: $(READY) $(PROTOC)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf format --diff --exit-code proto
	rm -rf build/generated
	$(call generate,build/generated)
	diff -r -x '*.proto' -x __init__.py -x py.typed -x __pycache__ \
		proto/mmhandoff/v1 build/generated/mmhandoff/v1

bench: $(READY) .venv-vllm/.ready
	$(BIN)/python -m tests.benchmarks --runs $(RUNS)

soak: $(READY)
	$(BIN)/python -m tests.soak

proto: $(READY) $(PROTOC)
	$(BIN)/buf format --write proto
	rm -f proto/mmhandoff/v1/*_pb2*
	$(call generate,proto)

# Suites with environments of their own.
include $(wildcard tests/*/targets.mk)

# A new environment that borrows from .venv whatever it does not install itself, such as 5 GB of
# torch. Its own packages come first on the path, and pip changes nothing outside it.
SITE := -c 'import site; print(site.getsitepackages()[0])'
define borrowing
	$(BIN)/python -m venv --clear $(1)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
		> "$$($(1)/bin/python $(SITE))/borrowed.pth"
endef

define generate
	mkdir -p $(1)
	build/protoc/bin/python -m grpc_tools.protoc -I proto --python_out=$(1) $(PROTOS)
	build/protoc/bin/python -m grpc_tools.protoc -I proto --grpc_python_out=$(1) $(SERVICES)
	PATH="$(BIN):$$PATH" buf generate proto --template proto/buf.gen.yaml --output $(1)
	rm $(patsubst proto/%.proto,$(1)/%_pb2_grpc.pyi,$(filter-out $(SERVICES),$(PROTOS)))
endef

# Only what `make run` needs. Python compiles the few modules that it imports as it goes.
$(RUNNABLE): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("transformers needs Python 3.11 or later: run make with PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv
	@$(QUIETLY) "Installing mmhandoff and torch in .venv, which takes a few minutes" \
		$(BIN)/pip install --no-compile -c constraints.txt -e '.[transformers]'
	@touch $@

$(READY): $(RUNNABLE) requirements-dev.txt
	@$(QUIETLY) "Installing the tools for development" \
		$(BIN)/pip install -c constraints.txt -r requirements-dev.txt
	@# The tests read Qwen's real vocabulary from this wheel, and import nothing from it.
	@$(QUIETLY) "Installing Qwen's vocabulary" $(BIN)/pip install --no-deps qwen-agent==0.0.34
	@# And real chat templates from this one.
	@$(QUIETLY) "Installing chat templates" $(BIN)/pip install --no-deps trl==1.20.0
	@# Tests start many processes. It fails on the few files that are for other Pythons.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib > /dev/null 2>&1 || true
	@touch $@

# Code from this protoc loads on protobuf 5.27 and later. Newer ones write code that protobuf 6
# refuses, and TensorRT-LLM needs 6. It has its own environment because it pins an old protobuf.
$(PROTOC):
	$(PYTHON) -m venv build/protoc
	@$(QUIETLY) "Installing protoc" build/protoc/bin/pip install grpcio-tools==1.66.2
	touch $@
