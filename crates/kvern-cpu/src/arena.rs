//! Working memory that is sized when a program loads, and cut up afresh by each kernel.

use std::marker::PhantomData;

use bytemuck::Pod;

const LINE: usize = 64;

/// Bytes of working memory.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Needs {
    /// What the threads of an op share.
    pub shared: usize,
    pub each_thread: usize,
}

impl Needs {
    /// Enough for either.
    pub fn max(self, other: Self) -> Self {
        Self {
            shared: self.shared.max(other.shared),
            each_thread: self.each_thread.max(other.each_thread),
        }
    }

    pub fn bytes(self, threads: usize) -> u64 {
        (self.shared + threads * self.each_thread) as u64
    }
}

/// Hands out aligned slices of one buffer. They hold whatever the last kernel left there.
pub struct Arena<'a> {
    /// `None` while measuring.
    free: Option<&'a mut [u8]>,
    taken: usize,
}

impl<'a> Arena<'a> {
    /// `bytes` must start on a cache line.
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { free: Some(bytes), taken: 0 }
    }

    /// The bytes that `carve` takes. It gets empty slices, so it must do nothing but take.
    pub fn measure<T>(carve: impl FnOnce(&mut Self) -> T) -> usize {
        let mut arena = Self { free: None, taken: 0 };
        carve(&mut arena);
        arena.taken
    }

    #[inline]
    pub fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let bytes = count * size_of::<T>();
        self.taken += bytes.next_multiple_of(LINE);
        let Some(free) = self.free.take() else { return &mut [] };
        let (taken, rest) = free.split_at_mut(bytes.next_multiple_of(LINE));
        self.free = Some(rest);
        bytemuck::cast_slice_mut(&mut taken[..bytes])
    }
}

/// A slice that several threads write to, each in parts that no other touches.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is through `part` and `view`, whose callers keep writers apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// `len` elements from `start`. Panics when they lie outside the slice.
    ///
    /// # Safety
    ///
    /// No other part that overlaps this one may be in use while it is.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the borrowed slice, and the caller rules out aliasing.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// As [`Self::part`], for reading, which any number of threads may do at once.
    ///
    /// # Safety
    ///
    /// No part that overlaps this view may be in use while it is.
    #[inline(always)]
    pub unsafe fn view(&self, start: usize, len: usize) -> &[T]
    where
        T: Sync,
    {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the borrowed slice, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }
}
