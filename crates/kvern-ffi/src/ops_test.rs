//! `kvern ops test`, for devices that have no command line.

use std::ffi::{c_char, c_void};

use kvern::Device;

use crate::status::{Failure, KvernStatus, c_string, guard};
use crate::{KVERN_UNSUPPORTED, KvernDevice, arguments};

/// Is given each case as it ends. `status` is `KVERN_OK`, and then `reason` is "", or
/// `KVERN_UNSUPPORTED` for an op that would go to the CPU, or `KVERN_DEVICE_ERROR` for a wrong
/// result. Returns 0 to go on, and anything else to stop.
pub type KvernCaseCallback = Option<
    unsafe extern "C" fn(
        user_data: *mut c_void,
        name: *const c_char,
        status: KvernStatus,
        reason: *const c_char,
    ) -> i32,
>;

/// Compares a device's kernels with the references, as `kvern ops test` does. It runs the cases
/// whose names contain `filter`, such as "attention(k=kv4,", so "" runs all. It fails if any case
/// did, or if none passed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_ops_test(
    device: *const KvernDevice,
    filter: *const c_char,
    callback: KvernCaseCallback,
    user_data: *mut c_void,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid. The callback may free them, so both are
        // copied first.
        let (device, filter) = unsafe {
            let device = arguments::handle(device, "device")?.device.clone();
            (device, arguments::string(filter, "filter")?.to_owned())
        };
        let callback = arguments::callback(callback)?;
        run_cases(&device, &filter, |name, status, reason| {
            let (name, reason) = (c_string(name), c_string(reason));
            // SAFETY: the callback is the caller's, and what it is given outlives the call.
            unsafe { callback(user_data, name.as_ptr(), status, reason.as_ptr()) == 0 }
        })
    })
}

/// `report` returns whether to go on.
#[cfg(feature = "conformance")]
fn run_cases(
    device: &Device,
    filter: &str,
    report: impl Fn(&str, KvernStatus, &str) -> bool,
) -> Result<(), Failure> {
    use kvern::ops::conformance::{self, Outcome};

    use crate::{KVERN_DEVICE_ERROR, KVERN_OK};

    let mut cases = conformance::cases();
    cases.extend(conformance::other_head_size_cases());
    cases.retain(|case| case.to_string().contains(filter));
    if cases.is_empty() {
        return Err(Failure::invalid(format!("no case's name contains {filter:?}")));
    }

    let (mut passed, mut failures) = (0, Vec::new());
    for case in cases {
        let (status, reason) = match case.run(device.backend()) {
            Outcome::Passed => (KVERN_OK, String::new()),
            Outcome::Unsupported(reason) => (KVERN_UNSUPPORTED, reason),
            Outcome::Failed(reason) => (KVERN_DEVICE_ERROR, reason),
        };
        passed += usize::from(status == KVERN_OK);
        failures.extend((status == KVERN_DEVICE_ERROR).then(|| format!("{case}: {reason}")));
        if !report(&case.to_string(), status, &reason) {
            break;
        }
    }

    let name = &device.info().name;
    match (failures.first(), passed) {
        (Some(first), _) => Err(Failure::new(
            KVERN_DEVICE_ERROR,
            format!("{} cases failed on {name}, the first being {first}", failures.len()),
        )),
        (None, 0) => {
            Err(Failure::new(KVERN_UNSUPPORTED, format!("{name} supports none of these cases")))
        }
        (None, _) => Ok(()),
    }
}

#[cfg(not(feature = "conformance"))]
fn run_cases(
    _: &Device,
    _: &str,
    _: impl Fn(&str, KvernStatus, &str) -> bool,
) -> Result<(), Failure> {
    Err(Failure::new(KVERN_UNSUPPORTED, "this build lacks the feature `conformance`".to_owned()))
}
