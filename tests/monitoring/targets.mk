PROMETHEUS := build/prometheus

.PHONY: test-monitoring

test-monitoring: $(READY) $(PROMETHEUS)/.ready
	$(BIN)/pytest tests/monitoring

# Debian's, since conda-forge's has no promtool. It is unpacked and not installed, because the
# package would start a server on every interface.
$(PROMETHEUS)/.ready:
	rm -rf $(PROMETHEUS)
	mkdir -p $(PROMETHEUS)
	cd $(PROMETHEUS) && { apt-get download prometheus || { apt-get update && apt-get download prometheus; }; }
	dpkg --extract $(PROMETHEUS)/prometheus_*.deb $(PROMETHEUS)
	touch $@
