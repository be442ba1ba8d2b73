import Foundation
import Kvern

/// A model loaded on a device, with the cache of one conversation. Its calls block, so keep them
/// off the main thread. One that is made during another throws `KVERN_BUSY`.
public final class Session: @unchecked Sendable {
    private typealias TextHandler = (String) -> Bool

    private let handle: OpaquePointer

    /// Loads a model. A `context` of 0 is what it was trained for.
    public init(
        model: Model, device: Device, keyType: String = "kv4", valueType: String = "kv4",
        context: Int = 0
    ) throws {
        var options = KvernSessionOptions()
        try check(kvern_session_options_init(&options, MemoryLayout<KvernSessionOptions>.size))
        options.context = context
        handle = try keyType.withCString { (keys) throws -> OpaquePointer in
            try valueType.withCString { (values) throws -> OpaquePointer in
                options.key_type = keys
                options.value_type = values
                return try makeHandle {
                    kvern_session_new(model.handle, device.handle, &options, &$0)
                }
            }
        }
    }

    deinit { _ = kvern_session_free(handle) }

    /// Streams the text that follows a prompt, until `onText` returns false. The prompt is the
    /// whole conversation, and what the cache holds of it is not computed again. `configure` may
    /// change the default options.
    @discardableResult
    public func generate(
        prompt: [UInt32], configure: (inout KvernGenerateOptions) -> Void = { _ in },
        onText: @escaping (String) -> Bool
    ) throws -> KvernSummary {
        var options = KvernGenerateOptions()
        try check(kvern_generate_options_init(&options, MemoryLayout<KvernGenerateOptions>.size))
        configure(&options)
        var summary = KvernSummary()
        summary.size = MemoryLayout<KvernSummary>.size
        let relay: KvernTextCallback = { userData, text, length in
            let bytes = UnsafeRawBufferPointer(start: text, count: length)
            let onText = Context<TextHandler>.of(userData).value
            return onText(String(decoding: bytes, as: UTF8.self)) ? 0 : 1
        }
        let status = Context<TextHandler>(onText).lend {
            kvern_generate(handle, prompt, prompt.count, &options, relay, $0, &summary)
        }
        try check(status)
        return summary
    }

    /// Writes the conversation's tokens and cache to a file, and returns how many tokens that is.
    @discardableResult
    public func save(to url: URL) throws -> Int {
        try savedTokens { kvern_session_save(handle, url.path, &$0) }
    }

    /// Takes up a conversation of the same model and cache types, and returns its length in tokens.
    @discardableResult
    public func restore(from url: URL) throws -> Int {
        try savedTokens { kvern_session_restore(handle, url.path, &$0) }
    }

    private func savedTokens(_ transfer: (inout KvernSavedInfo) -> KvernStatus) throws -> Int {
        var saved = KvernSavedInfo()
        saved.size = MemoryLayout<KvernSavedInfo>.size
        try check(transfer(&saved))
        return saved.tokens
    }
}
