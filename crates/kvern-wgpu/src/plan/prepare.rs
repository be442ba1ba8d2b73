//! Putting activations in the form that a product reads.

use kvern_formats::{Gating, Norm};
use kvern_ops::{BufferId, Result};

use super::handover::{HANDED_TOKENS, Handover, handed_vectors};
use super::method::{Form, Method};
use super::{Binding, Bindings, Launches, Planner, Scratch, named};
use crate::shader::{Shader, THREADS, wgsl};
use crate::weights::RUN;

/// The activations of a product: where they come from, and where each form of them is kept.
#[derive(Clone)]
pub(super) struct Input {
    pub source: Binding,
    pub columns: usize,
    /// The index of the norm's weights, and its epsilon.
    pub norm: Option<(usize, f32)>,
    /// Set where each row is made from two of the source's: gate products, and up products.
    pub gating: Option<Gating>,
    pub rounded: Scratch,
    pub prepared: Scratch,
    pub row_scales: Scratch,
    /// Whether the op before this one hands over those of a few tokens.
    pub is_handed: bool,
}

impl Input {
    pub fn runs(&self) -> usize {
        self.columns.div_ceil(RUN)
    }

    pub fn epsilon(&self) -> Option<f32> {
        self.norm.map(|(_, epsilon)| epsilon)
    }

    /// Adds `product/input.wgsl`, which reads the source.
    pub fn shader(&self, shader: Shader) -> Shader {
        shader
            .constant("HAS_NORM", self.norm.is_some())
            .constant("ROWS_ARE_ALIGNED", self.columns.is_multiple_of(4))
            .file(wgsl!("product/input"))
    }

    /// Every name under which a kernel may read the activations.
    pub fn bindings(&self) -> Bindings {
        named([
            ("input", self.source.clone()),
            ("norm", self.norm.map_or(Binding::Nothing, |(index, _)| Binding::Constants(index))),
            ("rounded", Binding::Scratch(self.rounded)),
            ("prepared", Binding::Scratch(self.prepared)),
            ("row_scales", Binding::Scratch(self.row_scales)),
        ])
    }
}

/// A dispatch that prepares activations.
pub(super) struct Prepare {
    dispatch: usize,
    row_groups: usize,
    params: [usize; 3],
    is_handed: bool,
}

impl Prepare {
    pub fn launch(&self, rows: usize, launches: &mut Launches) {
        // The op before this one has just run, and left its output rounded.
        let is_done = self.is_handed && rows <= HANDED_TOKENS && !launches.is_empty();
        if !is_done {
            launches.push(self.dispatch, [self.row_groups, rows, 1], &self.params);
        }
    }
}

impl Planner<'_, '_> {
    /// A buffer as the input of the present op.
    pub(super) fn input(&mut self, buffer: BufferId, norm: Option<&Norm>) -> Input {
        let index = self.plan.steps.len();
        Input {
            source: Binding::Buffer(buffer),
            columns: self.program.buffers()[buffer.0].width,
            norm: norm.map(|norm| (self.constants(&norm.weight), norm.epsilon)),
            gating: None,
            rounded: Self::rounded(index),
            prepared: Scratch::Prepared,
            row_scales: Scratch::Factors,
            is_handed: self.handed_to == Some(index),
        }
    }

    /// For up to `rows` rows.
    pub(super) fn prepare(
        &mut self,
        input: &Input,
        method: Method,
        form: Form,
        rows: usize,
    ) -> Result<Prepare> {
        let (columns, runs) = (input.columns, input.runs());
        let mut bindings = input.bindings();
        let (label, shader, row_groups) = if form == Form::Handed {
            self.scratch(input.rounded, 16 * rows * runs * handed_vectors(self.traits))?;
            let norm = input.norm.map(|(index, _)| index);
            let handover = Handover::new(input.rounded, norm, self.traits);
            bindings.extend(handover.bindings());
            let shader = handover.shader(Shader::new(), THREADS).file(wgsl!("product/round"));
            ("hand activations", shader, columns.div_ceil(THREADS))
        } else {
            let (name, bytes) = if form == Form::Floats { ("FLOATS", 4) } else { ("HALVES", 2) };
            self.scratch(input.prepared, rows * runs * RUN * bytes)?;
            self.scratch(input.row_scales, 4 * rows)?;
            let shader = input.shader(Shader::new()).constant("FORM", name);
            let shader = match input.gating {
                Some(gating) => shader.gating(gating)?.file(wgsl!("experts/prepare_gated")),
                None => shader.file(wgsl!("product/prepare_plain")),
            };
            let shader = shader.file(wgsl!("reduce")).file(wgsl!("product/prepare"));
            // Each workgroup of a row measures all of it, which pays only while rows are few.
            let is_few = matches!(method, Method::Matvec(_));
            ("prepare activations", shader, if is_few { columns.div_ceil(4 * THREADS) } else { 1 })
        };
        Ok(Prepare {
            dispatch: self.dispatch(format!("{label} {columns}"), shader, bindings),
            row_groups,
            params: [columns, runs, input.epsilon().unwrap_or(0.0).to_bits() as usize],
            is_handed: input.is_handed && form == Form::Handed,
        })
    }
}
