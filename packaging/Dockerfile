# In the checkout: docker build -f packaging/Dockerfile -t weir .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN make dist && mkdir /unpacked && tar -C /unpacked --strip-components=1 -xzf target/dist/weir-*.tar.gz

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /var/lib/weir weir && install -d -m 700 -o weir /var/lib/weir
COPY --from=build /unpacked /usr/local
USER 10001
WORKDIR /var/lib/weir
VOLUME /var/lib/weir
ENV WEIR_DATA_DIR=/var/lib/weir/data
EXPOSE 7171 7172
# It needs a token, and either --tls-cert and --tls-key or --plaintext.
ENTRYPOINT ["weir", "serve", "--grpc", "0.0.0.0:7171", "--http", "0.0.0.0:7172"]
