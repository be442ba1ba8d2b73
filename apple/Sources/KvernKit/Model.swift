import Foundation
import Kvern

/// One turn of a conversation.
public struct Message: Sendable {
    /// Usually "system", "user" or "assistant".
    public var role: String
    /// What was said.
    public var content: String

    public init(role: String, content: String) {
        self.role = role
        self.content = content
    }
}

/// A model's mapped weights, its tokenizer and its chat template.
public final class Model: @unchecked Sendable {
    let handle: OpaquePointer

    /// Opens a GGUF file or a Hugging Face folder, which must not change while it is in use.
    public init(contentsOf url: URL) throws {
        handle = try makeHandle { kvern_model_open(url.path, &$0) }
    }

    deinit { _ = kvern_model_free(handle) }

    /// The tokens of a plain prompt, with the BOS that the model expects.
    public func tokens(for text: String) throws -> [UInt32] {
        let flags = UInt32(KVERN_TOKENIZE_ADD_SPECIAL)
        return try collect { kvern_tokenize(handle, text, text.utf8.count, flags, $0, $1, &$2) }
    }

    /// The tokens of a conversation, up to where the assistant's reply begins.
    public func tokens(for messages: [Message]) throws -> [UInt32] {
        var copies: [UnsafeMutablePointer<CChar>] = []
        defer { copies.forEach { $0.deallocate() } }
        func copy(_ text: String) -> UnsafePointer<CChar> {
            let bytes = Array(text.utf8CString)
            let start = UnsafeMutablePointer<CChar>.allocate(capacity: bytes.count)
            start.initialize(from: bytes, count: bytes.count)
            copies.append(start)
            return UnsafePointer(start)
        }
        let turns = messages.map {
            KvernMessage(
                size: MemoryLayout<KvernMessage>.size, role: copy($0.role),
                content: copy($0.content), content_length: $0.content.utf8.count)
        }
        let flags = UInt32(KVERN_CHAT_ADD_GENERATION_PROMPT)
        return try collect { kvern_chat_tokenize(handle, turns, turns.count, flags, $0, $1, &$2) }
    }
}
