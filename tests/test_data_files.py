"""Data files as people save them read as clean ones do, and faulty ones are named."""

import pytest

from lean_trainer._recipes import texts

ROWS = [("Great, really", "good"), ("The café; awful", "bad"), ('Two\nlines, "quoted"', "good")]
CSV = 'text,label\n"Great, really",good\nThe café; awful,bad\n"Two\nlines, ""quoted""",good\n'
SEMICOLONS = 'Text; LABEL \nGreat, really;good\n"The café; awful";bad\n"Two\nlines, ""quoted""";good\n'
JSON_LINES = """\
{"text": "Great, really", "label": "good"}
{"label": "bad", "Text": "The café; awful", "id": 2}
{"text": "Two\\nlines, \\"quoted\\"", "label": "good"}
"""


@pytest.fixture
def read(tmp_path):
    def read(name, text, saved_as="utf-8", **options):
        (path := tmp_path / name).write_bytes(text.encode(saved_as))
        return texts.read_labelled(path, "text", "label", **options)

    return read


def test_every_form_of_a_table_gives_the_same_rows(read):
    forms = [
        ("my data.csv", CSV),
        ("a.CSV", SEMICOLONS),
        ("a.csv", CSV.replace('",good', '" , good')),
        ("a.csv", f"sep=;\n{SEMICOLONS};\n"),
        ("a.csv", "\nReviews, by month\n\n" + CSV.replace("bad\n", "bad \n\n,\n# more\ntext,label\n")),
        ("a.tsv", SEMICOLONS.replace("é;", "é!").replace(";", "\t").replace("é!", "é;")),
        ("a.jsonl", JSON_LINES.replace("}\n", "}\n\n")),
        ("a.json", "[\n" + JSON_LINES.strip().replace("}\n", "},\n") + "\n]"),
        ("export", JSON_LINES),
    ]
    for name, text in forms:
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le"):
            for end in ("\n", "\r\n", "\r"):
                assert read(name, text.replace("\n", end), encoding) == ROWS, (text, encoding, end)


def test_quotes_are_text_in_a_file_with_tabs_that_never_quotes(read):
    rows = [('"Great, she said', "good"), ('a width of 5"', "bad"), ('"No" means no', "bad")]
    assert read("a.tsv", "\n".join(map("\t".join, [("text", "label"), *rows]))) == rows


def test_a_western_spreadsheets_file_is_read_with_a_warning(read):
    with pytest.warns(UserWarning, match=r"a\.csv, line 3 is not UTF-8.*Windows-1252.*café.*data\.encoding="):
        assert read("a.csv", CSV, "cp1252") == ROWS
    with pytest.raises(ValueError, match="line 3 is not UTF-8"):
        read("a.csv", CSV, "cp1252", encoding="utf-8")


@pytest.mark.parametrize(("text", "page"), [("очень и очень", "cp1251"), ("很好看", "gbk"), ("とても良い", "cp932")])
def test_another_scripts_code_page_must_be_named(read, text, page):
    with pytest.raises(ValueError, match=r"a\.csv, line 2 is not UTF-8.*data\.encoding="):
        read("a.csv", f"text,label\n{text},1", page)
    assert read("a.csv", f"text,label\n{text},1", page, encoding=page) == [(text, "1")]


def test_one_stray_byte_does_not_garble_a_file_in_utf8(tmp_path):
    (tmp_path / "a.txt").write_bytes("café\n".encode() + b"caf\xe9\n")
    with pytest.raises(ValueError, match="line 2 is not UTF-8"):
        texts.read_documents(tmp_path / "a.txt", ["text"])


def test_a_long_text_is_whole_and_an_empty_one_is_left_out_with_a_warning(read):
    with pytest.warns(UserWarning, match="1 of 2 rows that have no text, first line 3"):
        assert read("a.csv", f"text,label\n{'a' * 200_000},1.0\n,2\n") == [("a" * 200_000, "1")]


def test_labels_are_one_class_in_any_spelling_and_numbers_keep_their_order(tmp_path):
    labels = ["good", "10", "Good.", "2", "good"]
    with pytest.warns(UserWarning, match="'Good.' is taken to be 'good'"):
        classes = texts.classes_of(tmp_path, labels)
    assert classes == ["2", "10", "good"]
    assert [number for _, number in texts.numbered(tmp_path, list(enumerate(labels)), classes)] == [2, 1, 2, 0, 2]


def test_a_column_of_scores_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="12 classes for 12 samples"):
        texts.classes_of(tmp_path, (f"0.{number}5" for number in range(12)))


def test_a_faulty_table_names_its_file_and_line(read):
    faults = [
        ("a.csv", "texts;label\na;b", "line 1, has no column 'text'. Set data.text_column.*Did you mean 'texts'"),
        ("a.csv", "text,stars\na,b", "no column 'label'. Set data.label_column.*Choose from: text, stars"),
        ("a.csv", "text,label,text\na,b,c", "'text' twice"),
        ("a.csv", CSV + "one, two,bad\n", "line 6 has 3 of the header's 2 columns. Put quotes"),
        ("a.csv", CSV + "alone\n", "line 6 has 1 of"),
        ("a.csv", CSV + '"open,bad\nnext,good\n', "line 6 has a quote that is not closed"),
        ("a.csv", CSV + "fine,\n", "line 6 has '' in 'label'"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", " \n", "is empty"),
        ("a.csv", "PK\3\4", "save it as CSV"),
        ("a.jsonl", JSON_LINES + '{"text": "cut', "line 4 is not JSON"),
        ("a.jsonl", JSON_LINES + '{"text": "a"}', "line 4 has no field 'label'"),
        ("a.jsonl", JSON_LINES + '"a"', "line 4 is 'a'. Write an object"),
        ("a.jsonl", '{"text": ["a"], "label": 1}', "line 1 has .* for a text"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1 is not JSON"),
    ]
    for name, text, expected in faults:
        with pytest.raises(ValueError, match=f"{name}.*{expected}"):
            read(name, text)


def test_documents(tmp_path):
    (tmp_path / "a.txt").write_bytes("One\r\n\r\n  café\r\n".encode("utf-16"))
    (tmp_path / "a.jsonl").write_text(JSON_LINES, encoding="utf-8")
    assert texts.read_documents(tmp_path / "a.txt", ["text"]) == ["One\n\n  café"]
    assert texts.read_documents(tmp_path / "a.jsonl", ["text", "label"]) == ["\n".join(row) for row in ROWS]
