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
    timeout-minutes: 90
    # The test node needs root and Debian's packages. Its overlay mounts cannot sit on the container's own overlay.
    container:
      image: rust:1.95-bookworm
      options: --privileged --cgroupns=host
      volumes: ["/sys/fs/cgroup:/sys/fs/cgroup"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # one test builds the released commit
      - uses: mamba-org/setup-micromamba@v2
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
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: cargo xtask vm-test --variant ${{ matrix.variant }}

  # The unit tests, on a real arm64 processor.
  arm64:
    runs-on: ubuntu-24.04-arm
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: cargo test --locked

  # The kubectl plugin. On macOS and Windows it has only the commands that ask a cluster or read files.
  plugin:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, platform: linux-amd64, flags: -C target-feature=+crt-static}
          - {runner: ubuntu-24.04-arm, platform: linux-arm64, flags: -C target-feature=+crt-static}
          - {runner: macos-15-intel, platform: darwin-amd64}
          - {runner: macos-15, platform: darwin-arm64}
          - {runner: windows-2025, platform: windows-amd64, ending: .exe}
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - run: |
          rustup toolchain install 1.95 --profile minimal
          cargo +1.95 rustc --locked --release --bin bookend -- ${{ matrix.flags }}
          cp target/release/bookend${{ matrix.ending }} kubectl-bookend${{ matrix.ending }}
          ./kubectl-bookend explain -f tests/samples/job.yaml
          tar -czf bookend-${{ matrix.platform }}.tar.gz kubectl-bookend${{ matrix.ending }} LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: plugin-${{ matrix.platform }}
          path: bookend-*.tar.gz

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [test, guest, arm64, plugin]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      id-token: write
    env:
      # The repository's variable REGISTRY names an OCI registry that takes the workflow's token.
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - name: Name the release
        run: |
          version="${GITHUB_REF_NAME#v}"
          grep -qx "appVersion: $version" daemonset/chart/Chart.yaml
          grep -qx "version = \"$version\"" Cargo.toml
          echo "VERSION=$version" >>"$GITHUB_ENV"
          echo "IMAGE=${REGISTRY:?set the variable REGISTRY}/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: docker/build-push-action@v6
        id: image
        with:
          context: .
          file: daemonset/Dockerfile
          platforms: linux/amd64,linux/arm64
          tags: ${{ env.IMAGE }}:${{ env.VERSION }}
          push: true
      # From the lock file, since a static program does not show what is in it.
      - uses: anchore/sbom-action@v0
        with:
          file: Cargo.lock
          output-file: bookend.spdx.json
          upload-release-assets: false
      - uses: actions/download-artifact@v4
        with:
          pattern: plugin-*
          merge-multiple: true
      - name: Fill in the krew manifest
        run: |
          export REPOSITORY="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          for archive in bookend-*-*.tar.gz; do
            platform="$(basename "${archive#bookend-}" .tar.gz)"
            export "SHA256_${platform/-/_}=$(sha256sum "$archive" | cut -d ' ' -f 1)"
          done
          envsubst <krew/bookend.yaml >bookend.yaml
      - uses: sigstore/cosign-installer@v3
      - uses: azure/setup-helm@v4
      - name: Sign and publish
        env:
          DIGEST: ${{ steps.image.outputs.digest }}
          GH_TOKEN: ${{ github.token }}
        run: |
          cosign sign --yes "$IMAGE@$DIGEST"
          cosign attest --yes --type spdxjson --predicate bookend.spdx.json "$IMAGE@$DIGEST"
          sed -i "s|repository: bookend|repository: $IMAGE|" daemonset/chart/values.yaml
          helm package daemonset/chart --version "$VERSION"
          helm push "bookend-$VERSION.tgz" "oci://$IMAGE/charts"
          gh release create "$GITHUB_REF_NAME" --generate-notes bookend.spdx.json "bookend-$VERSION.tgz" \
            bookend-*-*.tar.gz bookend.yaml
