//! A mixture of experts: its weights, and how a token chooses among them.

use std::sync::Arc;

use crate::{Activation, Error, Matrix, WeightType};

/// A feed-forward block in which each token uses a few of many experts.
///
/// An expert gives `down · gating(gate · x, up · x)`. The block gives the sum of the chosen
/// experts' results under the router's weights, plus that of any shared expert.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Mixture {
    /// Chooses each token's experts.
    pub router: Router,
    /// `[experts][hidden, width]`
    pub gate: MatrixStack,
    /// `[experts][hidden, width]`
    pub up: MatrixStack,
    /// `[experts][width, hidden]`
    pub down: MatrixStack,
    /// How every expert joins its gate and up products, the shared one too.
    pub gating: Gating,
    /// An expert that every token uses.
    pub shared: Option<SharedExpert>,
}

impl Mixture {
    /// The most experts in one block.
    pub const MAX_EXPERTS: usize = 1024;
    /// The most experts that one token chooses. With a shared one, they fill a warp's 32 lanes.
    pub const MAX_USED: usize = 31;

    /// With SiLU gates, and no shared expert. A program checks the shapes as it takes the block.
    pub fn new(router: Router, [gate, up, down]: [MatrixStack; 3]) -> Self {
        Self { router, gate, up, down, gating: Gating::Silu, shared: None }
    }

    /// The number of experts that the router chooses among.
    pub fn experts(&self) -> usize {
        self.router.matrix.rows()
    }

    /// The size of a token's input and result.
    pub fn width(&self) -> usize {
        self.router.matrix.cols()
    }

    /// The hidden size of a routed expert.
    pub fn hidden(&self) -> usize {
        self.gate.rows()
    }

    /// Every weight matrix: the router's, each expert's, and the shared expert's.
    #[doc(hidden)]
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let routed = [&self.gate, &self.up, &self.down].into_iter().flat_map(MatrixStack::matrices);
        let shared = self.shared.iter().flat_map(|shared| {
            [&shared.gate, &shared.up, &shared.down].into_iter().chain(&shared.router)
        });
        [&self.router.matrix].into_iter().chain(routed).chain(shared)
    }

    /// Every bias.
    #[doc(hidden)]
    pub fn biases(&self) -> impl Iterator<Item = &Arc<[f32]>> {
        let stacks = [&self.gate, &self.up, &self.down].map(MatrixStack::bias);
        [self.router.bias.as_ref(), self.router.choice_bias()].into_iter().chain(stacks).flatten()
    }
}

/// One matrix for each expert, all of one type and shape. They may lie anywhere in memory: in a
/// stacked tensor, between those of another stack, or each in a tensor of its own.
#[derive(Debug, Clone)]
pub struct MatrixStack {
    matrices: Arc<[Matrix]>,
    bias: Option<Arc<[f32]>>,
}

impl MatrixStack {
    /// Checks that there are matrices, and that they are alike.
    pub fn new(matrices: impl IntoIterator<Item = Matrix>) -> Result<Self, Error> {
        let matrices: Arc<[Matrix]> = matrices.into_iter().collect();
        let first = matrices.first().ok_or_else(|| Error::Shape("there is no expert".into()))?;
        let form = |matrix: &Matrix| (matrix.ty(), matrix.rows(), matrix.cols());
        if let Some(index) = matrices.iter().position(|matrix| form(matrix) != form(first)) {
            let [found, expected] = [&matrices[index], first]
                .map(|matrix| format!("{} x {} {}", matrix.rows(), matrix.cols(), matrix.ty()));
            return Err(Error::Shape(format!(
                "expert {index} has a {found} matrix, but expert 0 a {expected} one"
            )));
        }
        Ok(Self { matrices, bias: None })
    }

    /// The same, with `[experts, rows]` values to add to the products.
    pub fn with_bias(self, bias: Arc<[f32]>) -> Result<Self, Error> {
        let (experts, rows) = (self.matrices.len(), self.rows());
        if bias.len() != experts * rows {
            return Err(Error::Shape(format!(
                "a bias of {} values follows {experts} matrices of {rows} rows",
                bias.len()
            )));
        }
        Ok(Self { bias: Some(bias), ..self })
    }

    /// By expert. There is at least one.
    #[inline]
    pub fn matrices(&self) -> &[Matrix] {
        &self.matrices
    }

    /// `[experts, rows]`
    #[inline]
    pub fn bias(&self) -> Option<&Arc<[f32]>> {
        self.bias.as_ref()
    }

    /// How the values are stored.
    #[inline]
    pub fn ty(&self) -> WeightType {
        self.matrices[0].ty()
    }

    /// The output features of one expert.
    #[inline]
    pub fn rows(&self) -> usize {
        self.matrices[0].rows()
    }

    /// The input features of one expert.
    #[inline]
    pub fn cols(&self) -> usize {
        self.matrices[0].cols()
    }
}

/// The expert that every token uses. Its hidden size and its types may differ from the others'.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SharedExpert {
    /// `[hidden, width]`
    pub gate: Matrix,
    /// `[hidden, width]`
    pub up: Matrix,
    /// `[width, hidden]`
    pub down: Matrix,
    /// `[1, width]`. The sigmoid of its product is this expert's weight, which is otherwise 1.
    pub router: Option<Matrix>,
}

impl SharedExpert {
    /// With a weight of 1.
    pub fn new([gate, up, down]: [Matrix; 3]) -> Self {
        Self { gate, up, down, router: None }
    }
}

/// How an expert joins one value of its gate product with one of its up product.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Gating {
    /// `silu(gate) · up`
    Silu,
    /// `gelu(gate) · up`
    Gelu,
    /// gpt-oss's `g · sigmoid(1.702·g) · (u + 1)`, where `g` is the gate held under the limit,
    /// and `u` the up value held within it on both sides.
    Clamped {
        /// Finite, and above 0.
        limit: f32,
    },
}

impl Gating {
    /// The factor inside the sigmoid of [`Self::Clamped`].
    #[doc(hidden)]
    pub const CLAMPED_SLOPE: f32 = 1.702;

    /// The hidden value.
    pub fn apply(self, gate: f32, up: f32) -> f32 {
        match self {
            Self::Silu => Activation::Silu.apply(gate) * up,
            Self::Gelu => Activation::Gelu.apply(gate) * up,
            Self::Clamped { limit } => {
                let gate = gate.min(limit);
                let up = up.min(limit).max(-limit);
                gate * Activation::Sigmoid.apply(Self::CLAMPED_SLOPE * gate) * (up + 1.0)
            }
        }
    }
}

/// Gives each expert a logit, `matrix · x + bias`, and chooses by those.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Router {
    /// `[experts, width]`
    pub matrix: Matrix,
    /// `[experts]`
    pub bias: Option<Arc<[f32]>>,
    /// How many experts each token chooses.
    pub used: usize,
    /// How logits become choices and weights.
    pub rule: RoutingRule,
    /// `[experts]`, all finite: a factor on the weight that the rule gives each expert.
    pub expert_scales: Option<Arc<[f32]>>,
}

/// How a router's logits become choices and weights.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum RoutingRule {
    /// The highest logits are chosen, and the weights are a softmax over those.
    Softmax,
    /// Each expert's score is the sigmoid of its logit. The weights are the chosen scores, made to
    /// add up to `scale`.
    Sigmoid {
        /// `[experts]`: added to the scores for choosing, but not for the weights.
        choice_bias: Option<Arc<[f32]>>,
        /// The sum of a token's weights.
        scale: f32,
    },
}

impl Router {
    /// The least that a sum of sigmoid scores is taken to be, so that zeros can be divided by it.
    #[doc(hidden)]
    pub const LEAST_SUM: f32 = 1e-20;

    /// With no bias, and [`RoutingRule::Softmax`].
    pub fn new(matrix: Matrix, used: usize) -> Self {
        Self { matrix, bias: None, used, rule: RoutingRule::Softmax, expert_scales: None }
    }

    /// That of [`RoutingRule::Sigmoid`], if there is one.
    #[doc(hidden)]
    pub fn choice_bias(&self) -> Option<&Arc<[f32]>> {
        match &self.rule {
            RoutingRule::Softmax => None,
            RoutingRule::Sigmoid { choice_bias, .. } => choice_bias.as_ref(),
        }
    }

    /// Fills `chosen` with one token's experts and their weights, the best first. It takes a logit
    /// for each expert, which has its bias already, and `chosen` may not be the longer.
    ///
    /// Of equals, the earlier expert is chosen. NaN counts as the lowest finite number, and an
    /// infinity as the nearest. So any logits give distinct experts, and finite weights.
    #[doc(hidden)]
    pub fn choose(&self, logits: &[f32], chosen: &mut [(usize, f32)]) {
        let finite = |x: f32| if x.is_nan() { f32::MIN } else { x.clamp(f32::MIN, f32::MAX) };
        let score = |expert: usize| match self.rule {
            RoutingRule::Softmax => finite(logits[expert]),
            RoutingRule::Sigmoid { .. } => Activation::Sigmoid.apply(finite(logits[expert])),
        };
        let choice_bias = self.choice_bias();

        // An insertion sort of the best so far, each beside what it was chosen by.
        chosen.fill((0, f32::NEG_INFINITY));
        for expert in 0..logits.len() {
            let merit = finite(score(expert) + choice_bias.map_or(0.0, |bias| bias[expert]));
            if chosen.last().is_some_and(|&(_, worst)| merit > worst) {
                let place = chosen.partition_point(|&(_, other)| other >= merit);
                chosen[place..].rotate_right(1);
                chosen[place] = (expert, merit);
            }
        }

        let highest = chosen.first().map_or(0.0, |&(_, merit)| merit);
        for (expert, weight) in chosen.iter_mut() {
            *weight = match self.rule {
                RoutingRule::Softmax => (score(*expert) - highest).exp(),
                RoutingRule::Sigmoid { .. } => score(*expert),
            };
        }
        let sum = chosen.iter().map(|(_, weight)| weight).sum::<f32>().max(Self::LEAST_SUM);
        let scale = match self.rule {
            RoutingRule::Softmax => 1.0,
            RoutingRule::Sigmoid { scale, .. } => scale,
        };
        for (expert, weight) in chosen {
            let own_scale = self.expert_scales.as_ref().map_or(1.0, |scales| scales[*expert]);
            *weight = *weight / sum * scale * own_scale;
        }
    }
}
