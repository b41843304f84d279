# The chart, the manifests and internal/version name this version too: see CONTRIBUTING.md.
VERSION := $(or $(VERSION),0.2.0)

# The image's programs, each a directory under cmd/. Only those that load a C
# library use cgo; the others are static.
STATIC_PROGRAMS := gpuwitness gpuwitness-probe gpuwitness-controller
CGO_PROGRAMS    := gpuwitness-driver

HOST_ARCH := $(shell go env GOHOSTARCH 2>/dev/null)
ARCH      := $(HOST_ARCH)
BIN       := bin

# Debian's C compilers for another architecture.
CROSS_CC_amd64 := x86_64-linux-gnu-gcc
CROSS_CC_arm64 := aarch64-linux-gnu-gcc
CROSS_DEBS_amd64 := gcc-x86-64-linux-gnu libc6-dev-amd64-cross
CROSS_DEBS_arm64 := gcc-aarch64-linux-gnu libc6-dev-arm64-cross
ifneq ($(ARCH),$(HOST_ARCH))
CROSS_CC ?= $(CROSS_CC_$(ARCH))
endif

DIST             := dist
NODE_PLATFORMS   ?= linux/amd64 linux/arm64
PLUGIN_PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64
# Where the archives will be served, for the krew manifest.
RELEASE_URL      ?= https://example.com/gpuwitness/v$(VERSION)

CONTAINER_TOOL ?= docker
IMAGE          ?= gpuwitness:$(VERSION)
IMAGE_FLAGS    ?=
E2E_FLAGS      ?=
VM_FLAGS       ?=
CHAOS_FLAGS    ?=
BENCH_FLAGS    ?=
PYTORCH_FLAGS  ?=
GO_LDFLAGS     ?=
SEED           ?= $(shell date +%s)

# -trimpath is part of the build cache's key. In the environment it reaches
# every go command, those that tests and linters run too, so they share a cache.
export GOFLAGS := $(sort $(shell go env GOFLAGS 2>/dev/null) -trimpath)
# go-nvml wraps NVML's deprecated calls too, and gcc would warn of each.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

LINK       := $(GO_LDFLAGS) -X github.com/gpuwitness/gpuwitness/internal/version.Version=$(VERSION)
# gRPC's debug pages use templates, for whose sake the linker would keep every method.
# The probe starts in probe/guard, which says why.
GO_BUILD   := go build -tags grpcnotrace -ldflags '$(LINK)' -ldflags './cmd/gpuwitness-probe=$(LINK) -E gpuwitness_guard' -o '$(BIN)/'
# Helm and Prometheus: your own, or those of `test/e2e/cluster.sh install`.
WITH_TOOLS := PATH="$$PATH:$${E2E_TOOLS:-/opt/gpuwitness-e2e}/bin"
# Every shell script, whatever its name.
SCRIPTS     = $(shell grep -rlIE --exclude='*.go' --exclude='*.md' $(addprefix --exclude-dir=,.git bin dist) '^.!/.*[/ ](ba)?sh$$' .)

.PHONY: build build-node build-plugin build-probe compiler install-compiler simnode test test-deploy test-release test-vm test-gpu chaos simulate fuzz
.PHONY: test-old-faults test-pytorch bench docs manifests lint vuln demo demo-up image dist e2e clean help

build: build-node build-plugin ## Build the programs into bin/

build-node: compiler ## Build only the agent, its driver child, the probe and the controller (ARCH=arm64 cross-compiles)
	GOARCH=$(ARCH) CGO_ENABLED=0 $(GO_BUILD) $(addprefix ./cmd/,$(STATIC_PROGRAMS))
	GOARCH=$(ARCH) CGO_ENABLED=1 $(if $(CROSS_CC),CC='$(CROSS_CC)') $(GO_BUILD) $(addprefix ./cmd/,$(CGO_PROGRAMS))

build-plugin: ## Build only the kubectl plugin
	GOARCH=$(ARCH) CGO_ENABLED=0 $(GO_BUILD) ./cmd/kubectl-gpuwitness

build-probe: ## Build only the probe, for an image of your own
	GOARCH=$(ARCH) CGO_ENABLED=0 $(GO_BUILD) ./cmd/gpuwitness-probe

# Says what is missing before minutes are spent on the programs that need no C.
compiler:
	@command -v go >/dev/null || { echo "Go is not on PATH: install the version in go.mod" >&2; exit 1; }
ifneq ($(ARCH),$(HOST_ARCH))
	@test -n '$(CROSS_DEBS_$(ARCH))' || { echo "ARCH=$(ARCH): the node programs build for amd64 and arm64" >&2; exit 1; }
	@command -v $(firstword $(CROSS_CC)) >/dev/null || { echo "gpuwitness-driver for $(ARCH) needs the C cross compiler" \
	  "$(CROSS_CC). On Debian: apt-get install $(CROSS_DEBS_$(ARCH))" >&2; exit 1; }
endif

install-compiler: ## Install Debian's C cross compiler for ARCH (root)
	apt-get update -qq
	apt-get install -qq --no-install-recommends $(CROSS_DEBS_$(ARCH))

simnode: ## Build the simulated GPU node into bin/
	CGO_ENABLED=0 $(GO_BUILD) ./test/simnode/cmd/simnode

# These start no goroutine of their own, so the race detector would only make them ten times slower.
SEQUENTIAL := ./internal/health/... ./internal/scan ./internal/inject/... ./test/simulation \
  $(addprefix ./internal/diagnose/,audit pending ranks saved)

# -count=1, because the test cache cannot see the programs that tests build. `make lint` does the vetting.
test: ## Run the tests that need only Go and gcc
	CGO_ENABLED=0 go test -vet=off -count=1 $(SEQUENTIAL)
	go test -vet=off -count=1 -race -timeout 20m $$(go list ./... | grep -vxF "$$(go list $(SEQUENTIAL))")

# Without cgo, these two share the build cache of `make build`.
test-deploy: ## Test the chart, alerts and dashboard (needs Helm, Prometheus and Alertmanager)
	$(WITH_TOOLS) CGO_ENABLED=0 go test -tags deploy -count=1 -timeout 20m -skip '^TestRelease' ./test/deploy/...

test-release: ## Build a release for this platform and use it outside the checkout (needs Helm, git and the cross compiler)
	$(WITH_TOOLS) CGO_ENABLED=0 go test -tags deploy -count=1 -timeout 20m -run '^TestRelease' ./test/deploy/...

test-vm: ## Test on a real kernel with cgroup v2, in an emulated guest (root, Debian)
	test/vm/run.sh $(VERSION) $(VM_FLAGS)

test-gpu: build-node ## Raise real Xids on an idle GPU; skips where there is none
	go test -tags gpu -count=1 -v ./test/gpu

test-pytorch: ## Try `why` on real PyTorch jobs (installs 2 GB with micromamba; PYTORCH_FLAGS=-record keeps the logs)
	test/pytorch/run.sh $(PYTORCH_FLAGS)

chaos: ## Inject faults at full size and print the figures (SEED=N repeats a run)
	go test -count=1 -v -parallel 1 -timeout 30m $(CHAOS_FLAGS) ./test/blackbox -run '^TestChaos' -long -seed $(SEED)

test-old-faults: ## Put old faults back one at a time, and see that the simulation finds each
	go test -count=1 -v -timeout 20m ./test/simulation -run '^TestStoriesFindOldFaults$$' -old-faults

simulate: ## Run a million simulated stories and print what was spared (SEED=N repeats a run)
	go test -count=1 -v -timeout 60m ./test/simulation -run '^TestStories$$' -stories 1000000 -seed $(SEED)

fuzz: ## Fuzz the log parser for ten minutes
	go test ./internal/scan -run '^$$' -fuzz FuzzLog -fuzztime 10m -fuzzminimizetime 20x

bench: build ## Measure what users feel (RELEASE=DIR, NPD=PATH and GPUD=PATH add those for comparison)
	CGO_ENABLED=0 go run ./test/bench --bin '$(BIN)' $(if $(RELEASE),--release '$(RELEASE)') $(if $(NPD),--npd '$(NPD)') $(if $(GPUD),--gpud '$(GPUD)') $(BENCH_FLAGS)

manifests: ## Render the plain manifests from the chart (needs Helm)
	$(WITH_TOOLS) deploy/render.sh

docs: ## Generate docs/xids.md from the catalog
	go test ./internal/xid -run TestTheReferenceIsUpToDate -update

# With -race they use the dependencies that `make test` has compiled. Under -trimpath all checkouts would share
# cached findings and cgo's output, which name one checkout's files. So the linter has its own cache, and
# a flag that changes nothing gives our packages a key of this checkout's in Go's.
lint: OWN_KEY = -gcflags=github.com/gpuwitness/gpuwitness/...=-D=$(firstword $(shell pwd | cksum))
lint: ## Run go vet, golangci-lint and shellcheck
	go vet -race -tags e2e,gpu,deploy,vm ./...
	GOFLAGS='$(GOFLAGS) -race $(OWN_KEY)' GOLANGCI_LINT_CACHE='$(abspath $(BIN))/.lint' golangci-lint run ./...
	shellcheck $(SCRIPTS)

vuln: ## Run govulncheck, or say that its database cannot be reached
	release/vuln.sh

demo: ## Show two GPU faults, a network problem and a hung rank, on a simulated node
	@echo "Building the agent and the kubectl plugin, which takes a few minutes the first time."
	@$(MAKE) --silent build STATIC_PROGRAMS=gpuwitness
	@CGO_ENABLED=0 go run ./test/demo --bin bin

demo-up: build-node simnode ## Run the demo and leave the node up until Ctrl-C
	CGO_ENABLED=0 go run ./test/demo --bin bin --stay

image: ## Build the container image (CONTAINER_TOOL=docker, podman or buildah)
	$(CONTAINER_TOOL) build --build-arg VERSION=$(VERSION) --tag $(IMAGE) $(IMAGE_FLAGS) .

dist: ## Build the archives, the packaged chart and the krew manifest into dist/ (needs Helm)
	$(WITH_TOOLS) NODE_PLATFORMS='$(NODE_PLATFORMS)' PLUGIN_PLATFORMS='$(PLUGIN_PLATFORMS)' RELEASE_URL='$(RELEASE_URL)' \
	  release/dist.sh '$(VERSION)' '$(DIST)'

e2e: ## Test the image and manifests on a real kubelet (root, cgroup v1)
	test/e2e/run.sh $(VERSION) $(E2E_FLAGS)

clean: ## Remove what was built
	rm -rf bin dist

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-17s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
