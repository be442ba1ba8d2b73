"""Makes testdata/tiny-llama: one random Llama in both formats, and the logits transformers gives.

    pip install torch transformers gguf
    python scripts/models/make_tiny_llama.py

Everything that a loader or a kernel could get wrong is made to matter: heads are grouped, the
heads together are wider than the model, the output is not tied, norms are far from 1, attention is
far from uniform, and all three bands of Llama 3.1's RoPE scaling turn within the test's positions.
"""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.numpy import save_file
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import (
    GenerationConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

OUT = Path(__file__).resolve().parents[2] / "testdata" / "tiny-llama"

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE = 2, 96, 128, 4, 2, 64
VOCAB, CONTEXT, POSITIONS = 320, 1024, 300
EPSILON, ROPE_BASE = 1e-5, 10_000.0
ROPE_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}

BOS, EOS, START_OF_TURN, END_OF_TURN = SPECIAL = [
    "<|begin|>",
    "<|finish|>",
    "<|turn|>",
    "<|over|>",
]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}
        {{ raise_exception('A system message must come first.') }}
    {% endif %}
<|turn|>{{ message.role }}
{{ message.content | trim }}<|over|>
{% endfor %}
{% if add_generation_prompt %}
<|turn|>assistant
{% endif %}
"""
TEXT = """\
A quern is a pair of stones for grinding grain by hand. The lower stone stays still, and the upper
one turns on it. Grain goes in through the eye in the middle, and the flour comes out at the rim.
It's slow work: 1,250 turns might fill a bowl, and then the miller's arm needs a rest.

In Norwegian the word is "kvern", and a water mill stood beside the stream on many a farm in Sørlandet.
In Japanese it is 石臼. The stones wear smooth, so the grooves in them are cut again in the spring.
Who turns the stone today? Mostly nobody: a motor does it, at 120 turns a minute.
"""

GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def make_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, SPECIAL.index(BOS))]
    )
    return tokenizer


def make_model() -> LlamaForCausalLM:
    config = LlamaConfig.from_dict(
        {
            "vocab_size": VOCAB,
            "hidden_size": WIDTH,
            "intermediate_size": HIDDEN,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "max_position_embeddings": CONTEXT,
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_theta": ROPE_BASE, **ROPE_SCALING},
            "tie_word_embeddings": False,
            "bos_token_id": SPECIAL.index(BOS),
            "eos_token_id": SPECIAL.index(EOS),
        }
    )
    model = LlamaForCausalLM(config)
    rng = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        shape = tuple(parameter.shape)
        if len(shape) == 1:
            values = rng.uniform(0.5, 1.5, shape)
        elif "embed_tokens" in name:
            values = rng.normal(0, 1, shape)
        else:
            # Attention scores get a spread of about 2.
            gain = 1.4 if "q_proj" in name or "k_proj" in name else 1.0
            values = rng.normal(0, gain / np.sqrt(shape[1]), shape)
        # Rounded so that the F16 files hold exactly the weights that gave the logits.
        parameter.data = torch.from_numpy(values.astype(np.float16).astype(np.float32))
    model.generation_config = GenerationConfig.from_dict(
        {"eos_token_id": [SPECIAL.index(EOS), SPECIAL.index(END_OF_TURN)]}
    )
    return model


def write_expected(model: LlamaForCausalLM, tokenizer: Tokenizer) -> None:
    tokens = tokenizer.encode(TEXT).ids
    if len(tokens) < POSITIONS:
        raise ValueError(f"the text has {len(tokens)} tokens, and needs {POSITIONS}")
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0].numpy()
    expected = {"tokens": np.array(tokens, np.uint32), "logits": logits}
    save_file(expected, OUT / "expected.safetensors", metadata={"text": TEXT})


def write_gguf(model: LlamaForCausalLM, tokenizer: Tokenizer) -> None:
    writer = gguf.GGUFWriter(OUT / "tiny-llama.gguf", "llama", split_max_tensors=12)
    writer.add_name("tiny-llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_rope_dimension_count(HEAD_SIZE)

    ids = tokenizer.get_vocab()
    spellings = sorted(ids, key=lambda token: ids[token])
    kinds = [
        gguf.TokenType.CONTROL if token in SPECIAL else gguf.TokenType.NORMAL
        for token in spellings
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(spellings)
    writer.add_token_types(kinds)
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(SPECIAL.index(BOS))
    writer.add_eos_token_id(SPECIAL.index(EOS))
    writer.add_eot_token_id(SPECIAL.index(END_OF_TURN))
    writer.add_chat_template(CHAT_TEMPLATE)

    # GGUF holds the scaling as a divisor for each frequency.
    unscaled = ROPE_BASE ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    scaled = model.get_buffer("model.rotary_emb.inv_freq").numpy()
    writer.add_tensor("rope_freqs.weight", (unscaled / scaled).astype(np.float32))
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:
            # transformers pairs value i of a head with i + HEAD_SIZE / 2, and GGUF pairs neighbours.
            values = (
                values.reshape(-1, 2, HEAD_SIZE // 2, WIDTH)
                .swapaxes(1, 2)
                .reshape(-1, WIDTH)
            )
        gguf_name = name
        for old, new in GGUF_NAMES.items():
            gguf_name = gguf_name.replace(old, new)
        writer.add_tensor(
            gguf_name, values.astype(np.float32 if values.ndim == 1 else np.float16)
        )

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_hf(model: LlamaForCausalLM, tokenizer: Tokenizer) -> None:
    halved = {
        name: parameter.detach().half() for name, parameter in model.named_parameters()
    }
    model.save_pretrained(OUT / "hf", state_dict=halved, max_shard_size="350KB")
    wrapper = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS
    )  # type: ignore[no-untyped-call]
    wrapper.chat_template = CHAT_TEMPLATE
    wrapper.save_pretrained(OUT / "hf")


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir(parents=True)
    model, tokenizer = make_model(), make_tokenizer()
    write_expected(model, tokenizer)
    write_gguf(model, tokenizer)
    write_hf(model, tokenizer)


if __name__ == "__main__":
    main()
