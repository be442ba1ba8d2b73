// What every call into the C ABI shares.

import Kvern

/// A call that failed.
public struct KvernError: Error, CustomStringConvertible {
    /// One of kvern.h's statuses, such as `KVERN_CONTEXT_FULL`.
    public let status: Int32
    /// The cause, in one line.
    public let description: String
}

/// The message is the thread's own, so it is read at once.
func check(_ status: KvernStatus) throws {
    if status != KVERN_OK {
        throw KvernError(status: status, description: String(cString: kvern_last_error()))
    }
}

/// Calls a function that gives a handle.
func makeHandle(_ make: (inout OpaquePointer?) -> KvernStatus) throws -> OpaquePointer {
    var handle: OpaquePointer?
    try check(make(&handle))
    return handle!
}

/// Calls a function that fills a buffer: once for the length, and once for the items.
func collect<Item: BinaryInteger>(
    _ fill: (UnsafeMutablePointer<Item>?, Int, inout Int) -> KvernStatus
) throws -> [Item] {
    var length = 0
    let status = fill(nil, 0, &length)
    if status != KVERN_BUFFER_TOO_SMALL { try check(status) }
    var items = [Item](repeating: 0, count: length)
    try check(items.withUnsafeMutableBufferPointer { fill($0.baseAddress, $0.count, &length) })
    return items
}

/// Carries a value through a callback's `user_data`.
final class Context<Value> {
    var value: Value

    init(_ value: Value) { self.value = value }

    static func of(_ userData: UnsafeMutableRawPointer?) -> Context<Value> {
        Unmanaged<Context<Value>>.fromOpaque(userData!).takeUnretainedValue()
    }

    func lend(to call: (UnsafeMutableRawPointer) -> KvernStatus) -> KvernStatus {
        withExtendedLifetime(self) { call(Unmanaged.passUnretained(self).toOpaque()) }
    }
}
