//! The time that each kernel takes on a GPU, for `KVERN_GPU_PROFILE=1`.

use std::collections::BTreeMap;
use std::time::Duration;

/// Prints its table, costliest first, when it is dropped.
#[derive(Debug)]
pub struct KernelTimes(BTreeMap<String, Vec<Duration>>);

impl KernelTimes {
    /// `None` unless the user asked for a profile.
    pub fn from_environment() -> Option<Self> {
        super::is_set("KVERN_GPU_PROFILE").then(|| Self(BTreeMap::new()))
    }

    /// Counts one launch, among the others of the same description.
    pub fn add(&mut self, kernel: String, time: Duration) {
        self.0.entry(kernel).or_default().push(time);
    }
}

impl Drop for KernelTimes {
    fn drop(&mut self) {
        if self.0.is_empty() {
            return;
        }
        let mut rows = Vec::new();
        for (kernel, times) in &mut self.0 {
            // Medians keep warming up out of the picture.
            times.sort();
            let median = times[times.len() / 2].as_secs_f64() * 1e6;
            rows.push((median * times.len() as f64, times.len(), median, kernel));
        }
        rows.sort_by(|a, b| b.0.total_cmp(&a.0));
        let total: f64 = rows.iter().map(|row| row.0).sum();
        eprintln!("share    calls  median µs  kernel and grid");
        for (time, calls, median, kernel) in rows {
            eprintln!("{:4.1}% {calls:8} {median:10.1}  {kernel}", 100.0 * time / total);
        }
    }
}
