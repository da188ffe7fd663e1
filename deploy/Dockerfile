# Untested: this image has never been built. From the repository's root:
#   docker build -f deploy/Dockerfile -t candor .
#   docker run -p 127.0.0.1:8080:8080 -m 4g -v candor:/models -e CANDOR_API_KEY candor --model hf:ORG/REPO
# For a GPU, install NVIDIA's container toolkit on the host and add --gpus all.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /out

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 /models
COPY --from=build /out/bin/candor /usr/local/bin/
USER 10001
ENV HF_HOME=/models CUDA_CACHE_PATH=/models/cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /models
EXPOSE 8080
ENTRYPOINT ["candor", "serve", "--host", "0.0.0.0"]
