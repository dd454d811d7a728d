##@ Releases

.PHONY: dist test-dist test-tutorial lint-api api-baseline

# Asked of git once, so that an edit during the build cannot give it two names.
VERSION := $(VERSION)

# The archive and the wheel are for the machine that builds them, since CUDA is reached through cgo.
RELEASE = distattrd-$(VERSION)-$(shell go env GOOS)-$(shell go env GOARCH)

dist: peers ## Write this platform's archive, the wheel and their checksums to dist/ [peers]
	rm -rf dist
	mkdir -p dist/$(RELEASE)/examples
	go build -ldflags '-s $(LDFLAGS)' -o dist/$(RELEASE)/distattrd ./cmd/distattrd
	cp -R LICENSE README.md CONTRIBUTING.md docs dist/$(RELEASE)
	cp -R examples/llama examples/curl examples/jax dist/$(RELEASE)/examples
	tar -C dist -czf dist/$(RELEASE).tar.gz $(RELEASE)
	rm -r dist/$(RELEASE)
	$(PYTHON) -m pip wheel --quiet --no-index --no-deps --no-build-isolation --wheel-dir dist .
	cd dist && sha256sum *.tar.gz *.whl >SHA256SUMS

test-dist: dist bin/etcdctl ## Try those, and the other ways to install, away from the checkout [peers]
	PATH="$(CURDIR)/bin:$$PATH" PYTHON="$(PYTHON)" tools/scripts/test-dist.sh "$(VERSION)"
	$(PYTHON) -m pytest -q python/install_tests --ignore python/install_tests/test_tutorial.py

test-tutorial: dist ## Run docs/tutorial.md from the wheel, and from a git URL of the last commit [peers]
	$(PYTHON) -m pytest -q python/install_tests/test_tutorial.py

lint-api: bin/buf bin/apidiff ## Check that the schema and the Go API still have all that tools/api/ records
	tools/scripts/api.sh check

# Whatever this records is supported from then on.
api-baseline: bin/buf bin/apidiff ## Record them there, at a release
	tools/scripts/api.sh record
