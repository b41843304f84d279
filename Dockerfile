# The builder needs Go, gcc and make. The runtime needs glibc, no older than the
# builder's, because gpuwitness-driver loads the node's NVIDIA libraries.
ARG BUILDER_IMAGE=docker.io/library/golang:1.26-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/base-debian12

# The builder runs natively and cross-compiles, so no step needs an emulator.
FROM --platform=$BUILDPLATFORM ${BUILDER_IMAGE} AS builder
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
ARG TARGETARCH
COPY Makefile ./
RUN make compiler ARCH="${TARGETARCH}" || make install-compiler ARCH="${TARGETARCH}"
COPY . .
ARG VERSION
# make finds VERSION in the environment.
RUN make build-node ARCH="${TARGETARCH}"

FROM ${RUNTIME_IMAGE}
COPY --from=builder /src/bin/ /usr/local/bin/
COPY LICENSE /usr/share/doc/gpuwitness/LICENSE
ENTRYPOINT ["/usr/local/bin/gpuwitness"]
CMD ["agent"]
