# The manifests under deploy/ name the image by this version.
VERSION ?= 0.1.0

# Each program is a directory under cmd/. Only those that load a C library use
# cgo; the others are static.
STATIC_PROGRAMS := gpuwitness gpuwitness-probe kubectl-gpuwitness
CGO_PROGRAMS    := gpuwitness-driver

CONTAINER_TOOL ?= docker
IMAGE          ?= gpuwitness:$(VERSION)
IMAGE_FLAGS    ?=
E2E_FLAGS      ?=
CHAOS_FLAGS    ?=
SEED           ?= $(shell date +%s)

# -trimpath is part of the build cache's key. In the environment it reaches
# every go command, those that tests and linters run too, so they share a cache.
export GOFLAGS := $(sort $(shell go env GOFLAGS 2>/dev/null) -trimpath)
# go-nvml wraps NVML's deprecated calls too, and gcc would warn of each.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

GO_BUILD := go build -ldflags '-X github.com/gpuwitness/gpuwitness/internal/version.Version=$(VERSION)' -o bin/
SCRIPTS   = .ci/run $(shell find . -name '*.sh' -not -path './.git/*')

.PHONY: build simnode test test-deploy test-gpu chaos fuzz docs lint demo demo-up image e2e clean help

build: ## Build the programs into bin/
	CGO_ENABLED=0 $(GO_BUILD) $(addprefix ./cmd/,$(STATIC_PROGRAMS))
	CGO_ENABLED=1 $(GO_BUILD) $(addprefix ./cmd/,$(CGO_PROGRAMS))

simnode: ## Build the simulated GPU node into bin/
	CGO_ENABLED=0 $(GO_BUILD) ./test/simnode/cmd/simnode

# -count=1, because the test cache cannot see the programs that tests build.
test: ## Run the tests that need only Go and gcc
	go test -race -count=1 ./...

test-deploy: ## Test the chart, alerts and dashboard (needs helm, prometheus, promtool and amtool)
	PATH=$$PATH:$${E2E_TOOLS:-/opt/gpuwitness-e2e}/bin go test -tags deploy -count=1 ./test/deploy/...

test-gpu: build ## Raise real Xids on an idle GPU; skips where there is none
	go test -tags gpu -count=1 -v ./test/gpu

chaos: ## Inject faults at full size and print the figures (SEED=N repeats a run)
	go test -count=1 -v -parallel 1 -timeout 30m $(CHAOS_FLAGS) ./test/blackbox -run '^TestChaos' -long -seed $(SEED)

fuzz: ## Fuzz the log parser for ten minutes
	go test ./internal/scan -run '^$$' -fuzz FuzzLog -fuzztime 10m -fuzzminimizetime 20x

docs: ## Generate docs/xids.md from the catalog
	go test ./internal/xid -run TestTheReferenceIsUpToDate -update

lint: ## Run go vet, golangci-lint and shellcheck
	go vet -tags e2e,gpu,deploy ./...
	golangci-lint run ./...
	shellcheck $(SCRIPTS)

demo: build simnode ## Raise faults on a simulated node and show what the agent says
	CGO_ENABLED=0 go run ./test/demo --bin bin

demo-up: build simnode ## Run the demo and leave the node up until Ctrl-C
	CGO_ENABLED=0 go run ./test/demo --bin bin --stay

image: ## Build the container image (CONTAINER_TOOL=docker, podman or buildah)
	$(CONTAINER_TOOL) build --build-arg VERSION=$(VERSION) --tag $(IMAGE) $(IMAGE_FLAGS) .

e2e: ## Test the image and manifests on a real kubelet (root, cgroup v1)
	test/e2e/run.sh $(VERSION) $(E2E_FLAGS)

clean: ## Remove what was built
	rm -rf bin dist

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-9s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
