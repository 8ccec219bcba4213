"""What is published beside a model's weights. It travels with the model, in its metadata."""

from __future__ import annotations

import json
import warnings
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from neonish.models.hub.families import FAMILIES, Family
from neonish.models.hub.repository import Location, Repository, json_object
from neonish.models.hub.settings import Settings
from neonish.models.hub.tokenizer_files import read_tokenizer
from neonish.models.resnet import RESNETS

if TYPE_CHECKING:
    from neonish.models.model import Model

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
#: The files that are kept, by the kind of model.
_FILES = {
    "encoder": _TOKENIZER_FILES,
    "decoder": (*_TOKENIZER_FILES, "generation_config.json", "chat_template.jinja"),
    "vision": ("preprocessor_config.json",),
    "resnet": (),
}
#: What a tokenizer was saved as before there was tokenizer.json.
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json")
SMALL_FILES = frozenset(_VOCABULARIES).union(*_FILES.values())


@dataclass
class PretrainedInfo:
    """A model's repository, commit and config.json, and the text of its other small files."""

    name: str
    revision: str | None
    config: dict[str, Any]
    files: dict[str, str]
    #: The keys in `state_dict` of what the repository did not have: a new head.
    new_weights: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, model: Model) -> PretrainedInfo | None:
        """That of a model from `pretrained`, or from a checkpoint of one."""
        stored = model.metadata.get("pretrained", {})
        match stored:
            case {"name": str(name), "config": dict(config), "files": dict(files)}:
                new = stored.get("new_weights", [])
                return cls(name, stored.get("revision"), config, files, new)
        return None

    @classmethod
    def read(cls, name: Location | Repository, revision: str | None = None) -> PretrainedInfo:
        """That of a repository or a folder. No weights are fetched."""
        repository = Repository.of(name, revision)
        was_warned = bool(repository.unreached)
        config = {k: v for k, v in repository.config.items() if k != "_name_or_path"}
        info = cls(repository.name, repository.revision, config, {})
        info._keep(repository, _FILES[info.kind])
        if info.kind in ("encoder", "decoder") and "tokenizer.json" not in info.files:
            info._keep(repository, _VOCABULARIES)
        if repository.unreached and not was_warned:
            warnings.warn(
                f"the Hugging Face hub cannot be reached, so {info.name} is loaded without these "
                f"files, if it has them: {', '.join(repository.unreached)}",
                stacklevel=2,
            )
        return info

    def _keep(self, repository: Repository, files: tuple[str, ...]) -> None:
        for file in files:
            if path := repository.optional(file):
                try:
                    self.files[file] = path.read_text("utf-8-sig")
                except UnicodeDecodeError as error:
                    raise ValueError(f"{path} is not UTF-8 text: {error}") from None

    def attach(self, model: Model) -> None:
        model.metadata["pretrained"] = asdict(self)

    def published_files(self) -> dict[str, str]:
        """Those `files` whose names are known. Another name in a checkpoint could be any path."""
        known = (*_FILES[self.kind], *_VOCABULARIES)
        return {file: self.files[file] for file in known if file in self.files}

    def json(self, file: str) -> dict[str, Any]:
        """The contents of one of the `files`, or nothing if it is not among them."""
        return json_object(self.files.get(file, "{}"), f"the {file} of {self.name}")

    @property
    def family(self) -> Family:
        if (kind := str(self.config.get("model_type"))) not in FAMILIES:
            raise ValueError(f"{self.name} is not a transformer that pretrained() knows")
        return FAMILIES[kind]

    @property
    def settings(self) -> Settings:
        return self.family.settings(self.name, self.config)

    @property
    def kind(self) -> str:
        """One of "encoder", "decoder", "vision" and "resnet"."""
        is_resnet = str(self.config.get("architecture")) in RESNETS
        return "resnet" if is_resnet else self.family.kind

    @property
    def max_length(self) -> int:
        """The most tokens that the model takes."""
        settings = self.settings
        skipped = (settings.token("pad_token_id") or 0) + 1 if self.family.offset_positions else 0
        return settings.size("max_position_embeddings", least=skipped + 1) - skipped

    @property
    def takes_token_types(self) -> bool:
        """True if the token types of a sentence pair make a difference."""
        return "type_vocab_size" in self.family.defaults and self.settings["type_vocab_size"] > 1

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The ids at which generation stops."""
        given = self.json("generation_config.json").get("eos_token_id")
        given = self.settings["eos_token_id"] if given is None else given
        ids = given if isinstance(given, list) else [] if given is None else [given]
        if any(type(one) is not int for one in ids):
            raise ValueError(f"{self.name} has eos_token_id={given!r}, which are not token ids")
        return tuple(ids)

    def add_end_token(self, token: int) -> None:
        config = self.json("generation_config.json") | {"eos_token_id": [*self.end_tokens, token]}
        self.files["generation_config.json"] = json.dumps(config, indent=2)

    @property
    def chat_template(self) -> str | None:
        """The Jinja source. Of several named templates, it is the default one."""
        given = self.files.get("chat_template.jinja")
        given = given or self.json("tokenizer_config.json").get("chat_template")
        for entry in given if isinstance(given, list) else ():
            match entry:
                case {"name": "default", "template": str(template)}:
                    return template
        return given if isinstance(given, str) else None

    @property
    def special_tokens(self) -> dict[str, str]:
        """Such as {"eos_token": "</s>"}, which chat templates refer to."""
        named = self.json("special_tokens_map.json") | self.json("tokenizer_config.json")
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        return {k: v for k, v in texts.items() if k.endswith("_token") and isinstance(v, str)}

    def tokenizer(self) -> Any:
        """The model's `tokenizers.Tokenizer`, set to neither pad nor truncate."""
        return read_tokenizer(self)


def tokenizer_of(model: Model) -> Any:
    """The `tokenizers.Tokenizer` of a model from `pretrained`, or of a checkpoint of one.

    It neither pads nor truncates.
    """
    if not hasattr(model, "metadata"):
        raise TypeError(f"tokenizer_of takes a model from pretrained(), not {model!r:.80}")
    if (info := PretrainedInfo.of(model)) is None:
        raise ValueError("tokenizer_of: the model does not come from pretrained()")
    return info.tokenizer()
