TRTLLM_PINS := $(CURDIR)/build/trtllm-pins

.PHONY: test-trtllm-pins

# The packages that the pins hide register pytest plug-ins that the pinned ones lack.
# test_models.py needs the built-in encoder, which the pins cannot run. across_pins.py stands for it.
test-trtllm-pins: $(READY) $(TRTLLM_PINS)/.ready
	PYTHONPATH=$(TRTLLM_PINS) $(BIN)/pytest --disable-plugin-autoload -p asyncio -p timeout \
		tests/trtllm --ignore tests/trtllm/test_models.py
	TRTLLM_PINS=$(TRTLLM_PINS) $(BIN)/pytest tests/trtllm/across_pins.py

# Resolved together with our own requirements, and put ahead of .venv, which lends torch.
# transformers 5.5.4 cannot import beside a newer `kernels`, so any in .venv is hidden.
$(TRTLLM_PINS)/.ready: tests/trtllm/pins.txt pyproject.toml | $(READY)
	rm -rf $(TRTLLM_PINS)
	$(BIN)/pip install --target $(TRTLLM_PINS) -r tests/trtllm/pins.txt ".[server]"
	rm -r $(TRTLLM_PINS)/mmhandoff $(TRTLLM_PINS)/mmhandoff-*.dist-info
	echo 'raise ImportError("hidden")' > $(TRTLLM_PINS)/kernels.py
	touch $@
