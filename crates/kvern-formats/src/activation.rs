//! The functions that ops apply to single values.

/// A function of one value. Each gives a finite result for every finite one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x`
    Identity,
    /// `x · sigmoid(x)`
    Silu,
    /// GELU's tanh form: `x · sigmoid(sqrt(8 / π) · (x + 0.044715·x³))`
    Gelu,
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// `tanh(x)`
    Tanh,
    /// `exp(-exp(x))`
    Decay,
    /// `1 - x`
    Complement,
}

impl Activation {
    /// Every activation.
    pub const ALL: &[Self] = &[
        Self::Identity,
        Self::Silu,
        Self::Gelu,
        Self::Sigmoid,
        Self::Tanh,
        Self::Decay,
        Self::Complement,
    ];

    /// The factors on `x` and on `x³` inside the sigmoid of [`Self::Gelu`].
    #[doc(hidden)]
    pub const GELU_FACTORS: [f32; 2] = [1.595_769_2, 1.595_769_2 * 0.044_715];

    /// The function's value.
    pub fn apply(self, x: f32) -> f32 {
        let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
        let [linear, cubic] = Self::GELU_FACTORS;
        match self {
            Self::Identity => x,
            Self::Silu => x * sigmoid(x),
            Self::Gelu => x * sigmoid(x * (linear + cubic * x * x)),
            Self::Sigmoid => sigmoid(x),
            Self::Tanh => x.tanh(),
            Self::Decay => (-x.exp()).exp(),
            Self::Complement => 1.0 - x,
        }
    }
}
