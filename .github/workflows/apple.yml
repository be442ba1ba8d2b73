# What needs a Mac. Everything else is in .ci/run.
name: Apple

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: apple-${{ github.ref }}
  cancel-in-progress: true

jobs:
  conformance:
    name: Conformance on ${{ matrix.device }}
    runs-on: macos-15
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        device: [CPU-neon, Metal0]
    env:
      DEVICE: ${{ matrix.device }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: cargo build --release --bin kvern
      - run: target/release/kvern devices
      - run: target/release/kvern ops test --device "$DEVICE"
      - run: target/release/kvern ops test --device "$DEVICE" --vectors testdata/vectors

  metal:
    name: The GPU's tests, and a real model on Metal
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: cargo build --release --bin kvern
      # Each of these says something of its own, so one that fails does not stop the next.
      - run: target/release/kvern report --device Metal0 | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash
      - run: python3 scripts/check/check_generation.py target/release/kvern Metal0 tbq3_0 tbq4_0 q4_polar kv4
        if: ${{ !cancelled() }}
      - run: KVERN_REQUIRE_GPU=1 cargo test --package kvern-wgpu --package kvern
        if: ${{ !cancelled() }}

  shaders:
    name: Metal's compiler, for each SDK
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - name: Translate the shaders
        run: KVERN_MSL_DIR="$RUNNER_TEMP/msl" cargo test --package kvern-wgpu --lib translate
      - name: Compile them
        run: |
          kernels=("$RUNNER_TEMP"/msl/*.metal)
          test -f "${kernels[0]}"
          for sdk in macosx iphoneos iphonesimulator; do
            echo "${#kernels[@]} kernels for $sdk"
            printf '%s\0' "${kernels[@]}" |
              xargs -0 -P 3 -n 1 xcrun --sdk "$sdk" metal -std=metal3.0 -w -c -o /dev/null
          done

  swift:
    name: The xcframework and its Swift package
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: |
          rustup toolchain install stable --profile minimal --component llvm-tools \
            --target aarch64-apple-ios,aarch64-apple-ios-sim
          rustup default stable
      - run: cargo test --package kvern-ffi
      - run: scripts/build/build_xcframework.py --verify
      - run: swift test
        working-directory: apple
      - name: Link the tests for iOS and its simulator
        working-directory: apple
        run: |
          for platform in iOS "iOS Simulator"; do
            xcodebuild build-for-testing -scheme Kvern -destination "generic/platform=$platform" \
              ARCHS=arm64 CODE_SIGNING_ALLOWED=NO
          done
