"""Chat templates render as in transformers."""

import json

import pytest

import ortgdn
from ortgdn.tokenizer import Tokenizer
from support.checkpoints import CHATML, edit_json

CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Åbo", "n": [1]}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Höhe <m> & Zeit"}}]
CHAT = [
    {"role": "system", "content": "Be brief.", "name": None},
    {"role": "user", "content": "é <b>"},
    {"role": "assistant", "content": "Asking. ", "reasoning": "hm", "tool_calls": [CALL]},
]
TEMPLATES = {
    "blocks and loops": """\
{% for message in messages %}
  {% if loop.index > 2 %}{% break %}{% endif %}
<{{ message.role }}>{{ message | tojson }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt and enable_thinking is not false %}<think>{% endif %}
""",
    "generation tags": "{% set x = 1 %}{% for m in messages %}{%- generation -%} {% set x = 2 %}"
    "{{ m.content }}{% endgeneration %}{{ x }}{% endfor %}",
    "defaults": "{{ tools is none }}{{ documents is none }}{{ bos_token is defined }}",
    "globals": "{{ strftime_now('%Y') | length }}{{ messages | tojson(indent=1, sort_keys=true) }}",
    "reasoning": "{% for m in messages %}{{ m.reasoning_content }}{{ m.thinking }}{% endfor %}",
}


def write_template(folder, text):
    (folder / "chat_template.jinja").write_text(text)


def assert_renders_as_transformers(folder, **variables):
    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    given = {"add_generation_prompt": "continue_final_message" not in variables} | variables
    expected = oracle.apply_chat_template(CHAT, tokenize=False, **given)
    assert Tokenizer(folder).render(CHAT, **variables) == expected
    return expected


@pytest.mark.parametrize("kind", TEMPLATES)
def test_templates_render_as_in_transformers(kind, checkpoint):
    write_template(checkpoint, TEMPLATES[kind])
    for variables in ({}, {"enable_thinking": False, "tools": TOOLS}):
        assert_renders_as_transformers(checkpoint, **variables)


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_the_last_message_can_be_continued(content, checkpoint):
    edit_json(
        checkpoint / "tokenizer_config.json", chat_template=CHATML.replace("m.content", content)
    )
    assert "Asking." in assert_renders_as_transformers(checkpoint, continue_final_message=True)


PARTS = [{"type": "text", "text": "One. "}, {"type": "text", "text": "Two "}, {"type": "image"}]
WITH_PARTS = """{% for m in messages %}<think>{{ m.reasoning_content }}</think>
{% if m.content is string %}{{ m.content }}{% else %}{{ m.content | join(attribute='text') }}\
{% endif %}<|im_end|>{% endfor %}"""


@pytest.mark.parametrize(
    ("last", "field"),
    [
        ({"content": PARTS}, True),
        ({"content": "", "reasoning_content": "First,"}, "reasoning_content"),
        ({"content": "x", "reasoning": "First, "}, "reasoning"),
        ({"content": "Once", "reasoning": "hm"}, "content"),
    ],
)
def test_any_text_field_can_be_continued(last, field, checkpoint):
    write_template(checkpoint, WITH_PARTS)
    chat = [CHAT[1], {"role": "assistant", **last}]
    before = json.dumps(chat)
    rendered = Tokenizer(checkpoint).render(chat, continue_final_message=field)
    assert json.dumps(chat) == before
    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(checkpoint)
    assert rendered == oracle.apply_chat_template(
        chat, tokenize=False, continue_final_message=field
    )


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"continue_final_message": "summary"}, "no text in its summary"),
        ({"continue_final_message": "reasoning"}, "drops the text"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "leaves no place"),
    ],
)
def test_what_cannot_be_continued(variables, message, checkpoint):
    write_template(checkpoint, CHATML)
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        Tokenizer(checkpoint).render(CHAT, **variables)


@pytest.mark.parametrize("place", ["list", "files"])
def test_tools_choose_their_own_template(place, checkpoint):
    if place == "list":
        named = [{"name": name, "template": name} for name in ("tool_use", "default")]
        edit_json(checkpoint / "tokenizer_config.json", chat_template=named)
    else:
        write_template(checkpoint, "default")
        (checkpoint / "additional_chat_templates").mkdir()
        (checkpoint / "additional_chat_templates/tool_use.jinja").write_text("tool_use")
    assert assert_renders_as_transformers(checkpoint, tools=TOOLS) == "tool_use"
    for _ in range(2):  # into a new folder, and over an earlier export
        report = ortgdn.export(checkpoint, checkpoint.with_name("onnx"), device="cpu", check=False)
        tokenizer = Tokenizer(report.folder)
        assert (tokenizer.render(CHAT), tokenizer.render(CHAT, tools=TOOLS)) == (
            "default",
            "tool_use",
        )


def test_arguments_may_be_json_text(checkpoint):
    write_template(checkpoint, "{{ messages[0].tool_calls[0].function.arguments | items | list }}")
    call = {"function": {"name": "tide", "arguments": '{"port": "Åbo"}'}}
    rendered = Tokenizer(checkpoint).render([{"role": "assistant", "tool_calls": [call]}])
    assert rendered == "[('port', 'Åbo')]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ raise_exception('No user turn') }}", "No user turn"),
        ("{% if %}", "template failed"),
    ],
)
def test_templates_run_in_a_sandbox(text, message, checkpoint):
    write_template(checkpoint, text)
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        Tokenizer(checkpoint).render(CHAT)
