import pytest

from tests.text.prompt_files import read_prompts

PROMPTS = ["Why, é?", 'A "poem"\nof; two lines']


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", 'id,prompt\n1,"Why, é?"\n2,"A ""poem""\nof; two lines"\n', "utf-8"),
        ("a.CSV", ' Prompt ,id,,\r\n"Why, é?",1,,\r\n,,,\r\n"A ""poem""\r\nof; two lines",2,,\r\n', "utf-8-sig"),
        ("a.csv", 'id;question\r1;Why, é?\r2;"A ""poem""\nof; two lines"', "utf-8"),
        ("a.csv", 'sep=|\nid|text\n1|Why, é?\n2|"A ""poem""\nof; two lines"', "utf-8"),
        ("a.csv", 'id, prompt\n1, "Why, é?"\n2, "A ""poem""\nof; two lines"', "utf-8"),
        ("a.csv", 'prompt\nWhy, é?\n"A ""poem""\nof; two lines"', "utf-8"),
        ("a.csv", '"Why, é?"\n"A ""poem""\nof; two lines"', "utf-8"),
        ("a.csv", 'My prompts,\n\n# May\nid,prompt\n1,"Why, é?"\n2,"A ""poem""\nof; two lines"', "utf-8"),
        ("a.csv", 'sep=;\nMy prompts\nprompt\nWhy, é?\n"A ""poem""\nof; two lines"', "utf-8"),
        ("a.tsv", 'id\tprompt\n1\tWhy, é?\n2\t"A ""poem""\nof; two lines"', "utf-8"),
        ("a.txt", 'id\tprompt\r\n1\t"Why, é?"\r\n2\t"A ""poem""\nof; two lines"\r\n', "utf-16"),
    ],
)
def test_a_table_as_spreadsheets_save_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == PROMPTS


def test_a_long_cell(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,id\n" + "a" * 200_000 + ",1")
    assert read_prompts(tmp_path / "a.csv") == ["a" * 200_000]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,input,output\n1,a,b", "any of the columns 'id', 'input', 'output'"),
        (b"id,question,text\n1,a,b", "any of the columns 'question', 'text'"),
        (b"kind,input\ntext,a\ntext,b", "any of the columns 'kind', 'input'"),
        (b"instruction\na", "any of the columns 'instruction'"),
        (b'id,prompt\n1,"a\nb"\n2,Why, then?', "line 4: it has 3 cells"),
        (b'id,prompt\n1,a\n2,"b\n3,c', "line 3: the table is malformed"),
        (b"id,prompt\n1,a\n2", "line 3: the prompt is empty"),
        (b"id,prompt\n1,caf\xe9", "line 2: not valid UTF-8"),
        (b"id,prompt\n", "holds no prompts"),
        (b"", "holds no prompts"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / "a.csv")
