# From the root of the repository:
#   docker build -f plugins/rolling-update/deploy/Dockerfile -t REGISTRY/kops-rolling-update .
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --profile dist --locked --bin kubectl-kops_rolling_update

# This base has CA certificates and no shell. Hooks need one with `sh`.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/dist/kubectl-kops_rolling_update /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/kubectl-kops_rolling_update"]
