"""Chat templates give the text that Transformers does, and stay within their limits."""

import pytest

from mstrain import ModelError
from mstrain.formats import chat
from mstrain.formats.vocabulary import Vocabulary

MESSAGES = [{"role": "user", "content": " <é> "}, {"role": "assistant", "content": "b"}]


def render(template, **options):
    return chat.render_chat(Vocabulary(None, template, {"eos_token": "</s>"}), MESSAGES, **options)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}\n  {% if 1 %}\n{{ m.content | trim + eos_token }}{% endif %}{% endfor %}", "<é></s>b</s>"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": " <é> "}'),
        ("{% for m in messages %}{{ loop.length }}{{ loop.last }}{% break %}{% endfor %}", "2False"),
        ("{% for a, b in [(1, 2)] %}{% generation %}{{ a ~ b }}{% endgeneration %}{% endfor %}", "12"),
        ("{% set n = namespace(a=1) %}{% set n.a = n.a * 3 % 2 %}{{ n.a }}{{ tools is none }}{{ bos_token }}", "1True"),
        ("{% set a | upper | trim %} x{% endset %}{% filter lower | trim %}{{ a }} {% endfilter %}{{ a }}", "xX"),
        ("{{ messages | map(attribute='role') | join(', ') }} {{ strftime_now('%Y') | length }}", "user, assistant 4"),
        ("{% if add_generation_prompt %}go{% endif %}{% for m in nothing %}a{% endfor %}", "go"),
    ],
)  # fmt: skip
def test_text(template, expected):
    assert render(template, add_generation_prompt=True) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "seconds"),
        ("{% for a in range(9999) %}{{ 'a' * 999 }}{% endfor %}", "characters"),
        ("{{ 'a' * 10**7 }}", "characters"),
        ("{{ 'a'.ljust(10**7) }}", "characters"),
        ("{{ 'a' | center(9999999) }}", "characters"),
        ("{% set n = namespace(a='a') %}{% for i in range(24) %}{% set n.a = n.a ~ n.a %}{% endfor %}", "characters"),
        ("{{ 9 ** 99999 }}", "bits"),
        ("{{ messages.append(1) }}", "no template may"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "no template may"),
        ("{% if %}", "damaged"),
    ],
)
def test_limits(template, message, monkeypatch):
    monkeypatch.setattr(chat, "MOST_SECONDS", 0.05 if message == "seconds" else 10)
    with pytest.raises(ModelError, match=message):
        render(template)


def test_refusals():
    with pytest.raises(ValueError, match="refuses them: roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(ValueError, match="no chat template"):
        render(None)
