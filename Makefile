PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/.ready
PROTOC := build/protoc/.ready
PROTOS := $(wildcard proto/mmhandoff/v1/*.proto)
SERVICES := proto/mmhandoff/v1/encoder.proto proto/mmhandoff/v1/prefill.proto

.PHONY: run test lint bench soak proto

run: $(READY)
	$(BIN)/python -m mmhandoff.diagnostics.sample_clip build/sample.mp4
	$(BIN)/mmhandoff run --video build/sample.mp4 "What shape is in this video, and what colour is it?"

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile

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

bench: $(READY)
	$(BIN)/python -m tests.benchmarks

soak: $(READY)
	$(BIN)/python -m tests.soak

proto: $(READY) $(PROTOC)
	$(BIN)/buf format --write proto
	rm -f proto/mmhandoff/v1/*_pb2*
	$(call generate,proto)

# Suites with environments of their own.
include $(wildcard tests/*/targets.mk)

define generate
	mkdir -p $(1)
	build/protoc/bin/python -m grpc_tools.protoc -I proto --python_out=$(1) $(PROTOS)
	build/protoc/bin/python -m grpc_tools.protoc -I proto --grpc_python_out=$(1) $(SERVICES)
	PATH="$(BIN):$$PATH" buf generate proto --template proto/buf.gen.yaml --output $(1)
	rm $(patsubst proto/%.proto,$(1)/%_pb2_grpc.pyi,$(filter-out $(SERVICES),$(PROTOS)))
endef

$(READY): pyproject.toml requirements-dev.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("transformers needs Python 3.11 or later: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -r requirements-dev.txt
	@# The tests read Qwen's real vocabulary from this wheel, and import nothing from it.
	$(BIN)/pip install --no-deps qwen-agent==0.0.34
	touch $@

# Code from this protoc loads on protobuf 5.27 and later. Newer ones write code that protobuf 6
# refuses, and TensorRT-LLM needs 6. It has its own environment because it pins an old protobuf.
$(PROTOC):
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install grpcio-tools==1.66.2
	touch $@
