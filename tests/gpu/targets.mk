# A PYTHON that was asked for, or else .venv's if it is there. Nothing is installed.
GPU_PYTHON = $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))

.PHONY: test-gpu

test-gpu:
	@$(GPU_PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("test-gpu needs Python 3.11 or later")'
	$(GPU_PYTHON) -m tests.gpu $(if $(DEVICE),--device $(DEVICE))
