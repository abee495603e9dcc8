FROM rust:1.95-bookworm AS build
# `--build-arg CARGO_FLAGS=--no-default-features` leaves out AWS, and most of the build time.
ARG CARGO_FLAGS
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY src src
# Cargo goes by file times, so without the touch it could take another checkout's cached binary for this one's.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    touch src/main.rs \
    && cargo build --locked --release $CARGO_FLAGS \
    && install -D target/release/holdfast /image/usr/local/bin/holdfast
# The C libraries that the binary links, and the roots by which it trusts AWS. glibc, because musl's allocator is slow.
RUN cp --parents --dereference --target-directory /image \
    $(ldd /image/usr/local/bin/holdfast | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt

FROM scratch
COPY --from=build /image /
USER 65532:65532
EXPOSE 9443 8080
ENTRYPOINT ["/usr/local/bin/holdfast"]
CMD ["serve"]
