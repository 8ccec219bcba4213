import gzip

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from neonish.data import DataWarning, limits, load, read_inputs
from neonish.data.tables import read_table
from neonish.data.vocabulary import Vocabulary, tokenize
from tests.data.samples import PLAIN, allocating_under, everything

CLEAN = "größe,mass,kind\n1.5,1200,rosé\n-2.25,30,red\n3,4.5,rosé\n4,5,red\n"
VALUES = [[1.5, 1200], [-2.25, 30], [3, 4.5], [4, 5]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
R_TABLE = (
    '"größe" "mass" "kind"\n"1" 1.5 1200 "rosé"\n"2" -2.25 30 "red"\n"7" 3 4.5 "rosé"\n'
    '"7.1" 4 5 "red"\n'
)
FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200", '"1,200"'),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Wines, measured\n\n" + CLEAN,
    "padded title": "Wines;;\nSpring 2024;;\n" + GERMAN,
    "excel's hint": "sep=;\n" + GERMAN,
    "blanks": CLEAN.replace(",", " , ").replace("red", '"red" '),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "no header": CLEAN.partition("\n")[2],
    "no header, decimal commas": GERMAN.partition("\n")[2],
    "decomposed": CLEAN.replace("é", "e\u0301", 1),
    "excel's own": ("sep=;\n" + GERMAN).replace("\n", "\r\n").encode("utf-8-sig"),
    "ctrl-z": CLEAN + "\x1a",
    "gzipped, whatever its name": gzip.compress(CLEAN.encode(), mtime=0),
    "blanks between": CLEAN.replace(",", " "),
    "pandas' numbers for names": "0,1,2\n" + CLEAN.partition("\n")[2],
    "label first": "Label,a,b\nrosé,1.5,1200\nred,-2.25,30\nrosé,3,4.5\nred,4,5",
}


def table(folder, content, name="table.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def check_wines(data):
    x, t = everything(data.train)
    assert_array_equal(x, VALUES)
    assert (data.kind, data.classes, t.tolist()) == ("vector", ["red", "rosé"], [1, 0, 1, 0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_reads_like_the_clean_one(tmp_path, form):
    check_wines(load(table(tmp_path, FORMS[form]), **PLAIN))


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN + "6.25,1239.5,\n", "line 6: left out a row of totals"),
        (R_TABLE, "row numbers"),
        (R_TABLE.replace(" ", "\t"), "row numbers"),
        (R_TABLE.replace(" ", ",").replace('"', ""), "row numbers"),
        (CLEAN + "6.25,1239.5,Total\n", "line 6: left out a row of totals"),
        (CLEAN + "Total,1239.5,\nMean,309.9,\n", "left out a row of totals"),
        (CLEAN.replace("kind\n", "kind\ncm,[kg],\n"), r"line 2: left out a row of units \(cm"),
        ("".join(f"{i or ''},{row}\n" for i, row in enumerate(CLEAN.split())), "row numbers"),
    ],
)
def test_what_is_left_out_is_named(tmp_path, content, message):
    with pytest.warns(DataWarning, match=message):
        check_wines(load(table(tmp_path, content), **PLAIN))


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("30,red", "30"), "line 3, column 'kind': the cell is empty"),
        ("1,,\n2,3,a\n4,5,b\n", "line 1, column '3': the cell is empty"),
        (CLEAN.replace("30", "lots"), "line 3, column 'mass': 'lots' is not a number"),
        (CLEAN.replace("30", "1e99"), "'1e99' is not a number that can be used"),
        (CLEAN.replace("4.5", "4,5"), "line 4: 4 cells where the table has 3"),
        (CLEAN.replace("4.5", '"4,5"'), "line 4.*does not go with the decimal mark"),
        (CLEAN.replace("red", '"red', 1), "line 3.*quote left open"),
        (CLEAN + CLEAN, "line 6: the header comes a second time"),
        ("a;b\n1.234;x\n5;y\n", "line 2.*'1.234' may have decimals or thousands.*--decimal"),
        ("a,b\n1,0.5\n2,1\n", "'0.5' is not a class"),
        ("who,a,b\n" + "".join(f"p{i}x,{i},{i % 2}\n" for i in range(9)), "'who'.*--ignore"),
        (CLEAN.encode("cp1252"), "line 1: this is not UTF-8.*--encoding"),
        ("a,b\n1,x\n2,ж\n".encode("cp1251"), "line 3: this is not UTF-8.*--encoding"),
        ("a,b\n1,x\n".encode("utf-16-le"), "line 1: a NUL.*--encoding"),
        ("a,b\n$1,x\n2 €,y\n", r"line 3.*'2 €' is in another unit than the column, which has \$"),
        ("a,b\n5%,x\n10,y\n", "line 3.*'10' is in another unit"),
        ("a,b,c\n1,2,x\n3,4,y\n4,Subtotal,\n5,6,x\n", "line 4.*delete this row of totals"),
        ("0,1,2\n1,0,2\n1,1,0\n", "line 1.*--header or --no-header"),
        ("a,b\n1,x\n2,x\n", "only the class 'x'"),
        ("a,b\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"table.csv.*{message}"):
        load(table(tmp_path, content), **PLAIN)


@pytest.mark.parametrize("row, what", [("Up,x", "categories"), ("up,xy.", "classes")])
def test_names_that_look_alike_are_pointed_out(tmp_path, row, what):
    with pytest.warns(DataWarning, match=f"look alike, but are separate {what}"):
        load(table(tmp_path, f"a,label\nup,x\nup,xy\nup,x\n{row}"), **PLAIN)


@pytest.mark.parametrize(
    "encoding, word",
    [("cp1251", "вино"), ("shift_jis", "ワイン"), ("gbk", "红酒"), ("macintosh", "é")],
)
def test_an_encoding_is_named_not_guessed(tmp_path, encoding, word):
    path = table(tmp_path, f"a,b\n1,x\n2,{word}\n".encode(encoding))
    assert load(path, encoding=encoding, **PLAIN).classes == ["x", word]
    with pytest.raises(ValueError, match="there is no encoding 'latin-0'"):
        load(path, encoding="latin-0")


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("order", [1, -1])
def test_stray_quotes_swallow_no_rows(tmp_path, delimiter, order):
    texts = ["all is well"] * 2 + ['"never again', "so so", 'a mere 13"', "fine"]
    written = [*texts, '"two\nlines"']
    rows = [("text", "label"), *((text, str(i % 2)) for i, text in enumerate(written))]
    content = "".join(delimiter.join(row[::order]) + "\n" for row in rows)
    found = read_table(table(tmp_path, content))
    assert found.texts(found.find("text")) == [*texts, "two\nlines"]


def test_a_quoted_text_may_have_a_comma_on_each_line(tmp_path):
    found = read_table(table(tmp_path, 'text,label\nok,a\n"Hi, Bob\nbye",b\nno,a\n'))
    assert found.texts(0) == ["ok", "Hi, Bob\nbye", "no"]


@pytest.mark.parametrize("header", ["size,tags,label\n", ""])
@pytest.mark.parametrize("sign", ";|")
def test_a_sign_in_every_row_is_not_the_delimiter(tmp_path, header, sign):
    rows = "".join(f"{i},red{sign}big,{i % 2}\n" for i in range(100))
    assert read_table(table(tmp_path, header + rows)).texts(1) == [f"red{sign}big"] * 100


@pytest.mark.parametrize("header, rows", [(True, 2), (False, 3)])
def test_the_user_can_say_whether_there_is_a_header(tmp_path, header, rows):
    path = table(tmp_path, "0,1,2\n1,0,2\n1,1,0\n")
    assert load(path, header=header, **PLAIN).train.ndata == rows


def test_a_text_does_not_drop_the_other_features(tmp_path):
    def people(comment):
        rows = "".join(f"{20 + i % 9},{comment(i)},{i % 2}\n" for i in range(40))
        return table(tmp_path, "age,comment,label\n" + rows)

    data = load(people(lambda i: "ok" if i % 3 else "late"))
    assert data.preprocessing["columns"] == ["age", "comment"]
    path = people(lambda i: "ok" if i % 7 else f"my card is number {i}")
    with pytest.raises(ValueError, match=r"also the features age.*--text-column.*--ignore"):
        load(path)
    assert (load(path, text_column="comment").kind, load(path, ignore="comment").shape) == (
        "text",
        (1,),
    )


@pytest.mark.parametrize("step, repeats", [(250, 1), (250, 5), (1, 1)])
def test_prices_are_not_classes(tmp_path, step, repeats):
    rows = "".join(f"{i % 7},{i % 400 * step + step}\n" for i in range(400 * repeats))
    path = table(tmp_path, "rooms,price\n" + rows)
    with pytest.raises(ValueError, match=r"'price' are 400 different numbers.*--regression"):
        load(path)
    assert load(path, regression=True).classes is None
    assert len(load(path, regression=False, validation=0).classes) == 400


def test_an_option_for_other_data_is_refused(tmp_path):
    with pytest.raises(ValueError, match="label names a column"):
        load("digits", label="kind")
    with pytest.raises(ValueError, match="max_length is for texts"):
        load(table(tmp_path, CLEAN), max_length=5, **PLAIN)


@pytest.mark.parametrize("options", [{"ignore": "who"}, {"group": "who", "ignore": "a"}])
def test_one_long_cell_takes_memory_once(tmp_path, options):
    rows = [f"{i},{'uv'[i % 2]},{i % 3}" for i in range(2000)]
    path = table(tmp_path, "\n".join(["who,a,b,label", *(f"{r},{r[0]}" for r in rows)]))
    path.write_text(path.read_text() + f"\n{'w' * 50_000},{'x' * 50_000},0,1\n")
    with allocating_under(30_000_000):
        assert load(path, **options).validation


def test_row_numbers_are_no_feature_in_a_narrow_table(tmp_path):
    with pytest.warns(DataWarning, match="row numbers"):
        data = load(table(tmp_path, '"","a","y"\n"1",1.5,"u"\n"2",2.5,"v"\n'), **PLAIN)
    assert everything(data.train)[0].tolist() == [[1.5], [2.5]]


def test_the_header_that_numpy_writes_names_the_columns(tmp_path):
    np.savetxt(tmp_path / "t.csv", [[0, 5, 7], [1, 6, 8]], delimiter=",", header="label,a,b")
    data = load(tmp_path / "t.csv", **PLAIN)
    assert (data.classes, data.preprocessing["columns"]) == (["0", "1"], ["a", "b"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "cells, values",
    [
        (["10%", "-2.5 %", "0"], [0.1, -0.025, 0]),
        (["$1,200.50", "-$3", "($4.25)", "7"], [1200.5, -3, -4.25, 7]),
        (["1.200,50 €", "3 €", "-0,25\xa0€"], [1200.5, 3, -0.25]),
        (["CHF 1'200.50", "CHF 3"], [1200.5, 3]),
    ],
)
def test_percentages_and_amounts_are_numbers(tmp_path, cells, values):
    rows = "".join(f'"{cell}",{"xy"[i % 2]}\n' for i, cell in enumerate(cells))
    data = load(table(tmp_path, f"a,label\n{rows}"), **PLAIN)
    assert_allclose(everything(data.train)[0][:, 0], values)


@pytest.mark.filterwarnings("error")
def test_what_programs_leave_beside_a_table_is_ignored(tmp_path):
    for name in (".DS_Store", "._table.csv", "~$table.csv", ".~lock.table.csv#", "Thumbs.db"):
        table(tmp_path, b"\0", name)
    for name in ("__pycache__", "__MACOSX", "$RECYCLE.BIN", "runs"):
        (tmp_path / name).mkdir()
    check_wines(load(table(tmp_path, CLEAN).parent, **PLAIN))


def test_a_workbook_is_told_from_a_table(tmp_path):
    with pytest.raises(ValueError, match="save its sheet as CSV"):
        load(table(tmp_path, b"PK", "table.xlsx"))


def test_options_settle_what_is_unclear(tmp_path):
    path = table(tmp_path, "id;y;a;who\nq;0,5;1.234;u\nr;2;5;v\n")
    data = load(path, label="Y", ignore="id", group="4", decimal=",", regression=True, **PLAIN)
    assert_array_equal(everything(data.train), [[[1234], [5]], [[0.5], [2]]])
    assert data.classes is None


def test_numbers_as_labels_are_in_their_own_order(tmp_path):
    assert load(table(tmp_path, "1,10\n2,9\n3,-1\n"), **PLAIN).classes == ["-1", "9", "10"]
    assert load(table(tmp_path, "1,0\n2,1.0\n3,3\n"), **PLAIN).classes == ["0", "1", "2", "3"]


def test_new_rows_are_matched_by_column_name_and_category(tmp_path):
    rows = "time,sex,label\n1700000001,f,a\n1700000003,m,b\n1700000001,m,a\n1700000003,f,b\n"
    stored = load(table(tmp_path, rows), validation=0).preprocessing
    with pytest.warns(DataWarning, match="does not know the column 'extra'"):
        inputs = read_inputs(stored, table(tmp_path, "extra;Sex;time\n7;m;1700000004\n", "new.csv"))
    assert_allclose(everything(inputs)[0], [[2, -1, 1]])
    assert inputs.names == [f"{tmp_path}/new.csv:2"]


def test_a_file_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(ValueError, match="limit of 1,000 bytes"):
        load(table(tmp_path, gzip.compress(b"1,2\n" * 1000), "table.csv.gz"))


REVIEWS = {"bad": ["A dull, dull film", "it isn't at all good"], "good": ["a good film to see"] * 2}


def as_table(folder):
    rows = [f'"{text}",{label}\n' for label, texts in REVIEWS.items() for text in texts]
    return table(folder, "Kommentar,Urteil\n" + "".join(rows))


def as_files(folder):
    for label, texts in REVIEWS.items():
        table(folder, "\r\n\r\n".join(texts), f"reviews.{label}")
    return folder


def as_folders(folder):
    for label, texts in REVIEWS.items():
        (folder / label).mkdir()
        for number, text in enumerate(texts):
            table(folder / label, text, f"{number}.txt")
    return folder


@pytest.mark.parametrize("write", [as_table, as_files, as_folders])
def test_labelled_text_gets_ids_and_lengths(tmp_path, write):
    data = load(write(tmp_path), validation=0)
    (ids, lengths), t = everything(data.train)
    tokens = np.array(data.preprocessing["vocabulary"])[ids]
    assert (data.kind, data.classes, t.tolist()) == ("text", ["bad", "good"], [0, 0, 1, 1])
    assert tokens[0].tolist() == ["a", "<unk>", "<unk>", "<unk>", "film"]
    assert lengths.tolist() == [5] * 4


def test_new_text_is_padded_or_cut_and_unknown_words_are_marked(tmp_path):
    stored = load(as_table(tmp_path), validation=0, max_length=5).preprocessing
    assert stored["vocabulary"] == ["<pad>", "<unk>", "a", "film", "good"]
    with pytest.warns(DataWarning, match="1 of 2 texts were cut"):
        inputs = read_inputs(stored, table(tmp_path, "Good stuff\n\na a a a a film", "new.txt"))
    ids, lengths = everything(inputs)[0]
    assert (ids.tolist(), lengths.tolist()) == ([[4, 1, 0, 0, 0], [2] * 5], [2, 5])
    assert inputs.names[1].endswith("new.txt:3")


def test_tokens_in_other_scripts():
    assert tokenize("It\u2019s ÜBER 好看 नमस्ते!") == ["it's", "über", "好", "看", "नमस्ते", "!"]


@pytest.mark.parametrize("word", ["كَتَبَ", "סֵפֶר", "หนังสือ", "می\u200cروم", "re\u0301sume\u0301"])
def test_combining_marks_stay_in_their_word(word):
    assert len(tokenize(f"{word} {word}.")) == 3


def test_an_unknown_thai_phrase_is_spelled_out():
    known = Vocabulary.build(["หนังดี", "หนังยาว"], min_texts=2)
    ids, lengths = known.encode(["ดูหนัง"], 4)
    assert [known.tokens[i] for i in ids[0]] == ["<unk>", "ห", "นั", "ง"] and lengths == 4


def test_a_token_of_one_text_is_not_stored(tmp_path):
    rows = ["card 4111 again 4111,a"] * 3 + ["card lost again,b"] + ["thanks,b"] * 10
    data = load(table(tmp_path, "\n".join(["text,label", *rows])), validation=0)
    assert data.preprocessing["vocabulary"][2:] == ["thanks", "again", "card"]


@pytest.mark.filterwarnings("error")
def test_a_long_text_keeps_its_end_and_widens_only_its_own_batch(tmp_path):
    rows = [f"it is {('bad', 'good')[i % 2]} {i},{i % 2}" for i in range(39)]
    path = table(tmp_path, "\n".join(["text,label", *rows, "it " * 1000 + "good,1"]))
    data = load(path, validation=0, batch_size=20)
    good = data.preprocessing["vocabulary"].index("good")
    (short, _), (long, _) = data.train.batches()
    assert (short.values.shape, long.values.shape) == ((20, 400), (20, 1600))
    assert (long.lengths[-1], long.values[-1, 1000]) == (1001, good)
    new = read_inputs(data.preprocessing, table(tmp_path, "is " * 3000 + "good", "new.txt"))
    assert everything(new)[0].values[0, 3000] == good
