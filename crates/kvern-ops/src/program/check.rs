//! The shapes that each op's operands must have.

use std::collections::HashSet;

use kvern_formats::{Activation, CacheType, MAX_HEAD_SIZE, Matrix, Norm};

use crate::error::require;
use crate::{
    Append, Attend, Attention, BufferId, BufferSpec, CacheId, CacheShape, Columns, Convolve,
    Elementwise, Embed, Error, GatedDeltaNet, GatedLinearAttn, GatedProject, Normalize, Op,
    Program, Project, Result, Rows, Target,
};

impl Program {
    pub(super) fn check(&self, op: &Op) -> Result<()> {
        // Kernels write their outputs while they read their inputs, so no buffer may be both.
        let operands = match op {
            Op::Project(Project { accumulate: true, .. })
            | Op::Normalize(Normalize { accumulate: true, .. })
            | Op::Append(_)
            | Op::SetRows { .. } => op.reads(),
            _ => [op.reads(), op.writes()].concat(),
        };
        let distinct: HashSet<_> = operands.iter().collect();
        require!(distinct.len() == operands.len(), "one buffer is used for two operands");

        match op {
            Op::Embed(Embed { table, scale, output }) => {
                require!(scale.is_finite(), "the scale is {scale}");
                self.check_f32(*output, Rows::Tokens, table.cols())
            }
            Op::Project(Project { input, norm, targets, .. }) => {
                require!(!targets.is_empty(), "there is no matrix");
                targets.iter().try_for_each(|Target { matrix, bias, output }| {
                    let (rows, len) = (matrix.rows(), bias.as_ref().map(|bias| bias.len()));
                    let len = len.unwrap_or(rows);
                    require!(len == rows, "a bias of {len} values follows a matrix of {rows} rows");
                    self.check_product(*input, norm, matrix, *output)
                })
            }
            Op::GatedProject(GatedProject { input, norm, gate, up, activation, output }) => {
                check_activation(*activation, [Activation::Silu, Activation::Gelu])?;
                [gate, up]
                    .into_iter()
                    .try_for_each(|matrix| self.check_product(*input, norm, matrix, *output))
            }
            Op::Normalize(Normalize { input, norm, output, .. }) => {
                let (&BufferSpec { rows, width, .. }, run) =
                    (self.buffer(*input)?, norm.weight.len());
                require!(
                    width.is_multiple_of(run),
                    "a norm over {run} features does not divide {width}"
                );
                [input, output].into_iter().try_for_each(|&id| self.check_f32(id, rows, width))
            }
            Op::Elementwise(op) => self.check_elementwise(op),
            Op::Convolve(op) => self.check_convolve(op),
            Op::GatedLinearAttn(op) => self.check_gated_linear_attn(op),
            Op::GatedDeltaNet(op) => self.check_gated_delta_net(op),
            Op::Append(Append { attention, head_norms, rope }) => {
                let head_size = self.check_attention(attention)?;
                for len in head_norms.iter().flatten().map(|norm| norm.weight.len()) {
                    require!(
                        len == head_size,
                        "a norm over {len} features meets heads of {head_size}"
                    );
                }
                require!(
                    2 * rope.pairs() <= head_size,
                    "RoPE turns {} pairs, in a head of {head_size}",
                    rope.pairs()
                );
                Ok(())
            }
            Op::Attend(Attend { attention, scale, output }) => {
                let head_size = self.check_attention(attention)?;
                require!(scale.is_finite(), "the scale is {scale}");
                self.check_f32(*output, Rows::Tokens, attention.heads * head_size)
            }
            Op::SelectRows { input, output } => {
                let width = self.buffer(*input)?.width;
                self.check_f32(*input, Rows::Tokens, width)?;
                self.check_f32(*output, Rows::Outputs, width)
            }
            Op::SetRows { source, target } => {
                let (source, target) = (self.buffer(*source)?, self.buffer(*target)?);
                require!(is_float(source), "the source must be f32 or f16, not {}", source.ty);
                require!(
                    !target.ty.is_sealed(),
                    "{} codes whole pages: use cpy, or a cache",
                    target.ty
                );
                require!(
                    source.width == target.width,
                    "rows of {} values do not fit rows of {}",
                    source.width,
                    target.width
                );
                require!(
                    matches!((source.rows, target.rows), (Rows::Fixed(_), Rows::Fixed(_))),
                    "both buffers need a fixed number of rows"
                );
                Ok(())
            }
            Op::Cpy { source, target, .. } => {
                let (source, target) = (self.buffer(*source)?, self.buffer(*target)?);
                require!(
                    is_float(source) || is_float(target),
                    "{} to {} must go through f32 or f16",
                    source.ty,
                    target.ty
                );
                require!(
                    (source.rows, source.width) == (target.rows, target.width),
                    "{} x {} values do not fit {} x {}",
                    source.max_rows,
                    source.width,
                    target.max_rows,
                    target.width
                );
                Ok(())
            }
        }
    }

    fn check_f32(&self, id: BufferId, rows: Rows, width: usize) -> Result<()> {
        let found = self.buffer(id)?;
        require!(
            (found.ty, found.rows, found.width) == (CacheType::F32, rows, width),
            "buffer {} must be f32 [{rows:?}, {width}], but is {} [{:?}, {}]",
            id.0,
            found.ty,
            found.rows,
            found.width
        );
        Ok(())
    }

    fn check_product(
        &self,
        input: BufferId,
        norm: &Option<Norm>,
        matrix: &Matrix,
        output: BufferId,
    ) -> Result<()> {
        let (rows, cols) = (self.buffer(input)?.rows, matrix.cols());
        if let Some(Norm { weight, .. }) = norm {
            require!(
                weight.len() == cols,
                "a norm over {} features feeds a matrix over {cols}",
                weight.len()
            );
        }
        self.check_f32(input, rows, cols)?;
        self.check_f32(output, rows, matrix.rows())
    }

    /// Returns the head size.
    fn check_attention(&self, attention: &Attention) -> Result<usize> {
        let shape = &self.cache(attention.cache)?.shape;
        let no_pages = || Error::Invalid(format!("cache {} has no pages", attention.cache.0));
        let layout = shape.layout().ok_or_else(no_pages)?;
        let window = shape.window().unwrap_or(1);
        require!((1..1 << 31).contains(&window), "a window cannot hold {window} positions");
        let (heads, kv_heads, head_size) = (attention.heads, layout.kv_heads(), layout.head_size());
        require!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "{heads} heads cannot share {kv_heads} KV heads"
        );
        self.check_f32(attention.query, Rows::Tokens, heads.saturating_mul(head_size))?;
        self.check_f32(attention.key, Rows::Tokens, kv_heads * head_size)?;
        self.check_f32(attention.value, Rows::Tokens, kv_heads * head_size)?;
        Ok(head_size)
    }

    fn check_elementwise(&self, op: &Elementwise) -> Result<()> {
        let BufferSpec { rows, width, .. } = *self.buffer(op.output)?;
        for id in [Some(op.output), op.factor, op.addend].into_iter().flatten() {
            self.check_f32(id, rows, width)?;
        }
        let Some(columns @ Columns { offset, run, step, repeats }) = op.columns else {
            return self.check_f32(op.input, rows, width);
        };
        let available = self.buffer(op.input)?.width;
        let fits = width.is_multiple_of(run.saturating_mul(repeats)) && {
            let last = (width / run / repeats - 1).saturating_mul(step).saturating_add(offset);
            last.saturating_add(run).max(step) <= available
        };
        require!(fits, "{columns:?} does not take {width} columns from {available}");
        self.check_f32(op.input, rows, available)
    }

    fn check_convolve(&self, op: &Convolve) -> Result<()> {
        check_activation(op.activation, [Activation::Identity, Activation::Silu])?;
        let (width, len, most) = (self.buffer(op.input)?.width, op.taps.len(), Convolve::MAX_TAPS);
        require!(
            len.is_multiple_of(width) && (2..=most).contains(&(len / width)),
            "{len} values are not 2 to {most} taps for each of {width} columns"
        );
        self.check_f32(op.input, Rows::Tokens, width)?;
        self.check_f32(op.output, Rows::Tokens, width)?;
        self.check_state(op.state, len - width)
    }

    fn check_gated_linear_attn(&self, op: &GatedLinearAttn) -> Result<()> {
        let width = self.check_square_states(op.state, op.heads, op.head_size)?;
        require!(op.scale.is_finite(), "the scale is {}", op.scale);
        let operands = [op.query, op.key, op.value, op.gate, op.output];
        operands.into_iter().try_for_each(|id| self.check_f32(id, Rows::Tokens, width))
    }

    fn check_gated_delta_net(&self, op: &GatedDeltaNet) -> Result<()> {
        let (heads, key_heads) = (op.heads(), op.key_heads);
        let width = self.check_square_states(op.state, heads, op.head_size)?;
        require!(
            heads > 0 && heads.is_multiple_of(key_heads),
            "{heads} heads cannot share {key_heads} key heads"
        );
        for rate in op.rates.iter() {
            require!((f32::MIN..=0.0).contains(rate), "a rate of {rate} is not a decay");
        }
        self.check_f32(op.input, Rows::Tokens, 2 * key_heads * op.head_size + width)?;
        self.check_f32(op.alpha, Rows::Tokens, heads)?;
        self.check_f32(op.beta, Rows::Tokens, heads)?;
        self.check_f32(op.output, Rows::Tokens, width)
    }

    /// Returns the width of all the heads.
    fn check_square_states(&self, id: CacheId, heads: usize, size: usize) -> Result<usize> {
        require!(
            (1..=MAX_HEAD_SIZE).contains(&size),
            "a head takes 1 to {MAX_HEAD_SIZE} values, not {size}"
        );
        self.check_state(id, heads.saturating_mul(size * size))?;
        Ok(heads.saturating_mul(size))
    }

    fn check_state(&self, id: CacheId, values: usize) -> Result<()> {
        require!(
            self.cache(id)?.shape == CacheShape::State(values),
            "cache {} must hold states of {values} values",
            id.0
        );
        require!(!self.uses_cache(id), "another op has the states of cache {}", id.0);
        Ok(())
    }
}

fn check_activation(found: Activation, [first, second]: [Activation; 2]) -> Result<()> {
    require!(
        found == first || found == second,
        "the activation must be {first:?} or {second:?}, not {found:?}"
    );
    Ok(())
}

fn is_float(buffer: &BufferSpec) -> bool {
    matches!(buffer.ty, CacheType::F32 | CacheType::F16)
}
