//! A queue of work for the card, and recordings of it.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys;
use kvern_ops::Result;

use super::{Allocation, Context, Pinned, Rows};
use crate::kernel::ReadyLaunch;

/// Work runs in the order in which it is queued. Dropping a stream waits for it.
#[derive(Debug)]
pub(crate) struct Stream {
    context: Arc<Context>,
    handle: sys::CUstream,
}

// SAFETY: any thread may use a stream.
unsafe impl Send for Stream {}
// SAFETY: so may several at once.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle.
        let handle = unsafe {
            context.fetch("to make a stream", |handle| sys::cuStreamCreate(handle, flags))?
        };
        Ok(Self { context: Arc::clone(context), handle })
    }

    /// Waits for all queued work, and reports any failure of it.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream exists.
        self.context
            .call("while it ran a step", || unsafe { sys::cuStreamSynchronize(self.handle) })
    }

    /// Fills an allocation with zeros from `offset` to its end.
    pub fn clear(&self, memory: &Allocation, offset: usize) -> Result<()> {
        let len = memory.bytes() - offset;
        // SAFETY: the range lies inside the allocation.
        self.context.call("to clear memory", || unsafe {
            sys::cuMemsetD8Async(memory.range(offset, len), 0, len, self.handle)
        })
    }

    /// Copies all of `from` to the start of `to`.
    pub fn copy(&self, from: &Allocation, to: &Allocation) -> Result<()> {
        // SAFETY: both ranges lie inside their allocations.
        self.context.call("to copy memory", || unsafe {
            sys::cuMemcpyDtoDAsync_v2(
                to.range(0, from.bytes()),
                from.address(),
                from.bytes(),
                self.handle,
            )
        })
    }

    pub fn upload(&self, bytes: &[u8], to: &Allocation, offset: usize) -> Result<()> {
        // SAFETY: the range lies inside the allocation. The source is ordinary pageable memory,
        // which the driver has read by the time it returns.
        self.context.call("to upload", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(
                to.range(offset, bytes.len()),
                bytes.as_ptr().cast(),
                bytes.len(),
                self.handle,
            )
        })
    }

    /// Queues a copy of some bytes of pinned memory.
    ///
    /// # Safety
    ///
    /// They must stay as they are until it has finished.
    pub unsafe fn upload_pinned(
        &self,
        from: &Pinned,
        bytes: Range<usize>,
        to: &Allocation,
        offset: usize,
    ) -> Result<()> {
        let (source, target) = (from.range(&bytes), to.range(offset, bytes.len()));
        // SAFETY: both ranges lie inside their memory, and the rest is the caller's promise.
        self.context.call("to upload", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(target, source.cast(), bytes.len(), self.handle)
        })
    }

    /// The same in the other direction.
    ///
    /// # Safety
    ///
    /// Nothing may use those bytes until it has finished.
    pub unsafe fn download_pinned(
        &self,
        to: &Pinned,
        bytes: Range<usize>,
        from: &Allocation,
        offset: usize,
    ) -> Result<()> {
        let (source, target) = (from.range(offset, bytes.len()), to.range(&bytes));
        // SAFETY: as above.
        self.context.call("to download", || unsafe {
            sys::cuMemcpyDtoHAsync_v2(target.cast(), source, bytes.len(), self.handle)
        })
    }

    /// Waits for all queued work, and fetches bytes by way of `staging`.
    pub fn download(
        &self,
        from: &Allocation,
        offset: usize,
        staging: &mut Pinned,
        bytes: &mut [u8],
    ) -> Result<()> {
        for (index, piece) in bytes.chunks_mut(Pinned::BYTES).enumerate() {
            let source = from.range(offset + index * Pinned::BYTES, piece.len());
            // SAFETY: the piece fits both the allocation and the staging memory, which is ours
            // alone, and is read only once the copy has finished.
            unsafe {
                self.context.call("while it ran a step", || {
                    sys::cuMemcpyDtoHAsync_v2(
                        staging.start.cast(),
                        source,
                        piece.len(),
                        self.handle,
                    )
                })?;
                self.finish()?;
                piece.copy_from_slice(std::slice::from_raw_parts(staging.start, piece.len()));
            }
        }
        Ok(())
    }

    /// Replaces rows by `bytes`, which has them end to end.
    pub fn upload_rows(&self, bytes: &[u8], to: &Rows) -> Result<()> {
        assert_eq!(bytes.len(), to.bytes());
        let copy = sys::CUDA_MEMCPY2D {
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: bytes.as_ptr().cast(),
            srcPitch: to.len,
            ..to.onto_themselves()
        };
        // SAFETY: the rows lie inside their allocation, and the source is as long as they are. It
        // is ordinary pageable memory, which the driver has read by the time it returns.
        self.context.call("to upload", || unsafe { sys::cuMemcpy2DAsync_v2(&copy, self.handle) })
    }

    /// Waits for all queued work, and fetches sets of rows end to end. They must fit `staging`.
    pub fn download_rows(
        &self,
        from: &[Rows],
        staging: &mut Pinned,
        bytes: &mut [u8],
    ) -> Result<()> {
        assert!(bytes.len() <= Pinned::BYTES);
        assert_eq!(bytes.len(), from.iter().map(Rows::bytes).sum::<usize>());
        let mut offset = 0;
        let queued = from.iter().try_for_each(|rows| {
            let copy = sys::CUDA_MEMCPY2D {
                dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
                dstHost: staging.start.wrapping_add(offset).cast(),
                dstPitch: rows.len,
                ..rows.onto_themselves()
            };
            offset += rows.bytes();
            // SAFETY: the rows lie inside their allocation, and all of them fit the staging memory.
            self.context
                .call("to download", || unsafe { sys::cuMemcpy2DAsync_v2(&copy, self.handle) })
        });
        queued.and(self.finish())?;
        // SAFETY: the staging memory is ours alone, and the copies to it have finished.
        bytes.copy_from_slice(unsafe { std::slice::from_raw_parts(staging.start, bytes.len()) });
        Ok(())
    }

    /// Queues a kernel. With `overlaps`, it may start while the kernel before it runs.
    ///
    /// # Safety
    ///
    /// All memory that the launch names must be as large as the kernel takes it to be, until the
    /// kernel has finished.
    pub unsafe fn launch(&self, launch: &ReadyLaunch, overlaps: bool) -> Result<()> {
        // SAFETY: zeros are a valid attribute: the one that means nothing.
        let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        attribute.id =
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.handle,
            attrs: &mut attribute,
            numAttrs: u32::from(overlaps && self.context.card.traits.overlaps_kernels),
        };
        // Parameters that come as one buffer have their size checked against the kernel's.
        let mut size = launch.parameters.len();
        let mut extra: [*mut c_void; 5] = [
            without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize),
            launch.parameters.as_ptr().cast_mut().cast(),
            without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize),
            (&raw mut size).cast(),
            null_mut(),
        ];
        // SAFETY: the driver copies the configuration and the parameters; the rest is the caller's.
        self.context.call("to launch a kernel", || unsafe {
            sys::cuLaunchKernelEx(&config, launch.module.function, null_mut(), extra.as_mut_ptr())
        })
    }

    /// Records what `queue` launches, instead of running it.
    pub fn record(&self, queue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        const DOING: &str = "to record a graph";
        let context = &self.context;
        // Other threads may go on using CUDA, and may allocate.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the capture is ended whatever `queue` returns, and the recording is freed once
        // its runnable form has been made.
        unsafe {
            context.call(DOING, || sys::cuStreamBeginCapture_v2(self.handle, mode))?;
            let queued = queue();
            let recording =
                context.fetch(DOING, |graph| sys::cuStreamEndCapture(self.handle, graph));
            let handle = queued.and(recording.clone()).and_then(|recording| {
                context.fetch(DOING, |graph| sys::cuGraphInstantiateWithFlags(graph, recording, 0))
            });
            if let Ok(recording) = recording {
                context.release(|| sys::cuGraphDestroy(recording));
            }
            Ok(Graph { context: Arc::clone(context), handle: handle? })
        }
    }

    /// Queues a recording.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`], for each launch in it.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context
            .call("to launch a step", || unsafe { sys::cuGraphLaunch(graph.handle, self.handle) })
    }

    /// Notes the time at which the work queued so far ends.
    pub fn mark(&self) -> Result<Event> {
        let event = Event::with_flags(&self.context, sys::CUevent_flags::CU_EVENT_DEFAULT)?;
        self.signal(&event).map(|()| event)
    }

    /// Makes an event stand for the end of the work queued so far.
    pub fn signal(&self, event: &Event) -> Result<()> {
        // SAFETY: both exist.
        self.context
            .call("to queue an event", || unsafe { sys::cuEventRecord(event.handle, self.handle) })
    }

    /// Holds later work back until what an event stands for now has ended.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both exist.
        self.context.call("to queue a wait", || unsafe {
            sys::cuStreamWaitEvent(self.handle, event.handle, 0)
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.finish();
        // SAFETY: the stream is destroyed once.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.handle) });
    }
}

/// Launches that are queued with one call.
#[derive(Debug)]
pub(crate) struct Graph {
    context: Arc<Context>,
    handle: sys::CUgraphExec,
}

// SAFETY: any one thread at a time may use a graph.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver keeps a graph that is in flight until it has finished.
        self.context.release(|| unsafe { sys::cuGraphExecDestroy(self.handle) });
    }
}

#[derive(Debug)]
pub(crate) struct Event {
    context: Arc<Context>,
    handle: sys::CUevent,
}

// SAFETY: any thread may use an event.
unsafe impl Send for Event {}

impl Event {
    /// One that keeps no time. Until it is first signalled, nothing waits for it.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn with_flags(context: &Arc<Context>, flags: sys::CUevent_flags) -> Result<Self> {
        // SAFETY: it writes one handle.
        let handle = unsafe {
            context.fetch("to make an event", |event| sys::cuEventCreate(event, flags as u32))?
        };
        Ok(Self { context: Arc::clone(context), handle })
    }

    /// Waits on the host.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event exists.
        self.context.call("while it ran a step", || unsafe { sys::cuEventSynchronize(self.handle) })
    }

    /// The stream must have passed both events.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        // SAFETY: it writes one number.
        let milliseconds: f32 = unsafe {
            self.context.fetch("to take a time", |time| {
                sys::cuEventElapsedTime(time, earlier.handle, self.handle)
            })?
        };
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is destroyed once.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.handle) });
    }
}
