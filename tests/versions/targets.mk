# The checks of docs/compatibility.md.
SCHEMA := proto
IMAGE := proto/image.binpb
RELEASED := $(wildcard tests/compat/golden/*/schema.binpb)

.PHONY: breaking snapshots test-versions

lint: breaking

breaking: $(READY)
	$(foreach old,$(RELEASED) $(if $(BREAK),,$(IMAGE)),$(BIN)/buf breaking $(SCHEMA) --against $(old) &&) true

# Records additions. It refuses anything else, unless BREAK=1 takes back what was never released.
snapshots: breaking
	$(BIN)/python -m tests.compat.surface $(if $(BREAK),--break)
	$(BIN)/buf build proto --exclude-source-info --output $(IMAGE)
	$(BIN)/python -m tests.compat.golden_messages
	$(BIN)/python -m tests.conformance.kit

test-versions: $(READY)
	$(BIN)/pytest tests/versions
