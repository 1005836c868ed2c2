"""Messages, templates and ways to render them, for the tests of Gemma 4's prompts."""

from engine import Message, Tool, ToolCall
from engine.models.gemma4.template import choose_format
from engine.text.tokenizer import Tokenizer
from tests.support.saved_tokenizers import saved
from tests.support.text import FORMAT, ask, spelled

USER = Message("user", "Hi.")
CALL = Message("assistant", tool_calls=(ToolCall("f", {"b": [1.5, None], "A": {"c": "x"}}, "1"),))
RESULT = Message("tool", "ok", tool_call_id="1")
START = "<bos><|turn>user\nHi.<turn|>\n<|turn>model\n"
LOOP = "<|tool_call>call:f{A:{c:`x`},b:[1.5,null]}<tool_call|><|tool_response>response:f{value:`ok`}<tool_response|>"


def render(*messages, **options):
    """With a backtick for the quote token."""
    return spelled(FORMAT.render(ask(*messages, **options))).replace('<|"|>', "`")


def declared(parameters, description="D"):
    return render(tools=(Tool("f", description, parameters),)).split("<|tool>")[1].split("<tool|>")[0]


def shown(schema, **root):
    text = declared({"type": "object", "properties": {"p": schema}, **root})
    return text.removeprefix("declaration:f{description:`D`,parameters:{properties:{p:")[: -len("},type:`OBJECT`}}")]


# It writes the same as Google's for tools whose parameters are required strings.
FULL = r"""
{%- macro quoted(text) %}<|"|>{{ text }}<|"|>{% endmacro %}
{{- bos_token }}
{%- set system = messages[0].content | trim if messages[0].role == 'system' else '' %}
{%- if system or tools or enable_thinking %}
    {{- '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking else '') ~ system }}
    {%- for f in (tools or []) | map(attribute='function') %}
        {{- '<|tool>declaration:' ~ f.name ~ '{description:' ~ quoted(f.description) ~ ',parameters:{properties:{' }}
        {%- for name, p in f.parameters.properties.items() %}
            {{- name ~ ':{description:' ~ quoted(p.description) ~ ',type:' ~ quoted('STRING') ~ '}' }}
        {%- endfor %}
        {{- '},required:[' ~ quoted(f.parameters.required[0]) ~ '],type:' ~ quoted('OBJECT') ~ '}}<tool|>' }}
    {%- endfor %}
    {{- '<turn|>\n' }}
{%- endif %}
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'tool' %}
        {{- '<|tool_response>response:' ~ m.name ~ '{value:' ~ quoted(m.content) ~ '}<tool_response|>' }}
        {%- continue %}
    {%- endif %}
    {{- '<|turn>' ~ m.role | replace('assistant', 'model') ~ '\n' }}
    {%- if loop.last and m.reasoning_content %}{{ '<|channel>thought\n' ~ m.reasoning_content }}<channel|>{% endif %}
    {%- for part in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}
        {{- part.text | trim if part.type == 'text' else '<|' ~ part.type ~ '|>' }}
    {%- endfor %}
    {%- for f in m.tool_calls | default([]) | map(attribute='function') %}
        {{- '<|tool_call>call:' ~ f.name ~ '{' }}
        {%- for name, value in f.arguments.items() %}{{ name }}:{{ quoted(value) }}{% endfor %}
        {{- '}<tool_call|>' }}
    {%- else %}
        {{- '<turn|>\n' }}
    {%- endfor %}
{%- endfor %}
{{- '<|turn>model\n' if add_generation_prompt and messages[-1].role != 'tool' else '' }}"""
TEXT_ONLY = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{{ m.content | trim }}<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
).replace("}}\n", "}}{{ '\\n' }}")
ALPACA = (
    "{{ bos_token }}{% for m in messages %}### {{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}### assistant:{% endif %}"
)
WITH_A_RULE = FULL.replace("else '' %}\n{%- if system", "else 'Be a pirate.' %}\n{%- if system")


def chosen(folder, template):
    tokenizer = Tokenizer(saved(folder, template))
    return tokenizer, choose_format(tokenizer, folder)
