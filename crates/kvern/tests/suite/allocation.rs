//! Decoding a token allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use kvern::{Device, DeviceChoice, Model, Sampler, SamplerOptions, SessionOptions};

use crate::support::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn decoding_and_sampling_allocate_nothing_inside_a_page() {
    for model in [
        tiny_model(),
        Family::new("gemma3").model(),
        Family::new("qwen35").model(),
        Family::new("rwkv6qwen2").model(),
    ] {
        assert_eq!(allocations_in_a_page(&model), 0, "{}", model.architecture);
    }
}

fn allocations_in_a_page(model: &Model) -> usize {
    // With one thread, all of the work is on the thread that counts.
    let device = Device::open(&DeviceChoice::Cpu, Some(1)).unwrap();
    let (mut session, sequence) = start(model, &device, &SessionOptions::default());
    let mut options = SamplerOptions::default();
    options.repeat_penalty = 1.1;
    let mut sampler = Sampler::new(options).unwrap();
    session.feed(sequence, &Family::new("rwkv6qwen2").tokens[..256]).unwrap();
    let mut decode = || {
        let logits = session.logits().next().unwrap();
        let token = sampler.sample(logits, session.tokens(sequence).unwrap()).unwrap();
        session.feed(sequence, &[token]).unwrap();
    };
    decode();

    let before = ALLOCATIONS.get();
    (257..384).for_each(|_| decode());
    ALLOCATIONS.get() - before
}
