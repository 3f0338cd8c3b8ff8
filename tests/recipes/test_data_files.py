"""Data files as people save them read as clean ones do, and faulty ones are named."""

import json
import os
import re
import shlex
import tracemalloc
from pathlib import Path

import pytest
from internals import FILES_BLOCK, LONGEST_ROW, labels, texts

ROWS = [("Great, really", "good"), ("The café; awful", "bad"), ('Two\nlines, "quoted"', "good")]
CSV = 'text,label\n"Great, really",good\nThe café; awful,bad\n"Two\nlines, ""quoted""",good\n'
SEMICOLONS = 'Text; LABEL \nGreat, really;good\n"The café; awful";bad\n"Two\nlines, ""quoted""";good\n'
JSON_LINES = """\
{"text": "Great, really", "label": "good"}
{"label": "bad", "Text": "The café; awful", "id": 2}
{"text": "Two\\nlines, \\"quoted\\"", "label": "good"}
"""


def table_of(names):
    return "text,label\n" + "".join(f"text,{name}\n" for name in names)


def offered(refusal):
    """The setting that the message ends with, as a shell passes it on."""
    (word,) = shlex.split(str(refusal.value).rpartition(" add ")[2].removesuffix("."))
    return labels.KeptLabels.of(json.loads(word.removeprefix("data.keep_labels=")))


@pytest.fixture
def read(tmp_path):
    def read(name, text, saved_as="utf-8", **options):
        (path := tmp_path / name).write_bytes(text.encode(saved_as))
        return texts.read_labelled(path, "text", "label", **options)

    return read


@pytest.mark.parametrize("block", [5, 2**18])
def test_every_form_of_a_table_gives_the_same_rows(read, monkeypatch, block):
    monkeypatch.setattr(FILES_BLOCK, block)
    forms = [
        ("my data.csv", CSV),
        ("a.CSV", SEMICOLONS),
        ("a.csv", CSV.replace('",good', '" , good')),
        ("a.csv", f"sep=;\n{SEMICOLONS};\n"),
        ("a.csv", "\nReviews, by month\n\n" + CSV.replace("bad\n", "bad \n\n,\n# more\ntext,label\n")),
        ("a.tsv", SEMICOLONS.replace("é;", "é!").replace(";", "\t").replace("é!", "é;")),
        ("a.jsonl", JSON_LINES.replace("}\n", "}\n\n")),
        ("a.json", "[\n" + JSON_LINES.strip().replace("}\n", "},\n") + "\n]"),
        ("a.json", json.dumps([{"text": text, "label": label, "ok": True} for text, label in ROWS], indent=2)),
        ("a.jsonl", f"// {'a note ' * 9}\n{JSON_LINES}# the end"),
        ("a.csv", CSV.replace("good\n", "good,\n") + "\x1a"),
        ("export", JSON_LINES),
    ]
    for name, text in forms:
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le"):
            for end in ("\n", "\r\n", "\r", "\r\r\n"):
                assert read(name, text.replace("\n", end), encoding) == ROWS, (text, encoding, end)


def test_quotes_are_text_in_a_file_with_tabs_that_never_quotes(read):
    pairs = [('"Great, she said', "good"), ('a width of 5"', "bad"), ('"No" means no', "bad")]
    assert read("a.tsv", "\n".join(map("\t".join, [("text", "label"), *pairs]))) == pairs
    assert read("a.tsv", "\n".join(map("\t".join, [("text", "label"), *pairs[:2]]))) == pairs[:2]


def test_a_western_spreadsheets_file_is_read_with_a_warning(read):
    with pytest.warns(UserWarning, match=r"a\.csv, line 3 is not UTF-8.*Windows-1252.*café.*data\.encoding="):
        assert read("a.csv", CSV, "cp1252") == ROWS
    with pytest.raises(ValueError, match="line 3 is not UTF-8"):
        read("a.csv", CSV, "cp1252", encoding="utf-8")


@pytest.mark.parametrize("text", ["€5 → x²", "— café €5", "<meta charset=windows-1252> é", "😀😀"])
def test_valid_utf8_is_never_taken_for_a_code_page(read, text):
    assert read("a.csv", f"text,label\n{text},1") == [(text, "1")]


@pytest.mark.parametrize("text", ["20°C and £5", "Ärger „groß“ für Größe süß", "¡Qué año!", "l\u2019été à Noël"])
def test_a_western_text_is_read_wherever_its_first_accent_is(read, monkeypatch, text):
    monkeypatch.setattr(FILES_BLOCK, 64)
    with pytest.warns(UserWarning, match="line 52 is not UTF-8"):
        assert read("a.csv", table_of("1" * 50) + f"{text},1", "cp1252")[-1] == (text, "1")


def test_a_western_line_that_is_half_accents_is_read(read):
    with pytest.warns(UserWarning, match="Windows-1252.*hyvää päivää"):
        assert read("a.csv", "text,label\nhyvää päivää,bad", "cp1252") == [("hyvää päivää", "bad")]


@pytest.mark.parametrize(("text", "page"), [("очень и очень", "cp1251"), ("很好看", "gbk"), ("とても良い", "cp932")])
def test_another_scripts_code_page_must_be_named(read, text, page):
    with pytest.raises(ValueError, match=r"a\.csv, line 2 is not UTF-8.*data\.encoding="):
        read("a.csv", f"text,label\n{text},1", page)
    with pytest.raises(ValueError, match="line 302 is not UTF-8"):
        read("a.csv", table_of("1" * 300) + f"{text},1", page)
    assert read("a.csv", f"text,label\n{text},1", page, encoding=page) == [(text, "1")]


def test_one_stray_byte_does_not_garble_a_file_in_utf8(tmp_path):
    (tmp_path / "a.txt").write_bytes("café\n".encode() + b"caf\xe9\n")
    with pytest.raises(ValueError, match="line 2 is not UTF-8"):
        texts.read_documents(tmp_path / "a.txt", ["text"])


def test_a_long_text_is_whole_and_an_empty_one_is_left_out_with_a_warning(read):
    with pytest.warns(UserWarning, match="1 of 2 rows that have no text, first line 3"):
        assert read("a.csv", f"text,label\n{'a' * 200_000},1.0\n,2\n") == [("a" * 200_000, "1")]


def test_labels_are_one_class_in_any_spelling_and_numbers_keep_their_order(tmp_path):
    names = ["good", "10", "Good.", "2", "good"]
    with pytest.warns(UserWarning, match="'Good.' is taken to be 'good'"):
        classes = labels.classes_of(tmp_path, names)
    assert classes == ["2", "10", "good"]
    assert [number for _, number in labels.numbered(tmp_path, list(enumerate(names)), classes)] == [2, 1, 2, 0, 2]


def test_letters_that_differ_in_case_are_one_class_only_in_a_choice_of_two(tmp_path):
    with pytest.warns(UserWarning, match="'y' is taken to be 'Y'"):
        assert labels.classes_of(tmp_path, "YNYy") == ["N", "Y"]
    with pytest.raises(ValueError, match="the labels 'a' and 'A'") as refusal:
        labels.classes_of(tmp_path, "aAbBc")
    assert labels.classes_of(tmp_path, "aAbBc", offered(refusal)) == ["A", "a", "B", "b", "c"]


def test_a_column_of_scores_is_refused(read):
    table = table_of([f"0.{number}5" for number in range(12)])
    with pytest.raises(ValueError, match=r"12 different labels in 12 rows.*keep_labels=true"):
        read("a.csv", table)
    assert len(read("a.csv", table, kept=labels.KeptLabels.of(True))) == 12


@pytest.mark.parametrize("mark", ["NA", "\\N", "None", "-1", "null", "NaN", "<NA>", "?", "-", "#DIV/0!", "-100", "inf"])
def test_a_missing_value_is_a_class_only_if_the_user_says_so(read, mark):
    for classes in (["0", "1"], ["good", "bad"]):
        names = [*classes, mark, *classes, mark]
        records = "".join(json.dumps({"text": "a", "label": name}) + "\n" for name in names)
        for name, text, line in (("a.csv", table_of(names), 4), ("a.jsonl", records, 3)):
            with pytest.raises(ValueError, match=f"line {line} has the label {re.escape(repr(mark))}") as refusal:
                read(name, text)
            assert [label for _, label in read(name, text, kept=offered(refusal))] == names


@pytest.mark.parametrize(
    "classes", ["-1 1", "-1 +1", "-2 -1 0 1 2", "+ -", "1 2 3+", "good average poor", "total partial", "0 1 2 3"]
)
def test_ordinary_classes_raise_no_doubt(read, classes):
    names = classes.split() * 2
    assert [label for _, label in read("a.csv", table_of(names))] == names


def test_a_class_with_one_row_raises_no_doubt(read):
    for names in (["good", "good", "average"], ["1", "1", "2"], ["1", "2", "3"]):
        assert [label for _, label in read("a.csv", table_of(names))] == names


@pytest.mark.parametrize("row", ["Total,3", "TOTAL:,1", "Grand Total,6 rows", "6,Total", "Yhteensä,3", "x,about 1"])
def test_a_total_or_a_slip_is_a_sample_only_if_the_user_says_so(read, row):
    table = table_of("010101") + row
    with pytest.raises(ValueError, match=r"a\.csv, line 8 ") as refusal:
        read("a.csv", table)
    assert read("a.csv", table, kept=offered(refusal))[-1] == tuple(row.split(","))


def test_a_total_is_no_document(tmp_path):
    (tmp_path / "a.csv").write_text(table_of("011") + "Total,2")
    with pytest.raises(ValueError, match="line 5 looks like a row of totals"):
        texts.read_documents(tmp_path / "a.csv", ["text"])


@pytest.mark.parametrize(
    "table",
    [
        "text,label,note\na,good,\nb,bad,x\nFine, really,good,\n",
        "text,label,note\na,good\nb,bad\nFine, really,good\n",
        "text,label,\na,good,\nb,bad,\nFine, really,good,\n",
        "text,label,note\na,good,\nb,bad,\nNot good, bad,bad,\n",
        "text;label;a;b\na;1;;\nb;0;;\nOne; two; three;1;;\n",
        "label,text,note\ngood,a,\nbad,b,\ngood,Fine, really,\n",
    ],
)
def test_an_empty_last_column_does_not_hide_an_unquoted_delimiter(read, table):
    with pytest.raises(ValueError, match=r"a\.csv, line 4 .*Put quotes"):
        read("a.csv", table)


def test_a_document_is_not_cut_at_an_unquoted_delimiter(tmp_path):
    (tmp_path / "a.csv").write_text("text,note\na,\nFine, really,\n")
    with pytest.raises(ValueError, match=r"line 3 .*Put quotes"):
        texts.read_documents(tmp_path / "a.csv", ["text"])


def test_further_cells_that_move_no_label_are_harmless(read):
    for table in ("text,label,city\na,x,\nb,y,Rome\nc,x,Paris, \n", "text,label,guess\na,x,x\nb,y,x\nc,x,y\n"):
        assert read("a.csv", table) == [("a", "x"), ("b", "y"), ("c", "x")]


def test_validation_labels_are_held_to_the_training_classes(read):
    assert read("a.csv", table_of(["-1"]), classes=["-1", "1"]) == [("text", "-1")]
    with pytest.raises(ValueError, match="line 3 has the class 'NA', which the training data lack"):
        read("a.csv", table_of(["1", "NA"]), classes=["-1", "1"])


LONG_ROWS = {
    "line.csv": ("text,label\na,1\n", "word ", ",0\n"),
    "cells.csv": ("text,label\na,1\n", ",", "\n"),
    "quoted.csv": ('text,label\na,1\n"', "a line of words\n" * 2, '",0\n'),
    "many quoted.csv": ("text,label\na,1\n", '"a line of words\nand another",', "0\n"),
    "line.tsv": ("text\tlabel\na\t1\n", "word ", "\t0\n"),
    "line.jsonl": ('{"text": "a", "label": 1}\n\n{"text": "', "word ", '", "label": 0}\n'),
    "array.json": ('[\n{"text": "a", "label": 1},\n{"ids": [', '"a word or two", ', "1]}]"),
}


@pytest.mark.parametrize("name", LONG_ROWS)
def test_a_row_past_the_limit_is_refused_without_being_held(tmp_path, monkeypatch, name):
    monkeypatch.setattr(FILES_BLOCK, 4096)
    monkeypatch.setattr(LONGEST_ROW, 10_000)
    start, filling, end = LONG_ROWS[name]
    (path := tmp_path / name).write_text(start + filling * (4_000_000 // len(filling)) + end)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="line 3 starts a row that is past the limit of 10,000 characters"):
            texts.read_labelled(path, "text", "label")
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_the_limit_is_for_a_record_and_not_for_an_array_on_one_line(read, monkeypatch):
    monkeypatch.setattr(FILES_BLOCK, 64)
    monkeypatch.setattr(LONGEST_ROW, 100)
    assert read("a.json", json.dumps([{"text": text, "label": label} for text, label in ROWS * 20])) == ROWS * 20


def test_json_that_holds_half_a_character_or_nan_for_a_text(read):
    with pytest.warns(UserWarning, match="1 of 2 rows that have no text, first line 2"):
        assert read("a.jsonl", '{"text": "a\\ud83d", "label": 1}\n{"text": NaN, "label": 0}') == [("a?", "1")]


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs pipes that have a path")
def test_a_table_from_a_pipe():
    source, sink = os.pipe()
    with open(sink, "wb") as file:
        file.write(CSV.encode())
    with open(source, "rb"):
        assert texts.read_labelled(Path(f"/dev/fd/{source}"), "text", "label") == ROWS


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


def test_a_quoted_value_with_tabs_and_line_ends_is_one_value(read):
    assert read("a.tsv", 'text\tlabel\n"a\tb\nc\td"\tgood\n') == [("a\tb\nc\td", "good")]


@pytest.mark.parametrize("rows", ["costs 1,500,1\n", "yes, please,1\nno, please,0\n"])
def test_a_number_or_a_repeated_word_after_an_unquoted_comma_is_no_class(read, rows):
    usual = "text,label,note\n" + "a,0,\nb,1,\n" * 5
    with pytest.raises(ValueError, match=r"line 12 has the label .* the end of a text whose label is '1'"):
        read("a.csv", usual + rows)
    assert len(read("a.csv", usual + "c,2,1\nd,2,\n")) == 12
