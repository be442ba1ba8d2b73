//! Devices, their kernels' tests, and the row codecs.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;

use kvern::{CacheType, Device};
use kvern_ffi::*;

use crate::support::*;

#[test]
fn the_devices_are_the_librarys_and_each_cpu_opens_by_its_name() {
    type Listed = Vec<(String, KvernDeviceKind)>;
    unsafe extern "C" fn keep(listed: *mut c_void, info: *const KvernDeviceInfo) -> i32 {
        unsafe { (*listed.cast::<Listed>()).push((string((*info).name), (*info).kind)) };
        0
    }
    let mut listed = Listed::new();
    ok(unsafe { kvern_list_devices(Some(keep), (&raw mut listed).cast()) });
    let expected = Device::list().unwrap();
    assert!(listed.iter().map(|(name, _)| name).eq(expected.iter().map(|info| &info.name)));

    listed.retain(|(_, kind)| *kind == KVERN_KIND_CPU);
    assert_eq!(listed[0].0, "CPU");
    for (name, _) in listed {
        let (mut device, mut info) = (null_mut(), blank());
        ok(unsafe { kvern_device_open(c_path(&name).as_ptr(), 0, &mut device) });
        ok(unsafe { kvern_device_info(device, &mut info) });
        assert_eq!((string(info.name), info.shares_host_memory), (name, 1));
        ok(unsafe { kvern_device_free(device) });
    }
}

fn ops_test(filter: &CStr, most: usize) -> (KvernStatus, Vec<String>) {
    type Run = (usize, Vec<String>);
    unsafe extern "C" fn keep(
        run: *mut c_void,
        name: *const c_char,
        status: KvernStatus,
        reason: *const c_char,
    ) -> i32 {
        let (most, lines) = unsafe { &mut *run.cast::<Run>() };
        lines.push(format!("{} {status}{}", string(name), string(reason)));
        (lines.len() == *most).into()
    }
    let mut run: Run = (most, Vec::new());
    (unsafe { kvern_ops_test(cpu().0, filter.as_ptr(), Some(keep), (&raw mut run).cast()) }, run.1)
}

#[test]
fn ops_test_reports_the_chosen_cases_until_it_is_stopped() {
    let (status, lines) = ops_test(c"embed(type=Q8_0", 100);
    ok(status);
    assert_eq!(lines, ["embed(type=Q8_0) 0", "embed(type=Q8_0,scale=50.6) 0"]);

    let (status, lines) = ops_test(c"", 3);
    assert_eq!((status, lines.len()), (KVERN_OK, 3));
    fails(ops_test(c"teleport", 100).0, KVERN_INVALID_ARGUMENT, "teleport");
}

#[test]
fn rows_are_coded_as_the_library_codes_them() {
    let values: Vec<_> = (0..300).map(|index| (index as f32).sin()).collect();
    for &ty in CacheType::ALL {
        let (name, mut size) = (CString::new(ty.name()).unwrap(), 0);
        let name = name.as_ptr();
        let status = unsafe { kvern_row_bytes(name, 300, &mut size) };
        if ty.is_sealed() {
            fails(status, KVERN_UNSUPPORTED, "whole pages");
            continue;
        }
        let (mut bytes, mut expected) = (vec![0; size], vec![0; size]);
        ok(unsafe { kvern_encode_row(name, values.as_ptr(), 300, bytes.as_mut_ptr(), size) });
        ty.encode_row(&values, &mut expected).unwrap();
        assert_eq!(bytes, expected, "{ty}");

        for flags in [0, KVERN_DECODE_QJL] {
            let (mut row, mut expected) = ([0.0; 300], [0.0; 300]);
            let decode = |size, row| unsafe {
                kvern_decode_row(name, bytes.as_ptr(), size, flags, row, 300)
            };
            fails(decode(size - 1, row.as_mut_ptr()), KVERN_INVALID_ARGUMENT, "300 values");
            ok(decode(size, row.as_mut_ptr()));
            ty.decode_row(&bytes, &mut expected, flags != 0).unwrap();
            assert_eq!(row, expected, "{ty}");
        }
    }
}
