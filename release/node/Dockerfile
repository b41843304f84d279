# The image, from the programs in this archive. Nothing is compiled.
ARG RUNTIME_IMAGE=gcr.io/distroless/base-debian12
FROM ${RUNTIME_IMAGE}
COPY bin/ /usr/local/bin/
COPY LICENSE /usr/share/doc/gpuwitness/LICENSE
ENTRYPOINT ["/usr/local/bin/gpuwitness"]
CMD ["agent"]
