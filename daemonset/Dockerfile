# From the repository's root:
#   docker buildx build --platform linux/amd64,linux/arm64 -f daemonset/Dockerfile -t NAME .
# `cargo xtask release` builds it with buildah. `cargo xtask image` makes the same image for this machine's
# architecture, with no container engine.

FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS build
ARG TARGETARCH
WORKDIR /source
COPY . .
# Debian's compiler and C library for the target, so that nothing is built under emulation.
RUN set -eu; \
    case "$TARGETARCH" in amd64) cpu=x86_64 ;; arm64) cpu=aarch64 ;; *) echo "no $TARGETARCH" >&2; exit 1 ;; esac; \
    if [ "$cpu" != "$(uname -m)" ]; then \
        apt-get update; apt-get install -y --no-install-recommends "crossbuild-essential-$TARGETARCH"; \
    fi; \
    target="$cpu-unknown-linux-gnu"; \
    rustup target add "$target"; \
    for program in bookend bookend-helper; do \
        cargo rustc --locked --release --bin "$program" --target "$target" \
            --config "target.$target.linker='$cpu-linux-gnu-gcc'" \
            -- -C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs; \
        cp "target/$target/release/$program" /; \
    done

FROM scratch
COPY --from=build /bookend /bookend-helper /
ENV PATH=/
ENTRYPOINT ["/bookend"]
