# `cargo xtask release` fills in the version, the address and each file's checksum.
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: bookend
spec:
  version: v${VERSION}
  homepage: ${REPOSITORY}
  shortDescription: Plan and watch a move from webhooks to Bookend
  description: |
    Says which workloads can move from the Azure, EKS and Vault webhooks to Bookend,
    why a pod is waiting, and which nodes need attention. Only `self-test` creates API objects.
  platforms:
    - selector:
        matchLabels: {os: linux, arch: amd64}
      uri: ${REPOSITORY}/releases/download/v${VERSION}/bookend-linux-amd64.tar.gz
      sha256: "${bookend-linux-amd64.tar.gz}"
      bin: kubectl-bookend
    - selector:
        matchLabels: {os: linux, arch: arm64}
      uri: ${REPOSITORY}/releases/download/v${VERSION}/bookend-linux-arm64.tar.gz
      sha256: "${bookend-linux-arm64.tar.gz}"
      bin: kubectl-bookend
    - selector:
        matchLabels: {os: darwin, arch: amd64}
      uri: ${REPOSITORY}/releases/download/v${VERSION}/bookend-darwin-amd64.tar.gz
      sha256: "${bookend-darwin-amd64.tar.gz}"
      bin: kubectl-bookend
    - selector:
        matchLabels: {os: darwin, arch: arm64}
      uri: ${REPOSITORY}/releases/download/v${VERSION}/bookend-darwin-arm64.tar.gz
      sha256: "${bookend-darwin-arm64.tar.gz}"
      bin: kubectl-bookend
    - selector:
        matchLabels: {os: windows, arch: amd64}
      uri: ${REPOSITORY}/releases/download/v${VERSION}/bookend-windows-amd64.tar.gz
      sha256: "${bookend-windows-amd64.tar.gz}"
      bin: kubectl-bookend.exe
