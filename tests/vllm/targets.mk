VLLM := .venv-vllm
VLLM_SITE := 'import site; print(site.getsitepackages()[0])'

.PHONY: test-vllm test-vllm-models

test-vllm: $(VLLM)/.ready
	$(VLLM)/bin/python -m pytest tests/vllm --ignore tests/vllm/models

test-vllm-models: $(VLLM)/.ready
	$(VLLM)/bin/python -m pytest tests/vllm/models

# It borrows from .venv whatever it does not install itself, such as 5 GB of torch. Its own packages
# come first on the path, and pip changes nothing outside it.
$(VLLM)/.ready: $(READY) tests/vllm/requirements.txt tests/vllm/platform/pyproject.toml
	$(PYTHON) -m venv --clear $(VLLM)
	echo "import site; site.addsitedir('$$($(BIN)/python -c $(VLLM_SITE))')" \
		> "$$($(VLLM)/bin/python -c $(VLLM_SITE))/borrowed.pth"
	$(VLLM)/bin/pip install --no-deps -r tests/vllm/requirements.txt -e . -e tests/vllm/platform
	touch $@
