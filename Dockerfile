# The builder needs Go, gcc and make. The runtime needs glibc, no older than the
# builder's, because gpuwitness-driver loads the node's NVIDIA libraries.
ARG BUILDER_IMAGE=docker.io/library/golang:1.26-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/base-debian12

FROM ${BUILDER_IMAGE} AS builder
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION=dev
RUN make build VERSION="${VERSION}"

FROM ${RUNTIME_IMAGE}
COPY --from=builder /src/bin/ /usr/local/bin/
COPY LICENSE /usr/share/doc/gpuwitness/LICENSE
ENTRYPOINT ["/usr/local/bin/gpuwitness"]
CMD ["agent"]
