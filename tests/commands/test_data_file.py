import json

import pytest

from trl_lens.cli.data_file import read_examples

EXAMPLES = [
    {"prompt": "Café?\u2028", "completion": "Oui"},
    {"prompt": "1 + 1", "completion": "=2"},
]
LINES = [json.dumps(example, ensure_ascii=False) for example in EXAMPLES]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n\n  " + " \n\n".join(LINES) + "\n\n",
        json.dumps(EXAMPLES, indent=2),
        "\n".join(json.dumps(example, indent=2) for example in EXAMPLES),
        "\n".join(json.dumps({"id": n} | example) for n, example in enumerate(EXAMPLES)),
    ],
    ids=["clean", "windows", "blank lines", "array", "indented", "more fields"],
)
def test_files_as_people_save_them(text, tmp_path):
    (tmp_path / "data").write_bytes(text.encode())
    assert read_examples(tmp_path / "data") == EXAMPLES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no examples"),
        (LINES[0].encode("utf-16"), "save it as UTF-8"),
        (f"{LINES[0]}\n\n{LINES[1][:-1]}".encode(), "line 3, is not JSON"),
        (b"prompt,completion\na,b", "line 1, is not JSON"),
        (
            b'{"question": "a", "answer": "b"}',
            "has the fields question, answer.*prompt, completion",
        ),
        (f'{LINES[0]}\n{{"prompt": "a"}}'.encode(), "line 2, has no completion"),
        (b'[{"text": "a"}, {"text": 5}]', "item 2: text must be text"),
    ],
)
def test_a_wrong_file_names_the_cause(content, message, tmp_path):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_examples(tmp_path / "data")
