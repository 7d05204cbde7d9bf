SGLANG := .venv-sglang

.PHONY: test-sglang

# The first runs beside the oracle and the encoder, and starts SGLang in processes of its own.
test-sglang: $(SGLANG)/.ready
	$(BIN)/pytest tests/sglang --ignore tests/sglang/inside
	$(SGLANG)/bin/python -m pytest tests/sglang/inside

$(SGLANG)/.ready: $(READY) tests/sglang/requirements.txt
	$(call borrowing,$(SGLANG))
	$(SGLANG)/bin/pip install --no-deps --only-binary :all: -r tests/sglang/requirements.txt
	$(SGLANG)/bin/pip install --no-deps -e .
	touch $@
