//! A mixture of experts, one expert after another.

use kvern_formats::{Activation, Gating, Mixture, Router};

use super::{Linear, Step, Table, biased_product, combine, normalised, product};
use crate::{ExpertChoice, Experts, HostExperts, Reference, Result};

impl Step<'_> {
    pub(super) fn experts(&mut self, op @ Experts { stream, norm, mixture, output, .. }: &Experts) {
        let Mixture { router, gating, shared, .. } = &**mixture;
        let mut rows = self.load(*stream);
        let inputs = normalised(rows.clone(), Some(norm));
        if output.is_some() {
            rows.iter_mut().for_each(|row| row.fill(0.0));
        }
        let mut add_expert = |linears: [Linear; 3], users: &[(usize, f32)]| {
            let own_inputs = users.iter().map(|&(token, _)| inputs[token].clone()).collect();
            for (&(token, weight), result) in
                users.iter().zip(expert(linears, *gating, &own_inputs))
            {
                rows[token].iter_mut().zip(result).for_each(|(sum, value)| *sum += weight * value);
            }
        };

        // For each expert, the tokens that chose it, and with what weight.
        let mut users = vec![Vec::new(); mixture.experts()];
        let mut chosen = vec![(0, 0.0); router.used];
        for (token, logits) in router_logits(router, &inputs).iter().enumerate() {
            router.choose(logits, &mut chosen);
            chosen.iter().for_each(|&(index, weight)| users[index].push((token, weight)));
        }
        for (index, users) in users.iter().enumerate().filter(|(_, users)| !users.is_empty()) {
            add_expert(routed_expert(mixture, index), users);
        }

        if let Some(shared) = shared {
            let logits = shared.router.as_ref().map(|router| product(router, &inputs));
            let weight = |token: usize| {
                logits.as_ref().map_or(1.0, |logits| Activation::Sigmoid.apply(logits[token][0]))
            };
            let users: Vec<_> = (0..inputs.len()).map(|token| (token, weight(token))).collect();
            add_expert(
                [&shared.gate, &shared.up, &shared.down].map(|matrix| (matrix, None)),
                &users,
            );
        }
        self.store(op.target(), rows);
    }
}

impl HostExperts for Reference {
    fn compute(
        &self,
        op: &Experts,
        input: &[f32],
        choices: &[ExpertChoice],
        output: &mut [f32],
    ) -> Result<()> {
        let mixture = &*op.mixture;
        output.fill(0.0);
        let rows = input.chunks(mixture.width()).zip(output.chunks_mut(mixture.width()));
        for ((input, output), choices) in rows.zip(choices.chunks(mixture.router.used)) {
            let input = normalised(vec![input.to_vec()], Some(&op.norm));
            for choice in choices.iter().filter(|it| it.expert != ExpertChoice::ELSEWHERE) {
                let linears = routed_expert(mixture, choice.expert as usize);
                let result = &expert(linears, mixture.gating, &input)[0];
                output
                    .iter_mut()
                    .zip(result)
                    .for_each(|(sum, value)| *sum += choice.weight * value);
            }
        }
        Ok(())
    }
}

fn routed_expert(mixture: &Mixture, index: usize) -> [Linear<'_>; 3] {
    [&mixture.gate, &mixture.up, &mixture.down].map(|stack| {
        let bias = stack.bias().map(|bias| &bias[index * stack.rows()..][..stack.rows()]);
        (&stack.matrices()[index], bias)
    })
}

/// `[rows][experts]`, of inputs that have been normalised.
pub(crate) fn router_logits(router: &Router, inputs: &Table) -> Table {
    biased_product((&router.matrix, router.bias.as_deref()), inputs)
}

fn expert([gate, up, down]: [Linear; 3], gating: Gating, inputs: &Table) -> Table {
    let hidden = combine(biased_product(gate, inputs), biased_product(up, inputs), |gate, up| {
        gating.apply(gate, up)
    });
    biased_product(down, &hidden)
}
