import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_trt import DFlashError
from dflash_trt.text.prompt_files import read_prompts
from tests.support.strategies import json_values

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
        ("a", "Compare audio, text, and video\nOne, please\n", ["Compare audio, text, and video", "One, please"]),
        ("a.txt", 'id\tprompt\r\n1\tWhy?\r\n2\t"One, please."\r\n'.encode("utf-16"), ["Why?", "One, please."]),
        ("a.txt", "My list\nid\tprompt\n1\tWhy?\n", ["Why?"]),
        ("a.txt", "id,prompt\n1,Why?\n", ["Why?"]),
        ("a.txt", '{"a": 1} is this JSON?\nWhy?\n', ['{"a": 1} is this JSON?', "Why?"]),
        ("a", '["a"] and ["b"] differ how?', ['["a"] and ["b"] differ how?']),
        ("a.jsonl", '{"instruction": "Do.", "input": ""}\n{"instruction": "Do", "input": "it"}', ["Do.", "Do\n\nit"]),
        ("a.jsonl", '{"system": "Be brief.", "conversations": [{"from": "human", "value": "Hi"}]}', [CHAT]),
        ("a.csv", "system_prompt,question\nBe brief.,Hi\n,Yo\n", [CHAT, "Yo"]),
        (
            "a.jsonl",
            '{"instruction": "Hi", "history": [["Hi", "Yo"]]}',
            [[CHAT[1], {"role": "assistant", "content": "Yo"}, CHAT[1]]],
        ),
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
        ("a", "Compare audio, text, and video\nRed, green, or blue\n", "--prompts-format csv or"),
        ("a.txt", "id\ttask\n1\tWhy?\n", "looks like a table.*--prompts-format text"),
        ("a.txt", '{"prompt": "a"}\nWhy?\n', "line 2.*--prompts-format text"),
        ("a.txt", b"one\ncaf\xe9\n", "not UTF-8 text.*position 7"),
        ("a.txt", b"PK\x03\x04\x00\x00rest", "not a text file"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_bad_file_is_explained(read, name, content, message):
    with pytest.raises(DFlashError, match=message):
        read(name, content)


def test_a_long_line_is_read_while_the_format_is_in_doubt(read):
    csv.field_size_limit(131_072)  # the default, which any earlier read has raised
    prompts = ["Compare audio, text, and video", "a" * 200_000]
    assert read("a.txt", "\n".join(prompts)) == prompts


def test_the_format_can_be_given(tmp_path):
    (path := tmp_path / "a.csv").write_text("id, prompt\n1, Hi\n")
    assert [len(read_prompts(path, format)) for format in ("csv", "text")] == [1, 2]


def test_training_skips_some_bad_rows_and_says_where(tmp_path, caplog):
    good, bad = (
        '{"prompt": "Hi"}\n',
        '{"conversations": []}\n{"conversations": [{"from": "gpt", "value": "a"}]}\n{"pro\n',
    )
    (path := tmp_path / "a.jsonl").write_text(good * 4 + bad)
    assert len(read_prompts(path, skip_bad_rows=True)) == 4
    assert "Skipped 3 of 7 rows" in caplog.text and all(f"line {number}" in caplog.text for number in (5, 6, 7))
    path.write_text(good + bad)
    with pytest.raises(DFlashError, match="3 cannot be used"):
        read_prompts(path, skip_bad_rows=True)


def test_an_agents_tools_and_calls_are_kept(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
    record = {"messages": [CHAT[1], call, {"role": "tool", "content": "2"}], "tools": '[{"name": "f"}]'}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    (entry,) = read_prompts(path)
    assert entry.tools == [{"name": "f"}] and entry.prompt[1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}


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
