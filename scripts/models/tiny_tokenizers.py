"""The tokenizers of the models that make_tiny_families.py makes."""

import io
import json
import shutil
from pathlib import Path

import make_tiny_llama as llama
import sentencepiece
import transformers
from tiny_settings import GEMMA_VOCAB, VOCAB
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

GEMMA_SPECIAL = [
    "<pad>",
    "<eos>",
    "<bos>",
    "<unk>",
    "<mask>",
    "<start_of_turn>",
    "<end_of_turn>",
]
# Gemma's vocabulary has runs of spaces and of newlines as tokens that match whole.
GEMMA_WHOLE = ["\n", "\n\n", "▁▁", "▁▁▁▁", "<b>"]
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>{{ message.role }}\n"
    "{{ message.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
GEMMA_SAMPLE = llama.TEXT + "  if x:\n\n\n       <b>the stone</b>\t🙂 "

HARMONY_SPECIAL = ["<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
GPT4O_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
HARMONY_SAMPLE = "it's IT'LL aB HTTPServer 12345 e\u0301x 石A:\n/a.//\r\n\n   b\t"


def write_tokenizer(family: str, folder: Path) -> tuple[str, list[int]] | None:
    """Where a family has a kind of its own, returns a sample text and its ids."""
    if family.startswith("gemma"):
        return GEMMA_SAMPLE, write_sentencepiece_tokenizer(folder)
    if family == "gpt-oss":
        return HARMONY_SAMPLE, write_harmony_tokenizer(folder)
    write_byte_level_tokenizer(folder)
    return None


def write_byte_level_tokenizer(folder: Path) -> None:
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        shutil.copy(llama.OUT / "hf" / name, folder)


def write_sentencepiece_tokenizer(folder: Path) -> list[int]:
    """Trains one with Gemma's settings. Returns SentencePiece's own ids for the sample."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(llama.TEXT.splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=GEMMA_VOCAB,
        byte_fallback=True,
        split_digits=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=GEMMA_SPECIAL[4:] + GEMMA_WHOLE,
        **{f"{role}_id": i for i, role in enumerate(["pad", "eos", "bos", "unk"])},
        eos_piece="<eos>",
        bos_piece="<bos>",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    tokenizer = transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": GEMMA_SPECIAL[5:]})
    tokenizer.chat_template = GEMMA_TEMPLATE
    tokenizer.save_pretrained(folder)
    # The converter takes the kinds of tokens from here, where Google's files list them.
    config = json.loads((folder / "tokenizer_config.json").read_text())
    del config["vocab_file"]
    config["added_tokens_decoder"] = {
        str(i): {"content": token, "special": token in GEMMA_SPECIAL}
        for i, token in enumerate(GEMMA_SPECIAL + GEMMA_WHOLE)
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
    processor = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    return list(processor.encode(GEMMA_SAMPLE))


def write_harmony_tokenizer(folder: Path) -> list[int]:
    """It merges the sample's neighbouring characters, so a wrong cut changes the ids."""
    spell_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = spell_bytes
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=HARMONY_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pairs = [HARMONY_SAMPLE[i : i + 2] for i in range(len(HARMONY_SAMPLE))]
    tokenizer.train_from_iterator(pairs, trainer)
    split = pre_tokenizers.Split(Regex(GPT4O_PATTERN), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, spell_bytes])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|return|>"
    )
    wrapped.save_pretrained(folder)
    return list(tokenizer.encode(HARMONY_SAMPLE).ids)
