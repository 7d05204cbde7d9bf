VLLM := .venv-vllm

.PHONY: test-vllm test-vllm-models

test-vllm: $(VLLM)/.ready
	$(VLLM)/bin/python -m pytest tests/vllm --ignore tests/vllm/models

test-vllm-models: $(VLLM)/.ready
	$(VLLM)/bin/python -m pytest tests/vllm/models

$(VLLM)/.ready: $(READY) tests/vllm/requirements.txt tests/vllm/platform/pyproject.toml
	$(call borrowing,$(VLLM))
	$(VLLM)/bin/pip install --no-deps -r tests/vllm/requirements.txt -e . -e tests/vllm/platform
	touch $@
