"""A folder's tokenizer, chat template and special tokens."""

from typing import Any

from mstrain.errors import ModelError
from mstrain.formats.hugging_face.folder import Folder, library
from mstrain.formats.hugging_face.settings import Settings
from mstrain.formats.vocabulary import Vocabulary

TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
SPECIAL_TOKENS, GENERATION_CONFIG, WORDS = "special_tokens_map.json", "generation_config.json", "vocab.txt"
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_MOST_BYTES = 2**28


def read_vocabulary(folder: Folder, config: Settings, max_length: int) -> Vocabulary:
    settings = folder.settings(TOKENIZER_CONFIG)
    special = _special_tokens(folder.settings(SPECIAL_TOKENS)) | _special_tokens(settings)
    tokenizer = None
    if (text := folder.text(TOKENIZER, _MOST_BYTES)) is not None:
        tokenizer = _parsed(text)
    elif (text := folder.text(WORDS, _MOST_BYTES)) is not None:
        special = _BERT_TOKENS | special
        tokenizer = _word_pieces(text, settings, special)
    end_ids: list[int] = []
    for source in (folder.settings(GENERATION_CONFIG), config):
        end_ids = end_ids or list(source.each("eos_token_id", Settings.count, minimum=0))
    if tokenizer and "eos_token" in special and (end := tokenizer.token_to_id(special["eos_token"])) is not None:
        end_ids.append(end)
    template = folder.text(CHAT_TEMPLATE) or _template(settings)
    return Vocabulary(tokenizer, template, special, tuple(dict.fromkeys(end_ids)), max_length)


def _special_tokens(settings: Settings) -> dict[str, str]:
    """Each is a text, or an object with the text as its `content`."""
    return {
        role: settings.section(role).text("content") if isinstance(settings.values[role], dict) else settings.text(role)
        for role in filter(settings.has, _ROLES)
    }


def _template(settings: Settings) -> str | None:
    """Of a list of named templates, the default."""
    if not isinstance(settings.values.get("chat_template"), list):
        return settings.text("chat_template", "") or None
    named = {each.text("name"): each.text("template") for each in settings.each("chat_template", Settings.section)}
    return named.get("default")


def _parsed(text: str) -> Any:
    tokenizers = library("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises plain Exceptions, and for some damage Rust's panic.
        raise ModelError(f"{TOKENIZER} is damaged: {error}") from error
    # The file holds the settings of its last use, which Transformers does not apply either.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _word_pieces(text: str, settings: Settings, special: dict[str, str]) -> Any:
    """BERT's tokenizer, from its list of words."""
    tokenizers = library("tokenizers")
    settings.require(do_basic_tokenize=True, never_split=None)
    if not (kind := settings.text("tokenizer_class", "BertTokenizer")).startswith(("BertTok", "DistilBertTok")):
        raise settings.error(f"a {kind} cannot be built from {WORDS} alone. Save it as {TOKENIZER} with Transformers.")
    ids = {word.removesuffix("\r"): index for index, word in enumerate(text.removesuffix("\n").split("\n"))}
    if missing := [special[role] for role in ("unk_token", "sep_token", "cls_token") if special[role] not in ids]:
        raise ModelError(f"{WORDS} lacks {', '.join(missing)}")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=special["unk_token"]))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
        strip_accents=settings.flag("strip_accents") if settings.has("strip_accents") else None,
        lowercase=settings.flag("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    ends = [(special[role], ids[special[role]]) for role in ("sep_token", "cls_token")]
    tokenizer.post_processor = tokenizers.processors.BertProcessing(*ends)
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    tokenizer.add_special_tokens([token for token in special.values() if token in ids])
    return tokenizer
