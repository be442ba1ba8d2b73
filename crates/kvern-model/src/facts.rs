//! Everything that a model's arithmetic depends on, in a fixed order, so that a saved cache can be
//! tied to the model that computed it.
//!
//! Each struct is taken apart in full, so a new field does not compile until it is listed. Files
//! that users have saved depend on this list: a new field must add nothing for the earlier models.

use std::sync::Arc;

use kvern_formats::{
    Activation, Gating, HeadSharing, Matrix, MatrixStack, Mixture, Norm, RopePairing, RoutingRule,
};

use crate::{
    Attention, DeltaNet, FeedForward, IndexerBlock, Layer, LayerEmbedding, LayerInput, Linear,
    Mixer, Model, NgramBlock, ParallelExperts, ShortConv, StreamGate, TimeMix,
};

/// One thing that a model's results depend on.
#[derive(Debug)]
pub enum Fact<'a> {
    /// Weights, as they are in the file.
    Matrix(&'a Matrix),
    /// A size, a choice, or the bits of a number that is read from the file.
    Exact(u64),
    /// Numbers that loading may have derived, and so rounded, with what they are.
    Numbers(&'static str, Vec<f64>),
}

impl Model {
    /// Each with the words for where in the model it is.
    #[doc(hidden)]
    pub fn facts(&self) -> Vec<(String, Fact<'_>)> {
        let Self {
            embedding,
            embedding_scale,
            embedding_norm,
            layer_embedding,
            layers,
            output_norm,
            output,
            tied_output,
            logit_cap,
            output_gate,
            // These follow from the matrices, or change no result.
            width: _,
            vocab_size: _,
            name: _,
            architecture: _,
            trained_context: _,
            classifier: _,
            logit_scale: _,
            mtp: _,
        } = self;
        let mut list = List { place: "the embedding".into(), facts: Vec::new() };
        list.matrices([embedding]);
        list.floats("scales", &[*embedding_scale]);
        embedding_norm.iter().for_each(|norm| list.norm(norm));
        if let Some(LayerEmbedding { table, scale, projection, norm }) = layer_embedding {
            list.matrices([table, projection]);
            list.floats("scales", &[*scale]);
            list.norm(norm);
        }
        for (index, layer) in layers.iter().enumerate() {
            let Layer { mixer, feed_forward, input, scale, gates, ngrams } = layer;
            list.place = format!("layer {index}");
            gates.iter().flatten().for_each(|gate| list.stream_gate(gate));
            ngrams.iter().for_each(|block| list.ngrams(block));
            match mixer {
                Mixer::Attention(block) => list.attention(block),
                Mixer::DeltaNet(block) => list.delta_net(block),
                Mixer::TimeMix(block) => list.time_mix(block),
                Mixer::ShortConv(block) => list.short_conv(block),
            }
            list.feed_forward(feed_forward);
            if let Some(LayerInput { offset, gate, output, post_norm }) = input {
                list.exact([*offset]);
                list.matrices([gate, output]);
                list.norm(post_norm);
            }
            if *scale != 1.0 {
                list.floats("scales", &[*scale]);
            }
        }
        list.place = "the output".into();
        list.norm(output_norm);
        list.matrices((!tied_output).then_some(output));
        logit_cap.iter().for_each(|cap| list.floats("logit caps", &[*cap]));
        output_gate.iter().for_each(|gate| list.stream_gate(gate));
        list.facts
    }
}

struct List<'a> {
    place: String,
    facts: Vec<(String, Fact<'a>)>,
}

impl<'a> List<'a> {
    fn push(&mut self, fact: Fact<'a>) {
        self.facts.push((self.place.clone(), fact));
    }

    fn exact<const N: usize>(&mut self, numbers: [usize; N]) {
        numbers.into_iter().for_each(|number| self.push(Fact::Exact(number as u64)));
    }

    fn matrices(&mut self, matrices: impl IntoIterator<Item = &'a Matrix>) {
        matrices.into_iter().for_each(|matrix| self.push(Fact::Matrix(matrix)));
    }

    fn floats(&mut self, what: &'static str, values: &[f32]) {
        self.push(Fact::Numbers(what, values.iter().map(|&value| value.into()).collect()));
    }

    fn bias(&mut self, bias: Option<&Arc<[f32]>>) {
        self.exact([bias.is_some().into()]);
        bias.into_iter().for_each(|bias| self.floats("biases", bias));
    }

    fn linears(&mut self, linears: impl IntoIterator<Item = &'a Linear>) {
        for Linear { matrix, bias } in linears {
            self.matrices([matrix]);
            self.bias(bias.as_ref());
        }
    }

    fn named_norm(&mut self, what: &'static str, norm: Option<&Norm>) {
        self.exact([norm.is_some().into()]);
        if let Some(norm) = norm {
            self.exact([norm.epsilon.to_bits() as usize]);
            self.floats(what, &norm.weight);
        }
    }

    fn norm<'b>(&mut self, norm: impl Into<Option<&'b Norm>>) {
        self.named_norm("norms", norm.into());
    }

    fn attention(&mut self, block: &'a Attention) {
        let Attention {
            norm,
            query: _,
            key: _,
            value: _,
            values_are_keys: _,
            head_norms,
            is_gated,
            output,
            output_bias,
            learned_logits,
            post_norm,
            heads,
            kv_heads,
            head_size,
            scale,
            rope,
            window,
            gate,
            value_norm,
            temperature,
            cache_of_layer,
            indexer,
            // A session's cache types are compared apart.
            prefers_exact_cache: _,
        } = block;
        let is_adjacent = rope.pairing() == RopePairing::Adjacent;
        self.exact([0, *heads, *kv_heads, *head_size, window.unwrap_or(0)]);
        self.exact([(*is_gated).into(), rope.pairs(), is_adjacent.into()]);
        // The frequencies span many orders of magnitude, and the lowest matter as much.
        let logarithms = rope.inverse_frequencies().iter().map(|frequency| frequency.ln());
        self.push(Fact::Numbers("RoPE frequencies", logarithms.collect()));
        self.floats("attention scales or RoPE attention factors", &[*scale]);
        self.norm(norm);
        self.linears(block.own_projections());
        for side in 0..2 {
            // Where RoPE turns part of a head, YaRN's attention factor lies in these.
            let head_norm = head_norms.as_ref().map(|norms| &norms[side]);
            self.named_norm("head norms or RoPE attention factors", head_norm);
        }
        self.bias(learned_logits.as_ref());
        self.matrices([output]);
        self.bias(output_bias.as_ref());
        self.norm(post_norm);
        self.matrices(gate);
        value_norm.iter().for_each(|norm| self.norm(norm));
        if let Some(temperature) = temperature {
            self.exact([temperature.strength.to_bits() as usize, temperature.period]);
        }
        cache_of_layer.iter().for_each(|&layer| self.exact([layer]));
        if let Some(IndexerBlock { query, key, norms, budget }) = indexer {
            self.exact([*budget]);
            self.matrices([query, key]);
            norms.iter().for_each(|norm| self.norm(norm));
        }
    }

    fn stream_gate(&mut self, StreamGate { count, norm, down, up, inject }: &'a StreamGate) {
        self.exact([*count]);
        self.norm(norm);
        self.matrices([down, up].into_iter().chain(inject));
    }

    fn ngrams(&mut self, NgramBlock { table, key, value, norms, convolution }: &'a NgramBlock) {
        table.constants().for_each(|constant| self.push(Fact::Exact(constant)));
        // Reading all of the table would take gigabytes, so a sample of its rows stands for it.
        self.push(Fact::Numbers("n-gram tables", table.sample().map(f64::from).collect()));
        self.matrices([key, value]);
        norms.iter().for_each(|norm| self.norm(norm));
        self.floats("convolutions", convolution);
    }

    fn short_conv(&mut self, block: &'a ShortConv) {
        let ShortConv { norm, input, before, after, convolution, output } = block;
        self.exact([3]);
        self.norm(norm);
        self.matrices([input, before, after, output]);
        self.floats("convolutions", convolution);
    }

    fn delta_net(&mut self, block: &'a DeltaNet) {
        let DeltaNet {
            norm,
            input,
            convolution,
            alpha,
            beta,
            rates,
            gate,
            gate_activation,
            head_norm,
            output,
            key_heads,
            head_size,
            sharing,
        } = block;
        self.exact([1, *key_heads, *head_size, (*sharing == HeadSharing::Tiled).into()]);
        self.norm(norm);
        self.matrices([input, beta, gate, output]);
        self.linears([alpha]);
        self.floats("convolutions", convolution);
        self.floats("decay rates", rates);
        self.norm(head_norm);
        if *gate_activation != Activation::Silu {
            self.exact([(*gate_activation == Activation::Sigmoid).into()]);
        }
    }

    fn time_mix(&mut self, block: &'a TimeMix) {
        let TimeMix {
            norm,
            first_shares,
            shares_down,
            shares_up,
            decay_down,
            decay_up,
            query,
            key,
            value,
            gate,
            output,
            head_size,
        } = block;
        self.exact([2, *head_size]);
        self.norm(norm);
        self.floats("token shifts", first_shares);
        self.matrices([shares_down, decay_down, gate, output]);
        self.linears(shares_up.iter().chain([decay_up, query, key, value]));
    }

    fn feed_forward(&mut self, block: &'a FeedForward) {
        let FeedForward { norm, gate, up, activation, down, post_norm, experts, parallel_experts } =
            block;
        self.norm(norm);
        match experts {
            Some(mixture) => self.mixture(mixture),
            None => {
                self.exact([0, (*activation == Activation::Gelu).into()]);
                self.matrices([gate, up, down]);
            }
        }
        self.norm(post_norm);
        if let Some(ParallelExperts { norm, mixture, result_norms }) = parallel_experts {
            result_norms.iter().chain([norm]).for_each(|norm| self.norm(norm));
            self.mixture(mixture);
        }
    }

    fn mixture(&mut self, mixture: &'a Mixture) {
        let router = &mixture.router;
        let gating = match mixture.gating {
            Gating::Clamped { limit } => limit.to_bits() as usize,
            other => (other == Gating::Gelu).into(),
        };
        let sigmoid_scale = match router.rule {
            RoutingRule::Sigmoid { scale, .. } => scale.to_bits() as usize,
            _ => 0,
        };
        self.exact([mixture.experts(), router.used, gating, sigmoid_scale]);
        self.matrices(mixture.matrices());
        let stacks = [&mixture.gate, &mixture.up, &mixture.down].map(MatrixStack::bias);
        for bias in [router.bias.as_ref(), router.choice_bias()].into_iter().chain(stacks) {
            self.bias(bias);
        }
        router.expert_scales.iter().for_each(|scales| self.floats("experts' scales", scales));
    }
}
