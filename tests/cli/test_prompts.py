"""Prompt files as people save them, and chat templates."""

import pytest
import tokenizers

from jaxattn.cli._prompts import as_chat, as_plain, read_prompts
from jaxattn.models import Checkpoint
from tests.models.checkpoints import write_byte_tokenizer, write_llama_2_tokenizer, write_tiny

PROMPTS = ["Café\u2028au lait: ", '  {"a": 1}']
FILES = {
    "p.txt": "\n\n".join(PROMPTS) + "\n",
    "p.JSONL": '"Café\u2028au lait: "\n \n{"id": 2, "prompt": "  {\\"a\\": 1}"}',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"]
)
def test_files_give_the_same_prompts(tmp_path, name, newline, encoding):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert read_prompts(str(tmp_path / name)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", b"one\r\ncaf\xe9", "line 2 .* Save it as UTF-8"),
        ("p.txt", b"\xef\xbb\xbfa\rb\n\xe9", "line 3 .* is not utf-8"),
        ("p.txt", "one\r\ntwo".encode("utf-16")[:-1], "line 2 .* is not utf-16"),
        ("p.txt", "\u4e2d one".encode("utf-16-le"), "NUL"),
        ("p.txt", b"one\0two", "NUL"),
        ("p.txt", b" \n", "no prompts"),
        ("p.csv", b"id,prompt", r"text or \.jsonl"),
        ("p.jsonl", b'"one"\n{"text": "two"}', "line 2 .* no prompt"),
        ("p.jsonl", b"one", "line 1 .* Expecting value"),
        ("p.jsonl", b'"\\ud800"', "line 1 .* character 1"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompts(str(tmp_path / name))


def test_joined_files_and_a_replacement_character(tmp_path):
    data = "one\ufffd\n".encode("utf-8-sig") + "two\n\x1a".encode("utf-8-sig")
    (tmp_path / "p.txt").write_bytes(data)
    assert read_prompts(str(tmp_path / "p.txt")) == ["one\ufffd", "two"]


def test_chat_templates(tmp_path):
    tokenizer = Checkpoint(write_byte_tokenizer(write_tiny(tmp_path))).load_tokenizer()
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    tokenizer.chat_template = turns + "{% if add_generation_prompt %}bot:{% endif %}"
    assert as_chat(tokenizer, "{{ 1 }}", None) == tokenizer.encode("user:{{ 1 }};bot:")
    assert as_chat(tokenizer, "hi", "Be") == tokenizer.encode("system:Be;user:hi;bot:")
    for template, message in [
        ("{{ raise_exception('No system role') }}", "failed: No system role"),
        ("{{ messages[-1].content }}", "drops the system prompt"),
    ]:
        tokenizer.chat_template = template
        with pytest.raises(ValueError, match=message):
            as_chat(tokenizer, "hi", "Be")


def test_a_start_or_end_token_in_the_text_is_not_added_again(tmp_path):
    tokenizer = Checkpoint(write_llama_2_tokenizer(write_tiny(tmp_path))).load_tokenizer()
    assert as_plain(tokenizer, "a") == as_plain(tokenizer, "<s>a") == [1, 7]
    assert as_plain(tokenizer, "a<s>") == [1, 7, 1]
    ending = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = ending
    assert as_plain(tokenizer, "a") == as_plain(tokenizer, "a</s>") == [7, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_chat_template_as_editors_save_it(tmp_path, encoding, newline):
    folder = write_llama_2_tokenizer(write_tiny(tmp_path))
    template = "{{ bos_token }}{{ messages[0].content }}\nb\n"
    (folder / "chat_template.jinja").write_text(template, encoding, newline=newline)
    assert as_chat(Checkpoint(folder).load_tokenizer(), "a", None) == [1, 7, 10, 5]
