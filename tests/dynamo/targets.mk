DYNAMO := .venv-dynamo/.ready

.PHONY: test-dynamo

test-dynamo: $(DYNAMO)
	.venv-dynamo/bin/python -m pytest tests/dynamo

$(DYNAMO): $(READY) tests/dynamo/requirements.txt
	$(call borrowing,.venv-dynamo)
	ln -s $(BIN)/mmhandoff .venv-dynamo/bin/mmhandoff
	.venv-dynamo/bin/pip install --only-binary :all: -r tests/dynamo/requirements.txt
	@# The front end. One of its dependencies, not needed here, calls another host as it builds.
	.venv-dynamo/bin/pip install --only-binary :all: --no-deps ai-dynamo==1.6.1
	touch $@
