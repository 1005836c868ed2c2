"""Tokenizer folders as trainers save them, and what we and transformers make of them."""

import json
import shutil

from engine import MediaOptions
from engine.inputs.processor import InputProcessor
from tests.support.paths import POCKET


def saved(folder, template=None, change=None, **config):
    """The pocket model's tokenizer. `change` edits tokenizer.json's content."""
    folder.mkdir(exist_ok=True)
    content = json.loads((POCKET / "model" / "tokenizer.json").read_bytes())
    if change:
        change(content)
    (folder / "tokenizer.json").write_text(json.dumps(content))
    stated = json.loads((POCKET / "model" / "tokenizer_config.json").read_bytes())
    (folder / "tokenizer_config.json").write_text(json.dumps(stated | config))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def saved_model(folder, template=None, change=None):
    return saved(shutil.copytree(POCKET / "model", folder / "model"), template, change)


def adding(*names, **flags):
    """A change that adds tokens, which are not special unless `flags` say so."""

    def change(content):
        for id, name in enumerate(names, len(content["model"]["vocab"])):
            token = content["added_tokens"][0] | {"id": id, "content": name, "special": False} | flags
            content["added_tokens"].append(token)

    return change


def reference_tokenizer(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def reference_ids(folder, messages, **options):
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    return reference_tokenizer(folder).apply_chat_template(messages, **options)["input_ids"]


def our_ids(tokenizer, format, prompt):
    processor = InputProcessor(tokenizer, format, None, 4096, tokenizer.size, False, None)
    return processor.process(prompt, MediaOptions()).ids
