# One image for the CPU and for CUDA, whose driver `docker run --gpus all` brings in.
FROM rust:1-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin kvern

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -r /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 kvern \
    && install --directory --owner kvern /home/kvern/.cache
COPY --from=build /source/target/release/kvern /usr/local/bin/
USER kvern
# A published port reaches the server only if that listens on all of the container's addresses.
ENV LLAMA_ARG_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8080
ENTRYPOINT ["kvern"]
