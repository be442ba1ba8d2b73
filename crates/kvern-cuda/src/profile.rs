//! Each kernel's time, for `KVERN_GPU_PROFILE=1`.

use std::collections::BTreeMap;
use std::time::Duration;

use kvern_ops::Result;

use crate::driver::Stream;
use crate::kernel::Launch;

/// Prints its table when it is dropped.
#[derive(Debug, Default)]
pub(crate) struct Profile {
    /// By module, grid and shared memory, which between them tell a model's launches apart.
    times: BTreeMap<(&'static str, [usize; 3], usize), Vec<Duration>>,
}

impl Profile {
    pub fn from_environment() -> Option<Self> {
        crate::is_set("KVERN_GPU_PROFILE").then(Self::default)
    }

    /// Times each launch alone. `queue` is given its index.
    pub fn time(
        &mut self,
        stream: &Stream,
        launches: &[Launch],
        queue: impl Fn(usize) -> Result<()>,
    ) -> Result<()> {
        let mut marks = vec![stream.mark()?];
        for index in 0..launches.len() {
            queue(index)?;
            marks.push(stream.mark()?);
        }
        stream.finish()?;
        for (launch, marks) in launches.iter().zip(marks.windows(2)) {
            let kind = (launch.kernel.module, launch.grid, launch.shared_bytes);
            self.times.entry(kind).or_default().push(marks[1].since(&marks[0])?);
        }
        Ok(())
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        let all: Duration = self.times.values().flatten().sum();
        for ((module, grid, _), times) in &mut self.times {
            times.sort();
            let median = times[times.len() / 2].as_secs_f64() * 1e6;
            let share = 100.0 * times.iter().sum::<Duration>().div_duration_f64(all);
            let (grid, count) = (format!("{grid:?}"), times.len());
            eprintln!("{module:<12} {grid:<16} {count:>7} x {median:>9.1} µs {share:>5.1}%");
        }
    }
}
