//! How likely a kind of guess is to be right, from the latest ones.

/// How many guesses the assumption counts for.
const PRIOR_WEIGHT: f32 = 3.0;
/// What is left of the earlier guesses after each new one, and after a token with none.
const KEPT_BY_GUESS: f32 = 0.97;
const KEPT_BY_TOKEN: f32 = 0.995;

#[derive(Debug, Clone, Copy)]
pub(super) struct Chance {
    prior: f32,
    right: f32,
    all: f32,
}

impl Chance {
    pub fn new(prior: f32) -> Self {
        Self { prior, right: 0.0, all: 0.0 }
    }

    pub fn get(&self) -> f32 {
        (self.right + PRIOR_WEIGHT * self.prior) / (self.all + PRIOR_WEIGHT)
    }

    pub fn record(&mut self, is_right: bool) {
        self.right = KEPT_BY_GUESS * self.right + f32::from(is_right);
        self.all = KEPT_BY_GUESS * self.all + 1.0;
    }

    /// Moves a little towards the assumption.
    pub fn fade(&mut self) {
        self.right *= KEPT_BY_TOKEN;
        self.all *= KEPT_BY_TOKEN;
    }
}
