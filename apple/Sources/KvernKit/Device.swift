import Kvern

/// The CPU, or a GPU together with the CPU threads that take what it does not run.
public final class Device: @unchecked Sendable {
    /// A device, as users see it.
    public struct Info: Sendable {
        /// What `Device.init` takes, such as "Metal0".
        public let name: String
        /// The maker's name for it.
        public let description: String
        /// Whether it is the host's processor.
        public let isCPU: Bool

        init(_ info: KvernDeviceInfo) {
            name = String(cString: info.name)
            description = String(cString: info.description)
            isCPU = info.kind == KVERN_KIND_CPU
        }
    }

    /// How one comparison of a kernel with its reference ended.
    public struct CaseResult: Sendable {
        /// The op and its parameters.
        public let name: String
        /// Whether the result was right.
        public let passed: Bool
        /// Why not, if the device does not support the op.
        public let reason: String
    }

    let handle: OpaquePointer

    /// Every device of this machine, with the best GPU first.
    public static func list() throws -> [Info] {
        let found = Context<[Info]>([])
        let keep: KvernDeviceCallback = { userData, info in
            Context<[Info]>.of(userData).value.append(Info(info!.pointee))
            return 0
        }
        try check(found.lend { kvern_list_devices(keep, $0) })
        return found.value
    }

    /// Opens "auto", "cpu", "gpu" or a listed name. With 0 threads, the CPU uses one for each core.
    public init(_ name: String = "auto", threads: Int = 0) throws {
        handle = try makeHandle { kvern_device_open(name, threads, &$0) }
    }

    deinit { _ = kvern_device_free(handle) }

    /// Which device was opened.
    public func info() throws -> Info {
        var info = KvernDeviceInfo()
        info.size = MemoryLayout<KvernDeviceInfo>.size
        return try withExtendedLifetime(self) { () throws -> Info in
            try check(kvern_device_info(handle, &info))
            return Info(info)
        }
    }

    /// Runs the cases of `kvern ops test` whose names contain `filter`. It throws if any gives a
    /// wrong result, or if none passes.
    public func opsTest(filter: String = "") throws -> [CaseResult] {
        let results = Context<[CaseResult]>([])
        let keep: KvernCaseCallback = { userData, name, status, reason in
            let result = CaseResult(
                name: String(cString: name!), passed: status == KVERN_OK,
                reason: String(cString: reason!))
            Context<[CaseResult]>.of(userData).value.append(result)
            return 0
        }
        try check(results.lend { kvern_ops_test(handle, filter, keep, $0) })
        return results.value
    }
}
