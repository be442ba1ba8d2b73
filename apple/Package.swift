// swift-tools-version: 5.9
// Build Kvern.xcframework first, with scripts/build/build_xcframework.py.

import PackageDescription

let package = Package(
    name: "Kvern",
    platforms: [.macOS(.v13), .iOS(.v16)],
    products: [.library(name: "KvernKit", targets: ["KvernKit"])],
    targets: [
        .binaryTarget(name: "Kvern", path: "Kvern.xcframework"),
        .target(name: "KvernKit", dependencies: ["Kvern"]),
        .testTarget(name: "KvernKitTests", dependencies: ["KvernKit", "Kvern"]),
    ]
)
