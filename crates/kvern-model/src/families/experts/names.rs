//! What files call the tensors of a mixture, after the prefix of their layer.

/// How a file holds the gate, up and down matrices of a layer's experts.
pub(super) enum Layout {
    /// A tensor of `[experts, rows, cols]` for each of the three.
    Stacked([&'static str; 3]),
    /// One such tensor in which each expert's gate is followed by its up matrix, and one for down.
    Fused([&'static str; 2]),
    /// Three tensors for each expert, whose number replaces the `#`.
    Separate([&'static str; 3]),
}

/// Where there are several choices, the first is the usual one, which an error names as missing.
pub(in crate::families) struct ExpertNames {
    pub(super) routers: &'static [&'static str],
    pub(super) routed: &'static [Layout],
    /// As for a single expert.
    pub(super) shared: Layout,
    pub(super) shared_router: &'static str,
}

pub(super) const GGUF: ExpertNames = ExpertNames {
    routers: &["ffn_gate_inp.weight"],
    routed: &[
        Layout::Stacked(["ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"]),
        Layout::Fused(["ffn_gate_up_exps.weight", "ffn_down_exps.weight"]),
        Layout::Separate(["ffn_gate.#.weight", "ffn_up.#.weight", "ffn_down.#.weight"]),
    ],
    shared: Layout::Stacked([
        "ffn_gate_shexp.weight",
        "ffn_up_shexp.weight",
        "ffn_down_shexp.weight",
    ]),
    shared_router: "ffn_gate_inp_shexp.weight",
};

/// As transformers holds experts in memory, and saves them when told not to convert them back.
const FUSED_IN_MLP: Layout = Layout::Fused(["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]);

pub(in crate::families) const QWEN: ExpertNames = ExpertNames {
    routers: &["mlp.gate.weight"],
    routed: &[
        Layout::Separate([
            "mlp.experts.#.gate_proj.weight",
            "mlp.experts.#.up_proj.weight",
            "mlp.experts.#.down_proj.weight",
        ]),
        FUSED_IN_MLP,
    ],
    shared: Layout::Stacked([
        "mlp.shared_expert.gate_proj.weight",
        "mlp.shared_expert.up_proj.weight",
        "mlp.shared_expert.down_proj.weight",
    ]),
    shared_router: "mlp.shared_expert_gate.weight",
};

pub(in crate::families) const MIXTRAL: ExpertNames = ExpertNames {
    routers: &["block_sparse_moe.gate.weight", "mlp.gate.weight"],
    routed: &[
        Layout::Separate([
            "block_sparse_moe.experts.#.w1.weight",
            "block_sparse_moe.experts.#.w3.weight",
            "block_sparse_moe.experts.#.w2.weight",
        ]),
        FUSED_IN_MLP,
    ],
    ..QWEN
};

pub(in crate::families) const GRANITE: ExpertNames = ExpertNames {
    routers: &["block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
    routed: &[
        Layout::Fused([
            "block_sparse_moe.input_linear.weight",
            "block_sparse_moe.output_linear.weight",
        ]),
        Layout::Fused([
            "block_sparse_moe.experts.gate_up_proj",
            "block_sparse_moe.experts.down_proj",
        ]),
    ],
    shared: Layout::Fused(["shared_mlp.input_linear.weight", "shared_mlp.output_linear.weight"]),
    ..QWEN
};

pub(in crate::families) const GEMMA4: ExpertNames = ExpertNames {
    routers: &["router.proj.weight"],
    routed: &[Layout::Fused(["experts.gate_up_proj", "experts.down_proj"])],
    ..QWEN
};

/// Its experts fit no [`Layout`], and `interleaved.rs` reads them.
pub(in crate::families) const GPT_OSS: ExpertNames =
    ExpertNames { routers: &["mlp.router.weight"], routed: &[], ..QWEN };

impl Layout {
    /// The tensor by which a file shows that it has this layout.
    pub fn first_name(&self) -> String {
        let (Self::Stacked([name, ..]) | Self::Fused([name, _]) | Self::Separate([name, ..])) =
            self;
        name.replace('#', "0")
    }
}
