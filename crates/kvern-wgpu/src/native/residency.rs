//! Keeps a model's weights wired. macOS otherwise lets go of them after an idle second, and the next
//! reply waits while it takes them back.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_metal::{MTLDevice, MTLResidencySet, MTLResidencySetDescriptor};
use wgpu::hal::api::Metal;

/// The system forgets a request too, so it is repeated this often.
const PERIOD: Duration = Duration::from_millis(500);
/// After so long without a step, the memory is left to other programs.
const PATIENCE: Duration = Duration::from_secs(180);

/// Dropping it ends its thread, which lets go of the buffers.
pub(crate) struct Residency(mpsc::SyncSender<()>);

struct Set(Retained<ProtocolObject<dyn MTLResidencySet>>);

// SAFETY: a set may be used from any thread, one at a time, and only one ever holds this.
unsafe impl Send for Set {}

impl Residency {
    /// `None` before macOS 15, and on GPUs that have no such sets.
    pub fn of<'a>(
        device: &wgpu::Device,
        buffers: impl Iterator<Item = &'a wgpu::Buffer>,
    ) -> Option<Self> {
        if !objc2::available!(macos = 15.0) {
            return None;
        }
        // SAFETY: the handle is used to make a set, and is never destroyed here.
        let native = unsafe { device.as_hal::<Metal>() }?;
        let descriptor = MTLResidencySetDescriptor::new();
        let set = native.raw_device().newResidencySetWithDescriptor_error(&descriptor).ok()?;
        for buffer in buffers {
            // SAFETY: the set takes a reference of its own, and nothing is destroyed here.
            let native = unsafe { buffer.as_hal::<Metal>() }?;
            set.addAllocation(ProtocolObject::from_ref(native.raw_handle()));
        }
        set.commit();
        let (set, (sender, uses)) = (Set(set), mpsc::sync_channel(1));
        let thread = std::thread::Builder::new().name("kvern-residency".into());
        thread.spawn(move || set.keep(&uses)).ok().map(|_| Self(sender))
    }

    pub fn note_use(&self) {
        // A full channel has the news already.
        let _ = self.0.try_send(());
    }
}

impl Set {
    fn keep(self, uses: &mpsc::Receiver<()>) {
        while uses.recv().is_ok() {
            let mut last_use = Instant::now();
            while last_use.elapsed() < PATIENCE {
                autoreleasepool(|_| self.0.requestResidency());
                match uses.recv_timeout(PERIOD) {
                    Ok(()) => last_use = Instant::now(),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => break,
                }
            }
            autoreleasepool(|_| self.0.endResidency());
        }
    }
}
