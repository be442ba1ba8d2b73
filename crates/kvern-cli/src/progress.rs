//! Showing on a terminal that a long load or prompt is under way. Elsewhere nothing is drawn.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use kvern::Progress;

const TICK: Duration = Duration::from_millis(250);

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is ours")
}

/// Shows the seconds that some work has taken.
pub fn while_loading<T>(work: impl FnOnce() -> T) -> T {
    let spinner = ProgressBar::new_spinner().with_style(style("{spinner} loading, {elapsed}"));
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(TICK);
    }
    let result = work();
    spinner.finish_and_clear();
    result
}

/// A bar for a prompt that takes more than one step.
#[derive(Default)]
pub struct PromptBar(Option<ProgressBar>);

impl PromptBar {
    pub fn show(&mut self, progress: Progress) {
        let Progress { prompt_tokens, reused_tokens, done_tokens, .. } = progress;
        if done_tokens == prompt_tokens || done_tokens == reused_tokens {
            return self.clear();
        }
        let bar = self.0.get_or_insert_with(|| {
            ProgressBar::new(prompt_tokens as u64)
                .with_style(style("prompt {wide_bar} {pos} of {len} tokens, {eta} left"))
                .with_position(done_tokens as u64)
        });
        bar.set_position(done_tokens as u64);
    }

    pub fn clear(&mut self) {
        self.0.take().iter().for_each(ProgressBar::finish_and_clear);
    }
}
