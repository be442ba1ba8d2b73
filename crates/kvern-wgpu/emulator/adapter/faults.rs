//! What a test can make go wrong. Each setting holds for the thread that makes it.

use std::cell::{Cell, RefCell};
use std::ops::Range;

thread_local! {
    static COMMITTED: Cell<u64> = const { Cell::new(0) };
    static LOST: RefCell<Range<u64>> = const { RefCell::new(0..0) };
    static PLANTED: RefCell<Option<[String; 2]>> = const { RefCell::new(None) };
    static DRIVER: RefCell<Option<String>> = const { RefCell::new(None) };
    static WORKING_SET: Cell<u64> = const { Cell::new(5 << 30) };
}

/// How many command buffers have been committed.
pub fn command_buffers() -> u64 {
    COMMITTED.get()
}

/// Makes some of the coming command buffers fail, counted from the next.
pub fn lose_command_buffers(coming: Range<u64>) {
    let now = command_buffers();
    LOST.set(now + coming.start..now.saturating_add(coming.end));
}

/// Replaces a text in the source of each kernel, on devices that are opened from now on.
pub fn plant_fault(right: &str, wrong: &str) {
    PLANTED.set(Some([right.to_owned(), wrong.to_owned()]));
}

/// The `recommendedMaxWorkingSetSize` of adapters that are opened from now on.
pub fn set_working_set(bytes: u64) {
    WORKING_SET.set(bytes);
}

/// Makes the adapter call itself an integrated GPU with this driver, and so one that is not trusted.
pub fn pose_as_hardware(driver: &str) {
    DRIVER.set(Some(driver.to_owned()));
}

pub(super) fn driver() -> Option<String> {
    DRIVER.with_borrow(Clone::clone)
}

pub(super) fn working_set() -> u64 {
    WORKING_SET.get()
}

/// How many of the next command buffer's commands run. One that fails stops before its first, or
/// half way, in turn.
pub(super) fn commit(commands: usize) -> usize {
    let index = COMMITTED.replace(COMMITTED.get() + 1);
    match LOST.with_borrow(|lost| lost.contains(&index)) {
        true => index as usize % 2 * commands / 2,
        false => commands,
    }
}

pub(super) fn planted() -> Option<[String; 2]> {
    PLANTED.with_borrow(Clone::clone)
}
