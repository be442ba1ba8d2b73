import Foundation
import Kvern
import KvernKit
import XCTest

final class KvernKitTests: XCTestCase {
    /// Only a Mac and its simulators can read the repository.
    private func tinyModel() throws -> Model {
        let url = URL(fileURLWithPath: #filePath).deletingLastPathComponent()
            .appendingPathComponent("../../../testdata/tiny-llama/hf").standardized
        try XCTSkipUnless(FileManager.default.fileExists(atPath: url.path), "no testdata here")
        return try Model(contentsOf: url)
    }

    private func metalDevice() throws -> Device {
        let listed = try Device.list().first { $0.name.hasPrefix("Metal") }
        return try Device(XCTUnwrap(listed, "no Metal device is listed").name)
    }

    private func assertPassesOpsTest(_ device: Device) throws {
        let results = try device.opsTest()
        for op in ["matmul(", "set_rows(", "attention(k=kv4,", "gated_linear_attn("] {
            XCTAssertTrue(results.contains { $0.passed && $0.name.hasPrefix(op) }, op)
        }
    }

    func testTheLibraryHasTheHeadersABI() {
        XCTAssertEqual(kvern_abi_version(), UInt32(KVERN_ABI_VERSION))
        var options = KvernSessionOptions()
        let size = MemoryLayout<KvernSessionOptions>.size
        XCTAssertEqual(kvern_session_options_init(&options, size), KVERN_OK)
        XCTAssertEqual(String(cString: options.key_type), "kv4")
        XCTAssertEqual(kvern_model_open(nil, nil), KVERN_INVALID_ARGUMENT)
    }

    func testAFailureIsThrownWithItsCause() {
        XCTAssertThrowsError(try Device("Glide0")) { error in
            XCTAssertEqual((error as? KvernError)?.status, KVERN_DEVICE_ERROR)
            XCTAssertTrue("\(error)".contains("Glide0"))
        }
    }

    func testTheMetalDeviceOpens() throws {
        XCTAssertFalse(try metalDevice().info().isCPU)
    }

    func testMetalPassesOpsTest() throws {
        try assertPassesOpsTest(metalDevice())
    }

    func testTheCPUPassesOpsTest() throws {
        try assertPassesOpsTest(Device("cpu"))
    }

    func testARestoredConversationRepeatsItsReply() throws {
        let (model, device) = try (tinyModel(), Device("cpu"))
        let prompt = try model.tokens(for: [Message(role: "user", content: "Hello")])
        func greedy(_ options: inout KvernGenerateOptions) {
            options.temperature = 0
            options.max_tokens = 8
        }
        func reply(_ session: Session) throws -> (text: String, reused: Int) {
            var text = ""
            let summary = try session.generate(prompt: prompt, configure: greedy) { piece in
                text += piece
                return true
            }
            return (text, summary.reused_tokens)
        }
        let file = FileManager.default.temporaryDirectory.appendingPathComponent(UUID().uuidString)
        defer { try? FileManager.default.removeItem(at: file) }

        let first = try Session(model: model, device: device)
        let expected = try reply(first).text
        let saved = try first.save(to: file)
        let second = try Session(model: model, device: device)
        XCTAssertEqual(try second.restore(from: file), saved)
        let (text, reused) = try reply(second)
        XCTAssertEqual(text, expected)
        XCTAssertEqual(reused, prompt.count - 1)
    }
}
