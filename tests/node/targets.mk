NODE_MODULES := client/node/node_modules/.ready

.PHONY: test-node

test-node: $(READY) $(NODE_MODULES)
	$(BIN)/pytest tests/node/test_client.py

$(NODE_MODULES): client/node/package.json client/node/package-lock.json
	cd client/node && npm ci --ignore-scripts --no-audit --no-fund
	touch $@
