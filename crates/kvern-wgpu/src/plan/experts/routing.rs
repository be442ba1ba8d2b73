//! From the stream to each token's routes: the router's product, and the choice among its logits.

use kvern_formats::{Activation, Mixture, Router, RoutingRule};
use kvern_ops::{Error, Result};

use super::Block;
use crate::plan::method::Recipe;
use crate::plan::operand::Operand;
use crate::plan::prepare::Input;
use crate::plan::product::{Ending, Multiply};
use crate::plan::{Launches, Planner, Scratch, named};
use crate::shader::{Shader, wgsl};

/// The threads that share one logit of a few tokens.
const LOGIT_THREADS: usize = 64;
/// The threads that choose for one token. Each loads at most four logits, and writes one route.
const CHOOSING_THREADS: usize = 256;

pub(super) struct Routing {
    products: Vec<Multiply>,
    choose: usize,
}

impl Routing {
    pub fn launch(&self, tokens: usize, launches: &mut Launches) {
        self.products.iter().for_each(|product| product.launch(tokens, launches));
        launches.push(self.choose, [tokens, 1, 1], &[]);
    }
}

/// The router's product for a few tokens. It reads the stream itself, which spares a dispatch.
pub(super) fn logit_recipe(input: &Input) -> Recipe {
    Recipe {
        label: "router",
        shader: input.shader(Shader::new().with_threads(LOGIT_THREADS)),
        files: vec![wgsl!("experts/router")],
        is_matvec: false,
        rows: 1,
        tokens: 1,
        spare_bytes: 0,
    }
}

impl Planner<'_, '_> {
    /// For up to `tokens` tokens, whose logits come from a kernel that `recipe` makes.
    pub(super) fn routing(
        &mut self,
        block: &Block,
        input: &Input,
        tokens: usize,
        recipe: impl Fn() -> Recipe,
    ) -> Result<Routing> {
        let mixture = &*block.op.mixture;
        let router = &mixture.router;
        let experts = mixture.experts();
        // The shared expert's router is one more row of the product.
        let shared = mixture.shared.as_ref().and_then(|shared| shared.router.as_ref());
        let matrix_rows = experts + usize::from(shared.is_some());
        let logits = self.scratch(Scratch::Partials, 4 * tokens * matrix_rows)?;
        let mut operands = self.operands(&router.matrix, logits.clone())?;
        if let Some(matrix) = shared {
            let last = self.operands(matrix, logits.clone())?.into_iter();
            operands.extend(last.map(|operand| Operand { first_row: experts, ..operand }));
        }
        operands.iter_mut().for_each(|operand| operand.matrix_rows = matrix_rows);
        let products = (operands.chunks(2))
            .map(|operands| self.multiply(input, recipe(), operands, Ending::PLAIN))
            .collect::<Result<_>>()?;

        let (is_sigmoid, weight_sum) = match router.rule {
            RoutingRule::Softmax => (false, 1.0),
            RoutingRule::Sigmoid { scale, .. } => (true, scale),
            _ => return Err(Error::Unsupported("there is no kernel for this router".into())),
        };
        let shader = (block.shader(Shader::new()).activation(Activation::Sigmoid)?)
            .with_threads(experts.next_multiple_of(64).min(CHOOSING_THREADS))
            .count("EXPERTS", experts)
            .count("LOGITS", matrix_rows)
            .count("USED", router.used)
            .constant("HAS_LOGIT_BIAS", router.bias.is_some())
            .constant("HAS_CHOICE_BIAS", router.choice_bias().is_some())
            .constant("HAS_EXPERT_SCALES", router.expert_scales.is_some())
            .constant("IS_SIGMOID", is_sigmoid)
            .float("WEIGHT_SUM", weight_sum)
            .float("LEAST_SUM", Router::LEAST_SUM)
            .file(wgsl!("experts/choose"));
        let mut bindings = block.bindings.clone();
        bindings.extend(named([
            ("logits", logits),
            ("expert_scales", self.optional(router.expert_scales.as_ref())),
            ("logit_biases", self.optional(router.bias.as_ref())),
            ("choice_biases", self.optional(router.choice_bias())),
        ]));
        let choose = self.dispatch(format!("choose experts {experts}"), shader, bindings);
        Ok(Routing { products, choose })
    }
}

const _: () = assert!(Mixture::MAX_EXPERTS <= 4 * CHOOSING_THREADS && Mixture::MAX_USED < 64);
