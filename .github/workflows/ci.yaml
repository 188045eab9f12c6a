name: ci

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    # The test node needs root and Debian's packages. Its overlay mounts cannot sit on the container's own overlay.
    container:
      image: rust:1.95-bookworm
      options: --privileged --cgroupns=host
      volumes: ["/sys/fs/cgroup:/sys/fs/cgroup"]
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # one test builds the released commit
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: |
          git config --global --add safe.directory "$PWD"
          rustup component add clippy rustfmt
          .ci/run
      - run: cargo xtask node-test

  guest:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        variant: [apparmor, selinux, arm64]
    container:
      image: rust:1.95-bookworm
      options: --privileged --cgroupns=host
      volumes: ["/sys/fs/cgroup:/sys/fs/cgroup"]
    steps:
      - uses: actions/checkout@v6
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: cargo xtask vm-test --variant ${{ matrix.variant }}

  # The unit tests, on a real arm64 processor.
  arm64:
    runs-on: ubuntu-24.04-arm
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v6
      - run: cargo test --locked

  # The kubectl plugin for macOS and Windows, where it has only the commands that ask a cluster or read files.
  plugin:
    strategy:
      matrix:
        include:
          - {runner: macos-15-intel, platform: darwin-amd64}
          - {runner: macos-15, platform: darwin-arm64}
          - {runner: windows-2025, platform: windows-amd64, ending: .exe}
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - run: |
          rustup toolchain install 1.95 --profile minimal
          cargo +1.95 build --locked --release --bin bookend
          cp target/release/bookend${{ matrix.ending }} kubectl-bookend${{ matrix.ending }}
          ./kubectl-bookend explain -f tests/samples/job.yaml
          tar -czf bookend-${{ matrix.platform }}.tar.gz kubectl-bookend${{ matrix.ending }} LICENSE
      - uses: actions/upload-artifact@v7
        with:
          name: plugin-${{ matrix.platform }}
          path: bookend-*.tar.gz

  # On every push, so that a tag is not the first to build the Dockerfile.
  dist:
    needs: plugin
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: rust:1.95-bookworm
      options: --privileged
    defaults:
      run:
        shell: bash
    env:
      # The repository's variable REGISTRY names an OCI registry that takes the workflow's token.
      REGISTRY: ${{ vars.REGISTRY }}
      # Its variable BUILDER is the Dockerfile's Rust image, with that image's registry.
      BUILDER: ${{ vars.BUILDER }}
    steps:
      - uses: actions/checkout@v6
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - uses: actions/download-artifact@v8
        with:
          pattern: plugin-*
          merge-multiple: true
          path: target/others
      - run: |
          tag=()
          if [ "$GITHUB_REF_TYPE" = tag ]; then tag=(--tag "$GITHUB_REF_NAME"); fi
          cargo xtask release "${tag[@]}" --image "${REGISTRY:-localhost}/${GITHUB_REPOSITORY,,}" \
            --builder "${BUILDER:?set the variable BUILDER}" \
            --others target/others --homepage "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: target/dist

  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [test, guest, arm64, dist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      id-token: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      # From the lock file, since a static program does not show what is in it.
      - uses: anchore/sbom-action@v0
        with:
          file: Cargo.lock
          output-file: dist/bookend.spdx.json
          upload-release-assets: false
      - uses: sigstore/cosign-installer@v3
      - name: Sign and publish
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum --check SHA256SUMS
          version="${GITHUB_REF_NAME#v}"
          image="${REGISTRY:?set the variable REGISTRY}/${GITHUB_REPOSITORY,,}"
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy --all --digestfile ../digest oci-archive:bookend-images.tar "docker://$image:$version"
          cosign sign --yes "$image@$(cat ../digest)"
          cosign attest --yes --type spdxjson --predicate bookend.spdx.json "$image@$(cat ../digest)"
          helm push "bookend-$version.tgz" "oci://$image/charts"
          gh release create "$GITHUB_REF_NAME" --generate-notes ./*
