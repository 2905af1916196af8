import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_trt import DFlashError
from dflash_trt.prompts import read_prompts
from tests.strategies import json_values

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def write_and_read(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [entry.prompt for entry in read_prompts(folder / name)]

    return write_and_read


def saved_as(kind, prompts, key):
    records = [{"id": number, key: prompt} for number, prompt in enumerate(prompts)]
    if kind == "jsonl":
        return "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records) + "\n"
    if kind == "json":
        return json.dumps(records, indent=len(prompts) % 2 or None)
    text = io.StringIO()
    writer = csv.DictWriter(text, ["id", key], delimiter=";" if len(prompts) % 2 else ",", lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


@given(
    st.lists(
        st.text('ab ,;"\n{[é日😀\u2028\\', min_size=1, max_size=12).map(lambda text: f"x{text}x"),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(["jsonl", "json", "csv"]),
    st.sampled_from(["prompt", "question", "text", "Prompt"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_however_it_is_saved_it_reads_the_same(read, prompts, kind, key, encoding, newline, named):
    content = saved_as(kind, prompts, key).replace("\n", newline).encode(encoding)
    assert read(f"file.{kind}" if named else "file", content) == prompts


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "prompt\n\n  [urgent] one, two \n{x} is a set\n", ["prompt", "[urgent] one, two", "{x} is a set"]),
        ("a.txt", '{"prompt": "Hi"}\n', ["Hi"]),
        ("a", "What is a prompt, really?\n", ["What is a prompt, really?"]),
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.json", '{\n "prompt": "Hi"\n}', ["Hi"]),
        ("a.jsonl", '{"prompt_ids": [1, 2], "prompt": "Hi"}\n\ufeff{"turns": ["first", "second"]}', [[1, 2], "first"]),
        ("a.jsonl", json.dumps({"messages": CHAT}), [CHAT]),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}', [CHAT[1:]]),
        (
            "a.jsonl",
            '{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}',
            [CHAT[1:]],
        ),
        ("a.csv", "sep=;\nMy prompts;\n\nid; Question \n1;a, b\n;\n", ["a, b"]),
        ("a.tsv", "prompt\none, two\n", ["one, two"]),
        ("a.jsonl", json.dumps([[{**CHAT[0], "role": "developer"}, CHAT[1]]]), [CHAT]),
        ("a.tsv", "text\tlabel\nHi\t1\n", ["Hi"]),
    ],
)
def test_forms(read, name, content, expected):
    assert read(name, content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"input": "b"}\n', "line 2 has none of the keys"),
        ("a.jsonl", '{"prompt": " "}', "line 1: `prompt`"),
        ("a.jsonl", '{"prompt_ids": [1, -2]}', "line 1: `prompt_ids`"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: each message"),
        ("a.jsonl", '{"prompt": ' + "[" * 50_000, "nested"),
        ("a.jsonl", " \n", "no prompts"),
        ("a.json", '[{"prompt": "a"},\n 5]', "item 2"),
        ("a.csv", "name,age\na,3\n", "no column of prompts"),
        ("a.csv", "task,kind\nWhy?,question\nWrite,poem\n", "no column of prompts"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "Hi"}]}', "line 1: the role 'usr'"),
        ("a.jsonl", json.dumps({"messages": CHAT[:1]}), "no message from the user"),
        ("a.csv", "prompt\na\nb, c\n", "line 3 has more cells"),
        ("a.csv", 'prompt\na\n"b\nc\n', "line 3: not valid CSV"),
        ("a.txt", b"one\ncaf\xe9\n", "not UTF-8 text.*position 7"),
        ("a.txt", b"PK\x03\x04\x00\x00rest", "not a text file"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_bad_file_is_explained(read, name, content, message):
    with pytest.raises(DFlashError, match=message):
        read(name, content)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(DFlashError, match="over the limit"):
        read_prompts(tmp_path / "big.txt")


records = st.dictionaries(st.sampled_from(["prompt", "messages", "prompt_ids", "turns", "conversations"]), json_values)


@given(
    st.sampled_from(["a", "a.csv", "a.jsonl"]),
    st.binary(max_size=30) | st.text('prompt,"\n{}[]:1', max_size=30) | records.map(json.dumps),
)
def test_anything_else_gives_prompts_or_a_message(read, name, content):
    try:
        prompts = read(name, content)
    except DFlashError as error:
        assert name in str(error)
    else:
        assert prompts and all(prompt and isinstance(prompt, str | list) for prompt in prompts)
