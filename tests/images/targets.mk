IMAGES := build/images

.PHONY: test-images

# It needs root on Debian, micromamba, and 35 GB of disk while it runs. It needs no Docker engine.
test-images: $(READY) $(IMAGES)/.tools $(IMAGES)/.cluster $(IMAGES)/.base $(IMAGES)/.vllm
	$(BIN)/pytest tests/images

$(IMAGES)/.tools:
	command -v buildah && command -v debootstrap || \
		{ apt-get update && apt-get install -y --no-install-recommends buildah debootstrap; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(IMAGES)/compose -c conda-forge docker-compose=5.5.1
	$(PYTHON) -m venv $(IMAGES)/kubernetes
	$(IMAGES)/kubernetes/bin/pip install kubernetes-validate==1.37.0
	touch $@

$(IMAGES)/.cluster: | $(IMAGES)/.tools
	micromamba create --yes --quiet --prefix $(CURDIR)/$(IMAGES)/cluster -c conda-forge \
		kubernetes-client=1.34.3 kubernetes-server=1.34.3 etcd=3.4.16 prometheus=2.34.0
	touch $@

$(IMAGES)/.base: | $(IMAGES)/.tools
	rm -rf $(IMAGES)/base
	debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm $(IMAGES)/base
	touch $@

$(IMAGES)/.vllm: tests/vllm/requirements.txt | $(READY) $(IMAGES)/.tools
	rm -rf $(IMAGES)/vllm
	$(BIN)/python tests/images/vllm_base.py $(IMAGES)/vllm
	touch $@
