//! A mixture for many tokens. The pairs of a token and one of its experts are sorted by expert, so
//! that a tile of a matmul reads one expert's weights. The shared expert then goes the same way.

use kvern_ops::Result;

use super::routing::Routing;
use super::stack::{STACK_WORDS, Stack, StackPart};
use super::{Bank, Block};
use crate::plan::launches::product_flops;
use crate::plan::method::{Form, Method, Recipe};
use crate::plan::prepare::{Input, Prepare};
use crate::plan::{Bindings, Launches, MAX_GROUPS, Planner, Scratch, named};
use crate::shader::{Shader, THREADS, wgsl};
use crate::weights::RUN;

/// The most memory for the products of one pass. A step that would need more takes several.
const PASS_BYTES: usize = 256 << 20;
/// The size of a `Tile` of `experts/routes.wgsl`.
const TILE_BYTES: usize = 12;

pub(super) struct ManyTokens {
    /// The router reads f32, since rounding could change a token's choice.
    for_router: Prepare,
    routing: Routing,
    /// Where the experts read another form.
    for_experts: Option<Prepare>,
    banks: Vec<Passes>,
}

impl ManyTokens {
    pub fn launch(&self, tokens: usize, launches: &mut Launches) {
        self.for_router.launch(tokens, launches);
        self.routing.launch(tokens, launches);
        self.for_experts.iter().for_each(|prepare| prepare.launch(tokens, launches));
        for bank in &self.banks {
            let step = tokens.div_ceil(tokens.div_ceil(bank.most_tokens));
            for first in (0..tokens).step_by(step) {
                bank.launch(first, step.min(tokens - first), launches);
            }
        }
    }
}

/// The dispatches that take some tokens through one bank.
struct Passes {
    /// Those of one pass.
    most_tokens: usize,
    tile_tokens: usize,
    experts: usize,
    first_slot: usize,
    slots: usize,
    width: usize,
    hidden: usize,
    sort: usize,
    gate: Vec<Grouped>,
    up: Vec<Grouped>,
    prepare: Prepare,
    down: Vec<Grouped>,
    gather: usize,
}

impl Passes {
    fn launch(&self, first_token: usize, tokens: usize, launches: &mut Launches) {
        let Self { experts, slots, width, hidden, .. } = *self;
        let pairs = tokens * slots;
        let tiles = pairs / self.tile_tokens + experts;
        let flops = product_flops(width * hidden, pairs + experts.min(pairs) * self.tile_tokens);
        let pass = [first_token, tokens, self.first_slot, slots, width];
        launches.push(self.sort, [experts, 1, 1], &pass);
        for (parts, offset) in [(&self.gate, 0), (&self.up, hidden)] {
            let places = [first_token, slots, 2 * hidden, offset];
            parts.iter().for_each(|part| part.launch(flops, tiles, places, launches));
        }
        self.prepare.launch(pairs, launches);
        self.down.iter().for_each(|part| part.launch(flops, tiles, [0, 1, width, 0], launches));
        launches.push(self.gather, [width.div_ceil(THREADS), tokens, 1], &pass);
    }
}

/// The grouped matmul of one part of a stack.
struct Grouped {
    dispatch: usize,
    row_groups: usize,
    stack: [usize; STACK_WORDS],
    runs: usize,
}

impl Grouped {
    /// `places` are the last four `Params` of `experts/grouped.wgsl`.
    fn launch(&self, flops: u64, tiles: usize, places: [usize; 4], launches: &mut Launches) {
        let mut params = [self.runs; STACK_WORDS + 5];
        params[..STACK_WORDS].copy_from_slice(&self.stack);
        params[STACK_WORDS + 1..].copy_from_slice(&places);
        launches.push_costing(flops, self.dispatch, [self.row_groups, tiles, 1], &params);
    }
}

impl Planner<'_, '_> {
    /// For up to `tokens` tokens.
    pub(super) fn many_tokens(
        &mut self,
        block: &Block,
        input: &Input,
        tokens: usize,
    ) -> Result<ManyTokens> {
        let for_router = self.prepare(input, Method::Matmul, Form::Floats, tokens)?;
        let routing = self.routing(block, input, tokens, || Method::Matmul.recipe(input.runs()))?;
        let method = Method::for_many(self.traits);
        let form = method.form(block.op.mixture.gate.ty());
        let for_experts = (form != Form::Floats)
            .then(|| self.prepare(input, method, form, tokens))
            .transpose()?;
        let banks = block.banks.iter().map(|bank| self.passes(block, bank, input, tokens));
        Ok(ManyTokens { for_router, routing, for_experts, banks: banks.collect::<Result<_>>()? })
    }

    fn passes(
        &mut self,
        block: &Block,
        bank: &Bank,
        input: &Input,
        tokens: usize,
    ) -> Result<Passes> {
        let Bank { experts, first_slot, slots, .. } = *bank;
        let (width, hidden) = (bank.down.rows, bank.down.columns);
        // The down products take the place of the gate and up products.
        let token_bytes = 4 * slots * width.max(2 * hidden.next_multiple_of(RUN));
        let room = PASS_BYTES.min(self.traits.binding_bytes as usize);
        let token_flops = 2 * (slots * width * hidden) as u64;
        // Half is left for the tiles that are not full.
        let affordable = (self.traits.submission_flops / 2 / token_flops) as usize;
        let most_tokens =
            (room / token_bytes).min(affordable).clamp(1, tokens.min(MAX_GROUPS / slots));
        let products = self.scratch(Scratch::Partials, most_tokens * token_bytes)?;

        let method = Method::for_many(self.traits);
        let tile_tokens = method.recipe(input.runs()).tokens;
        let pairs = most_tokens * slots;
        let tiles = pairs / tile_tokens + experts;
        let mut bindings = block.bindings.clone();
        bindings.extend(named([
            ("order", self.scratch(Scratch::Order, 4 * pairs)?),
            ("tiles", self.scratch(Scratch::Tiles, TILE_BYTES * tiles)?),
            ("output", products.clone()),
            ("results", products.clone()),
        ]));
        let over_pairs = block.shader(Shader::new()).file(wgsl!("experts/pairs"));
        let sort = over_pairs.clone().count("TILE_TOKENS", tile_tokens).file(wgsl!("experts/sort"));
        let accumulates = first_slot > 0 || block.op.output.is_none();
        let gather = over_pairs.constant("ACCUMULATES", accumulates).file(wgsl!("experts/gather"));

        let hidden_input = Input {
            source: products,
            columns: hidden,
            norm: None,
            gating: Some(block.op.mixture.gating),
            rounded: Scratch::Hidden,
            prepared: Scratch::Hidden,
            row_scales: Scratch::HiddenFactors,
            is_handed: false,
        };
        Ok(Passes {
            most_tokens,
            tile_tokens,
            experts,
            first_slot,
            slots,
            width,
            hidden,
            sort: self.dispatch("sort by expert", sort, bindings.clone()),
            gate: self.grouped(&bank.gate, input, &bindings)?,
            up: self.grouped(&bank.up, input, &bindings)?,
            prepare: self.prepare(&hidden_input, method, method.form(bank.down.ty), pairs)?,
            down: self.grouped(&bank.down, &hidden_input, &bindings)?,
            gather: self.dispatch("gather experts", gather, bindings),
        })
    }

    /// `common` are the bindings of all the bank's kernels.
    fn grouped(&mut self, stack: &Stack, input: &Input, common: &Bindings) -> Result<Vec<Grouped>> {
        let dispatches = stack.parts.iter().map(|part| {
            let part = StackPart { name: "stack", stack, part };
            let Recipe { label, shader, files, rows, tokens, spare_bytes, .. } =
                Method::for_many(self.traits).recipe(stack.runs());
            let shader = shader
                .file(wgsl!("reduce"))
                .file(wgsl!("experts/routes"))
                .file(wgsl!("experts/grouped"));
            // The kernel keeps two words for each token of its tile.
            let spare_bytes = spare_bytes - 8 * tokens;
            let (shader, mut bindings) =
                self.reading_stacks(shader, |_| files.clone(), &[part], spare_bytes)?;
            bindings.extend(input.bindings());
            bindings.extend_from_slice(common);
            Ok(Grouped {
                dispatch: self.dispatch(
                    format!("{label} by expert{}", part.label()),
                    shader,
                    bindings,
                ),
                row_groups: stack.rows.div_ceil(rows),
                stack: part.params(),
                runs: stack.runs(),
            })
        });
        dispatches.collect()
    }
}
