"""Weights files as people save them give the right values, or an error that names the line."""

import csv
import io
import random

import numpy as np
import pytest
import torch

from gpusample.cli.weights_file import read_weights

pd = pytest.importorskip("pandas")

VALUES = [0.5, 2.0, 1250.25, 0.0]
PLAIN = "0.5\n2\n1250.25\n0\n"
TABLE = "name,weight\ncafé,0.5\nb,2\nc,1250.25\nd,0\n"
GERMAN = TABLE.replace(",", ";").replace(".", ",")


def read(tmp_path, content, **options):
    path = tmp_path / "w.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_weights(str(path), **options).tolist()


GOOD = {
    "no header": PLAIN,
    "header": "weight\n" + PLAIN,
    "savetxt": "# weight\n5.0e-01\n2.0e+00\n1.25025e+03\n0.0e+00\n",
    "title": "Sample weights for run 7\nweight\n" + PLAIN,
    "title, blank line": "Weights, exported 2024-05-01\n\n" + TABLE,
    "padded title": "My weights,\n,\n" + TABLE,
    "table": TABLE,
    "bom, no header": PLAIN.encode("utf-8-sig"),
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "utf-16 with tabs": TABLE.replace(",", "\t").encode("utf-16"),
    "windows-1252": TABLE.encode("cp1252"),
    "blank last lines": PLAIN + "\n \r\n\n",
    "empty last rows": TABLE + ",\n,\n\n",
    "empty rows": TABLE.replace("b,", ",\n\nb,").replace("weight", " WEIGHT\n"),
    "no final newline": PLAIN.rstrip(),
    "decimal commas": GERMAN,
    "excel's hint": "sep=;\n" + GERMAN,
    "german thousands": GERMAN.replace("1250", "1.250"),
    "french thousands": GERMAN.replace("1250", "1\xa0250"),
    "english thousands": TABLE.replace("1250.25", '"1,250.25"'),
    "one column of decimal commas": "weight\n" + PLAIN.replace(".", ","),
    "quoted decimal commas": '"0,5"\n"2"\n"1250,25"\n"0"\n',
    "quoted text": TABLE.replace("b,", '"b, the\nsecond",'),
    "spaces": "name   weight\n a  0.5\nb 2 \nc 1250.25\nd 0\n",
    "spaces after commas": TABLE.replace(",", ", "),
    "bars in a cell": "path,weight,labels\na,0.5,3|7\nb,2,1|4\nc,1250.25,2|2\nd,0,5|6\n",
    "semicolons in a cell": "text,weight\n" + "".join(f'"{i}; {i}",{v}\n' for i, v in enumerate(VALUES)),
    "a numeric name beside it": "2024,weight\n" + "".join(f"7,{v}\n" for v in VALUES),
    "a first row that says weight": "weight,a,b\n0.5,x,weight\n2,x,7\n1250.25,x,8\n0,x,9\n",
    "a long cell": TABLE.replace("b,", "b" * 200_000 + ","),
    "cells of many lines": "text,weight\n" + "".join('"' + "x = 1\n" * 300 + f'",{v}\n' for v in VALUES),
    "savetxt, two columns": "# size weight\n" + "".join(f"7 {v}\n" for v in VALUES),
    "csv on windows": TABLE.replace("\n", "\r\r\n"),
    "spaces for thousands": GERMAN.replace("1250", "1 250"),
    "shift-jis": TABLE.replace("café", "猫").encode("shift-jis"),
    "pandas index": pd.DataFrame({"weight": VALUES}).to_csv(),
}


@pytest.mark.parametrize("form", GOOD)
def test_a_saved_form_gives_the_same_values(tmp_path, form):
    assert read(tmp_path, GOOD[form]) == VALUES


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,2023,loss\n1,9,0.5\n2,9,2\n3,9,1250.25\n4,9,0\n", {"column": "Loss"}),
        ("1,0.5\n2,2\n3,1250.25\n4,0\n", {"column": "2", "skip_lines": 0, "delimiter": ","}),
        ("Weight,\n" + "id,weight\n" + "".join(f"7,{v}\n" for v in VALUES), {"skip_lines": 2}),
        (PLAIN.replace("1250", "1 250"), {"decimal": "."}),
        ("p\n" + PLAIN, {"column": "p"}),
        (PLAIN.replace(".", ","), {"decimal": ","}),
        ("a;0,5\nb;2,0\nc;1250,25\nd;0,0\n", {"delimiter": ";", "column": "2", "skip_lines": 0}),
        ("a:0.5\nb:2\nc:1250.25\nd:0\n", {"delimiter": ":", "column": "2", "skip_lines": 0}),
        (TABLE.replace(",", "\t"), {"delimiter": "tab"}),
        (pd.Series(VALUES).to_csv(index=False), {"skip_lines": 1}),
        (pd.Series(VALUES).to_csv(), {"column": "2", "skip_lines": 1, "delimiter": ","}),
        (TABLE + "Total,1252.75\n", {"rows": 4}),
        (TABLE.replace("d,", "total,"), {"rows": 4}),
        (GERMAN.replace("weight", "Größe").replace("1250", "1\xa0250").encode("cp1252"), {"column": "größe"}),
    ],
)
def test_an_option_settles_what_is_unclear(tmp_path, content, options):
    assert read(tmp_path, content, **options) == VALUES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\n\n2\n", "line 2: the weight is missing"),
        ("\n1\n2\n", "line 1"),
        ("weight\n\n1\n2\n", "line 2"),
        ("NA\n1\n2\n", "line 1: .*--skip-lines or --column"),
        ("weight\nnan\n1\n", "line 2"),
        ('weight\n1\n2\n""\n', "line 4: the weight is missing"),
        ("1\n-2\n", "line 2: '-2' is not a weight"),
        ("1\n2\n5%\n", "line 3"),
        ("name,weight\na,failed\nb,2\nc,3\n", "line 2"),
        ("name,weight\na\nb,2\nc,3\n", "line 2"),
        (TABLE.replace("b,2", "b,"), "line 3: the weight is missing"),
        (TABLE.replace("b,2", "b,x,2"), "line 3: has 3 columns, not 2"),
        ('weight,name\n1,a\n2,"b\n3,c\n4,d\n', "line 3"),
        ('weight,name\n1,a\n2,"b\n3,c\n4,"d"\n5,e\n6,f\n', "line 3"),
        ("imageId,name\n10,a\n25,b\n", "line 1: .*--column"),
        ("a;0.5\nb;2\n", "line 1: .*--column"),
        ("weight,Weight\n1,2\n", "'weight' twice"),
        ("0,5\n1,25\n", "--decimal ,"),
        ('weight\n"1,250"\n3\n', "line 2: '1,250' could have decimals or thousands"),
        ("name\tweight\n" + "a\t7\n" * 600 + "b\t1.250\n", "line 602: '1.250' could have"),
        ("name;weight\na;0,5\nb;1.25\n", "is not a weight"),
        (pd.Series(VALUES).to_csv(index=False), "line 1: .*--skip-lines"),
        (TABLE + "Total,1252.75\nMean,313.2\n", "line 6: looks like a total.*--rows 4 .*--rows 6"),
        (TABLE.replace("café", "TOTAL:"), "line 2: looks like a total.*--skip-lines 2"),
        ("n;weight\n" + "a;2\n" * 5 + "合計;20\n" + "a;2\n" * 5, "line 7: looks like a total"),
        (TABLE + "All,313.2\n", "line 6: looks like a total"),
        (TABLE + ",1252.75\n,\n", "line 6: looks like a total"),
        (TABLE.replace("b,", "A Total,"), "line 3: looks like a total"),
        (TABLE + "Total (all shards),9\n", "line 6: looks like a total"),
        (TABLE + "Average,9\n", "line 6: looks like a total"),
        ("id,weight\na,5\nb,12\n,17\nc,3\nd,7\n", "line 4: looks like a total"),
        ("weight\n" + "0.08\n" * 12 + "1.00\n", "line 14: looks like a total"),
        ("1 500\n2 120\n", "line 1: '1 500' is not a weight"),
        ("id,weight\na,NA\nb,7\n", "line 2: .*If that line is not an item"),
        ("id,sample_weight\n1,5\n", "'sample_weight'.*give --column"),
        (TABLE + "Exported by Ann\n", "line 6: has 1 columns.*--rows 4"),
        (TABLE.encode("utf-16-le"), "save it as UTF-8"),
        ("", "empty"),
        ("weight\n", "end after 0 rows"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_what_is_missing_or_ambiguous_is_an_error(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"w.csv.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1\n0.5\n0.25\n", [1, 0.5, 0.25]),
        ("id, title, weight\n1, first one, 1200\n2, second, 35\n3, third, 7\n", [1200, 35, 7]),
        ("name,weight\nKids,5\nTeens,2\nAll,1\n", [5, 2, 1]),
        ("token,weight\n,0\nthe,50\nof,30\n", [0, 50, 30]),
    ],
)
def test_a_plain_file_is_not_second_guessed(tmp_path, content, expected):
    assert read(tmp_path, content) == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (";0\n0;0,5\n1;1,25\n", {"column": "2", "skip_lines": 1}, "--delimiter"),
        ("id,weight\nTotal,9\na,5\nb,4\n", {"rows": 2}, "line 2: looks like a total"),
        ("id,weight\na,5\nA Total,5\nb,4\nTotal,9\n", {"rows": 3}, "line 3: looks like a total"),
    ],
)
def test_an_option_does_not_hide_another_fault(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content, **options)


def test_a_long_file_is_read_whole_and_its_errors_find_their_line(tmp_path):
    rows = [f'"two\nlines";{i}' if i == 3 else f"item;{i}" for i in range(5000)]
    assert read(tmp_path, "\n".join(["name;weight", *rows, "last;0,5"])) == [*range(5000), 0.5]
    for bad in ("x;", "x;y", "x;1;2"):
        with pytest.raises(ValueError, match="line 4003"):
            read(tmp_path, "\n".join(["name;weight", *rows[:4000], bad, *rows[4000:]]))


WORDS = [
    "cat",
    "a b",
    "x; y",
    "3|7",
    "1,2",
    "4;5",
    'say "hi"',
    "two\nlines",
    "7 8",
    "é",
    "a\tb",
    "weight",
    "#",
    "9,1\n2",
]


def written(generator):
    """A table as `csv` or pandas writes it, its weights, and whether nothing in it is unclear."""
    pick, rows = generator.choice, generator.choice([1, 2, 3, 6, 40])
    number = pick([generator.random, lambda: generator.randrange(5000), lambda: 10 ** generator.uniform(-9, 20)])
    weights, name = [number() for _ in range(rows)], pick(["weight", "weight", "score", "p", None, 0])
    words = [word for word in WORDS if word != "weight" or name == word]  # or such a row would be the header
    pools = [generator.sample(words, pick([1, 2, len(words)])) for _ in range(pick([0, 1, 1, 2]))]
    columns = [(title, [pick(pool) for _ in weights]) for title, pool in zip(["name", "my tags"], pools, strict=False)]
    columns.insert(generator.randint(0, len(columns)), (name, weights))
    frame = pd.DataFrame(dict(columns) if name else {i: cells for i, (_, cells) in enumerate(columns)})
    style = {"quoting": pick([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL]), "lineterminator": pick(["\n", "\r\n"])}
    delimiter = pick(",,,;\t| ")
    clear = name == "weight" and delimiter != " " and not any("9,1\n2" in pool for pool in pools)
    if pick([True, False]):
        decimal = pick(".,") if delimiter == ";" else "."
        index = name == "weight" and pick([True, False])
        return (
            frame.to_csv(sep=delimiter, index=index, header=name is not None, decimal=decimal, **style),
            weights,
            clear,
        )
    text = io.StringIO()
    lines = list(zip(*(cells for _, cells in columns), strict=True))
    csv.writer(text, delimiter=delimiter, **style).writerows(lines if name is None else [list(frame), *lines])
    return text.getvalue(), weights, clear


def test_whatever_csv_or_pandas_writes_is_read_right_or_refused(tmp_path):
    generator = random.Random(0)
    for _ in range(1500):
        content, weights, clear = written(generator)
        try:
            assert read(tmp_path, content) == weights, content
        except ValueError:
            assert not clear, content


def test_it_says_what_it_read(tmp_path, capsys):
    read(tmp_path, "A title\n" + TABLE)
    assert capsys.readouterr().err.endswith("w.csv, column 2, lines 3 to 6. The largest is 99.8% of their sum\n")


def test_one_row_gives_an_array_that_torch_takes(tmp_path):
    (tmp_path / "w.csv").write_text("name,weight\na,0.5\n")
    assert torch.from_numpy(read_weights(str(tmp_path / "w.csv"))).tolist() == [0.5]


def test_a_flag_that_does_not_fit_the_file_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="end after 4 rows, but --rows is 5"):
        read(tmp_path, TABLE, rows=5)
    with pytest.raises(ValueError, match="give --skip-lines"):
        read(tmp_path, "0,5\n0,25\n", column="1")


def test_an_unknown_column_lists_the_known_ones(tmp_path):
    with pytest.raises(ValueError, match="'name,weight', and no header has 'w'"):
        read(tmp_path, TABLE, column="w")


def test_npy_is_mapped_and_pt_holds_a_tensor_or_a_dict(tmp_path):
    np.save(tmp_path / "w.npy", VALUES)
    torch.save(torch.tensor(VALUES), tmp_path / "w.pt")
    torch.save({"a": torch.ones(1), "b": torch.tensor(VALUES)}, tmp_path / "d.pt")
    mapped = read_weights(str(tmp_path / "w.npy"))
    assert isinstance(mapped, np.memmap)
    assert mapped.tolist() == read_weights(str(tmp_path / "w.pt")).tolist() == VALUES
    assert read_weights(str(tmp_path / "d.pt"), "b").tolist() == VALUES
    with pytest.raises(ValueError, match="a, b; choose one with --column"):
        read_weights(str(tmp_path / "d.pt"))


def test_pickles_and_truncated_files_are_refused(tmp_path):
    torch.save(pd.Series(VALUES), tmp_path / "object.pt")
    np.save(tmp_path / "object.npy", np.array([{}]))
    np.save(tmp_path / "cut.npy", VALUES)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-3])
    for name in ("object.pt", "object.npy", "cut.npy"):
        with pytest.raises(ValueError, match=name):
            read_weights(str(tmp_path / name))


@pytest.mark.parametrize("mark", ["\t", ",", ";"])
def test_two_bare_quote_marks_never_join_rows_but_a_quoted_line_break_does(tmp_path, mark):
    with pytest.raises(ValueError, match="line 3: has a quote mark that joins"):
        read(tmp_path, 'word|weight\nthe|50\n"|6\nof|3\n"|20\nx|1\n'.replace("|", mark))
    assert read(tmp_path, 'text|weight\n"a| b\nc"|5\nx|1\n'.replace("|", mark)) == [5, 1]
