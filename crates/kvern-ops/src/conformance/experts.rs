//! Cases for a mixture of experts.

use std::sync::Arc;

use kvern_formats::{
    Gating, Matrix, MatrixStack, Mixture, Norm, Router, RoutingRule, SharedExpert, WeightType,
};

use super::check::{Loaded, expect_close, plain_batch};
use super::matmul::{DENSE_ERROR, QUANTISED_ERROR};
use super::{Case, Check};
use crate::random::Random;
use crate::reference::{normalise, router_logits};
use crate::{Backend, Experts, Limits, Offload, OpKind, Program, Reference, Rows};

/// The errors of the gate, up and down products meet in each result.
const PRODUCTS: f64 = 3.0;
/// No logit of a case is this near to changing a choice: several times what rounding the router's
/// input to 8 bits can do to it.
const ROUTER_MARGIN: f32 = 0.015;
/// The spread of the stream. It is small, so that it hides no error in what is added to it.
const STREAM_DEVIATION: f32 = 0.05;

/// Which parts a mixture has.
#[derive(Clone, Copy, PartialEq, Debug)]
enum Form {
    Plain,
    /// Gate and up are halves of one tensor, and a shared expert like the others has a router.
    FusedShared,
    /// A bias on every matrix, and the clamped gate.
    Biased,
    /// Sigmoid scores with a bias for choosing, a scale for each expert, GELU, and a wider shared
    /// expert with no router.
    Sigmoid,
    /// Each matrix has another type, the router and the shared expert's too.
    Mixed,
    /// Gate and up are of one type, and the shared expert is of another.
    FinerShared,
}

/// What the router sees.
#[derive(Clone, Copy, PartialEq, Debug)]
enum Data {
    Normal,
    /// A bias makes every token choose the last expert.
    OneExpert,
    /// All logits are equal.
    Tied,
    /// Some logits are NaN or infinite for all tokens, and so are two tokens' whole rows.
    NotFinite,
    /// The batch wants no outputs, and the op has a row for each.
    Empty,
    /// The norm is [`Norm::neutral`], whose weights are far outside f16's range.
    NotNormed,
}

#[derive(Clone, Copy)]
struct Scenario {
    ty: WeightType,
    tokens: usize,
    experts: usize,
    used: usize,
    width: usize,
    hidden: usize,
    form: Form,
    data: Data,
    has_output: bool,
    /// How many experts the device holds, if not all. The reference computes the others.
    resident: Option<usize>,
}

const BASE: Scenario = Scenario {
    ty: WeightType::Q4K,
    tokens: 1,
    experts: 6,
    used: 2,
    width: 256,
    hidden: 256,
    form: Form::Plain,
    data: Data::Normal,
    has_output: false,
    resident: None,
};

pub fn cases() -> Vec<Case> {
    use WeightType::{F16, Q4_0, Q4K, Q8_0};
    let mut cases = Vec::new();
    let mut add = |is_essential, scenario: Scenario| {
        cases.push(scenario.case().essential_if(is_essential));
    };
    // Experts unpack weights as the plain products do, so emulators take only a few types.
    for &ty in WeightType::ALL {
        let [width, hidden] = match ty.block_values() {
            1 => [100, 36],
            256 => [512, 256],
            32 => [288, 96],
            block => [5 * block, block],
        };
        for tokens in [1, 7, 37] {
            add(matches!(ty, F16 | Q4K), Scenario { ty, tokens, width, hidden, ..BASE });
        }
    }
    let narrow = Scenario { ty: Q8_0, width: 160, hidden: 96, ..BASE };
    for tokens in [1, 3, 9, 150] {
        let is_essential = matches!(tokens, 1 | 150);
        add(true, Scenario { tokens, form: Form::FusedShared, ..narrow });
        add(is_essential, Scenario { tokens, form: Form::Biased, ty: Q4_0, ..narrow });
        add(is_essential, Scenario { tokens, form: Form::Sigmoid, used: 3, ..narrow });
        add(is_essential, Scenario { tokens, form: Form::Mixed, ..BASE });
        add(false, Scenario { tokens, form: Form::FinerShared, ..BASE });
        add(is_essential, Scenario { tokens, form: Form::Biased, has_output: true, ..narrow });
        add(tokens == 1, Scenario { tokens, form: Form::Mixed, has_output: true, ..BASE });
    }
    for tokens in [1, 4, 13, 150] {
        let plain = Scenario { tokens, ..narrow };
        add(tokens == 150, Scenario { data: Data::OneExpert, used: 1, ..plain });
        add(tokens == 1, Scenario { data: Data::Tied, experts: 70, used: 5, ..plain });
        add(matches!(tokens, 4 | 150), Scenario { data: Data::NotFinite, ..plain });
        add(
            matches!(tokens, 1 | 150),
            Scenario { data: Data::NotNormed, form: Form::FusedShared, ..plain },
        );
        add(false, Scenario { data: Data::NotFinite, form: Form::Sigmoid, ..plain });
    }
    add(true, Scenario { tokens: 5, data: Data::Empty, ..narrow });
    let small = Scenario { width: 64, hidden: 32, form: Form::FusedShared, ..narrow };
    for tokens in [1, 8, 70] {
        add(tokens == 1, Scenario { tokens, experts: 256, used: 8, ..small });
        add(false, Scenario { tokens, experts: 1, used: 1, ..small });
        add(false, Scenario { tokens, experts: Mixture::MAX_EXPERTS, used: 10, ..small });
        add(false, Scenario { tokens, experts: 32, used: Mixture::MAX_USED, ..small });
    }
    // Enough tokens for each expert to fill the largest tiles, and rows of real lengths.
    for has_output in [false, true] {
        add(false, Scenario { tokens: 1100, experts: 9, used: 4, has_output, ..small });
    }
    // So many hidden values that those of a few tokens outgrow a GPU's shared memory.
    add(false, Scenario { tokens: 16, experts: 9, used: 8, width: 32, hidden: 6656, ..narrow });
    for tokens in [1, 2, 16, 40] {
        let real = Scenario { tokens, experts: 10, ..BASE };
        add(false, Scenario { used: 8, width: 2048, hidden: 512, form: Form::FusedShared, ..real });
        add(false, Scenario { ty: Q4_0, width: 2880, hidden: 1440, form: Form::Biased, ..real });
    }
    cases
}

/// The cases for a backend that can leave experts in RAM: a lone token, a few, enough to share
/// experts and to be sorted, and so many that the experts come to the device.
pub fn offload_cases() -> Vec<Case> {
    let narrow = Scenario { ty: WeightType::Q8_0, experts: 9, width: 160, hidden: 96, ..BASE };
    let mut scenarios = Vec::new();
    for tokens in [1, 3, 12, 20, 70] {
        let narrow = Scenario { tokens, resident: Some(4), ..narrow };
        scenarios.extend([
            Scenario { form: Form::FusedShared, ..narrow },
            Scenario { form: Form::Biased, has_output: true, resident: Some(0), ..narrow },
            Scenario { form: Form::Sigmoid, resident: Some(8), ..narrow },
            Scenario { form: Form::Mixed, ty: BASE.ty, width: 256, hidden: 256, ..narrow },
        ]);
    }
    scenarios.push(Scenario { tokens: 4, data: Data::NotFinite, resident: Some(2), ..narrow });
    scenarios.push(Scenario { tokens: 5, data: Data::Empty, resident: Some(2), ..narrow });
    let scaled = Scenario { ty: WeightType::Nvfp4, resident: Some(2), ..BASE };
    scenarios.push(Scenario { tokens: 40, ..scaled });
    scenarios.into_iter().map(Scenario::case).collect()
}

impl Scenario {
    fn case(self) -> Case {
        let Self { ty, tokens, experts, used, width, hidden, form, data, has_output, resident } =
            self;
        let mut name = format!(
            "type={ty},tokens={tokens},experts={experts},used={used},width={width},hidden={hidden},form={form:?},data={data:?}"
        );
        name.extend(has_output.then_some(",output=true"));
        name.extend(resident.map(|count| format!(",resident={count}")));
        Case::new(OpKind::Experts, name, move |backend| self.check(backend))
    }

    fn check(&self, backend: &dyn Backend) -> Check {
        let mut random = Random::new((self.tokens * self.experts + self.width) as u64);
        let mixture = self.mixture(&mut random)?;
        let norm = match self.data == Data::NotNormed {
            true => Norm::neutral(self.width),
            false => random.norm(self.width),
        };
        let (rows, tokens) = match self.data {
            Data::Empty => (Rows::Outputs, 0),
            Data::Normal | Data::OneExpert | Data::Tied | Data::NotFinite | Data::NotNormed => {
                (Rows::Tokens, self.tokens)
            }
        };
        let mut inputs: Vec<f32> =
            (0..tokens).flat_map(|_| self.input(&mut random, &norm, &mixture.router)).collect();
        let spoiled_rows = if self.data == Data::NotFinite && tokens > 2 { 2 } else { 0 };
        for (row, value) in [f32::NAN, f32::INFINITY].into_iter().take(spoiled_rows).enumerate() {
            inputs[row * self.width + 7] = value;
        }

        let mut program = Program::new(Limits::new(self.tokens + 2, 2));
        let stream = program.add_buffer(rows, self.width)?;
        let mut op = Experts::new(stream, norm, mixture);
        if self.has_output {
            op = op.with_output(program.add_buffer(rows, self.width)?);
        }
        let host = Arc::new(Reference::default());
        op.offload = self.resident.map(|resident| Offload { resident, host });
        let target = op.target();
        program.push(op)?;
        let batch = plain_batch(&vec![0; self.tokens], 0)?;
        let result = |loaded: &mut Loaded| -> Check<Vec<f32>> {
            loaded.write(stream, &inputs)?;
            loaded.run(&batch)?;
            Ok(loaded.rows(target, &batch)?.split_off(spoiled_rows * self.width))
        };
        let mut tested = Loaded::new(backend, &program)?;
        let actual = result(&mut tested)?;
        let expected = result(&mut Loaded::new(&Reference::default(), &program)?)?;
        let error = if self.ty.dense().is_some() { DENSE_ERROR } else { QUANTISED_ERROR };
        expect_close("the result", &actual, &expected, self.width, PRODUCTS * error)?;
        // Nothing may be left in the scratch, and the order of a sum may not depend on timing.
        expect_close("a second run", &result(&mut tested)?, &actual, self.width, 0.0)
    }

    fn mixture(&self, random: &mut Random) -> Check<Mixture> {
        use WeightType::{BF16, Q4K, Q5K, Q6K, Q8_0};
        let Self { ty, experts, width, hidden, form, .. } = *self;
        let [gate_type, up_type, down_type] =
            if form == Form::Mixed { [ty, Q5K, Q6K] } else { [ty; 3] };
        let [gate, up] = if form == Form::FusedShared {
            let fused = random.matrix(ty, 2 * experts * hidden, width)?;
            [0, hidden].map(|first| stack(&fused, first, hidden, 2 * hidden))
        } else {
            let gate = random.matrix(gate_type, experts * hidden, width)?;
            let up = random.matrix(up_type, experts * hidden, width)?;
            [gate, up].map(|stacked| stack(&stacked, 0, hidden, hidden))
        };
        // Each of these is a tensor of its own.
        let down = MatrixStack::new(random.matrices(down_type, experts, [width, hidden], 32)?)?;
        let mut mixture = Mixture::new(self.router(random)?, [gate?, up?, down]);

        let mut shared = |[gate, up, down]: [WeightType; 3], hidden, router| -> Check<_> {
            let mut expert = SharedExpert::new([
                random.matrix(gate, hidden, width)?,
                random.matrix(up, hidden, width)?,
                random.matrix(down, width, hidden)?,
            ]);
            if let Some(ty) = router {
                expert.router = Some(random.matrix(ty, 1, width)?);
            }
            Ok(Some(expert))
        };
        match form {
            Form::Plain => {}
            Form::FusedShared => mixture.shared = shared([ty; 3], hidden, Some(WeightType::F32))?,
            Form::FinerShared => mixture.shared = shared([Q8_0; 3], hidden, Some(BF16))?,
            Form::Mixed => mixture.shared = shared([Q6K, Q8_0, Q4K], hidden, Some(BF16))?,
            Form::Sigmoid => {
                mixture.shared = shared([ty; 3], 3 * hidden + 64, None)?;
                mixture.gating = Gating::Gelu;
            }
            Form::Biased => {
                for stack in [&mut mixture.gate, &mut mixture.up, &mut mixture.down] {
                    let bias = random.normal(experts * stack.rows(), 0.5);
                    *stack = stack.clone().with_bias(bias.into())?;
                }
                mixture.gating = Gating::Clamped { limit: 1.5 };
            }
        }
        Ok(mixture)
    }

    fn router(&self, random: &mut Random) -> Check<Router> {
        let Self { experts, width, .. } = *self;
        let matrix = match (self.data, self.form) {
            (Data::Tied, _) => {
                Matrix::new(WeightType::F32, experts, width, vec![0; 4 * experts * width].into())?
            }
            (_, Form::Mixed) => random.matrix(WeightType::Q8_0, experts, width)?,
            (_, Form::FinerShared) => random.matrix(WeightType::BF16, experts, width)?,
            _ => random.matrix(WeightType::F32, experts, width)?,
        };
        let mut router = Router::new(matrix, self.used);
        let mut bias = random.normal(experts, 0.5);
        match self.data {
            Data::OneExpert => bias[experts - 1] = 100.0,
            Data::NotFinite => {
                bias[..3].copy_from_slice(&[f32::NAN, f32::NEG_INFINITY, f32::INFINITY]);
            }
            Data::Normal | Data::Tied | Data::Empty | Data::NotNormed => {}
        }
        if self.form == Form::Biased || matches!(self.data, Data::OneExpert | Data::NotFinite) {
            router.bias = Some(bias.into());
        }
        if self.form == Form::Sigmoid {
            let choice_bias: Arc<[f32]> = random.normal(experts, 0.1).into();
            router.rule = RoutingRule::Sigmoid { choice_bias: Some(choice_bias), scale: 2.5 };
            router.expert_scales =
                Some((0..experts).map(|expert| 1.5 - expert as f32 / 8.0).collect());
        }
        Ok(router)
    }

    /// A token's row, drawn again until rounding could not change its choices.
    fn input(&self, random: &mut Random, norm: &Norm, router: &Router) -> Vec<f32> {
        loop {
            let row = random.normal(self.width, STREAM_DEVIATION);
            let mut normalised = row.clone();
            normalise(&mut normalised, norm);
            let logits = &router_logits(router, &vec![normalised])[0];
            if self.data == Data::Tied || has_clear_margin(router, logits) {
                return row;
            }
        }
    }
}

/// Runs of `rows` rows of a tensor, `stride` apart, from row `first`.
fn stack(tensor: &Matrix, first: usize, rows: usize, stride: usize) -> Check<MatrixStack> {
    let starts = (first..tensor.rows()).step_by(stride);
    Ok(MatrixStack::new(starts.filter_map(|start| tensor.slice(start..start + rows)))?)
}

/// Whether the same experts are chosen when their logits fall by the margin, and the others rise.
fn has_clear_margin(router: &Router, logits: &[f32]) -> bool {
    let choose = |logits: &[f32]| {
        let mut chosen = vec![(0, 0.0); router.used];
        router.choose(logits, &mut chosen);
        let mut experts: Vec<_> = chosen.into_iter().map(|(expert, _)| expert).collect();
        experts.sort_unstable();
        experts
    };
    let chosen = choose(logits);
    let moved = logits.iter().enumerate().map(|(expert, logit)| {
        logit + if chosen.contains(&expert) { -ROUTER_MARGIN } else { ROUTER_MARGIN }
    });
    choose(&moved.collect::<Vec<_>>()) == chosen
}
