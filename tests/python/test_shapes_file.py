"""Shapes files as people type them and spreadsheets save them."""

import re

import pytest
from plait.cli.tune import shapes

CLEAN = "M,K,N,Transpose A,Transpose B\n4084,2048,4096,0,0\n1792,768,1280\n16,32,64,1,1\n"
EXPECTED = [((4084, 2048, 4096), (0, 0)), ((1792, 768, 1280), (0, 1)), ((16, 32, 64), (1, 1))]


def read(tmp_path, data):
    (tmp_path / "shapes.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return shapes.read(tmp_path / "shapes.csv")


FORMS = {
    "clean": CLEAN,
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "a byte-order mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old line ends": CLEAN.replace("\n", "\r").rstrip(),
    "other case": CLEAN.swapcase().replace(" ", "_").replace(",", " , "),
    "a title, and empty rows": "Größen; für M, K,,\n\n".encode("cp1252")
    + CLEAN.replace("\n", "\n,,,,\n\n").encode(),
    "exponents": CLEAN.replace("4084", "4.084E+03").replace("768", "7.680e2"),
    "short names": CLEAN.replace("Transpose ", "T"),
    "remarks in the header": CLEAN.replace("A,", "A (0/1),").replace("M,", "M [rows],"),
    "a row commented out, and totals": CLEAN + "#8,8,8\n// 9,9,9\nTotal:,2848,5440\n",
    "a semicolon in a name": CLEAN.replace("B\n", "B,Notes; other\n"),
    "a comma in a name": CLEAN.replace(",", ";").replace("B\n", "B;Notes, other\n"),
    "repeats": CLEAN + CLEAN + "# the end\n",
    "other columns, in another order": (
        'Layer,transB,"N",K,M,TransposeA,\n"up, ""wide""\nx",FALSE,"4,096",2048.0,4 084,false,a\n'
        "down,,1280,768,1792,,\nsmall,TRUE,64,32,16,WAHR,\nonly a note,,,,,,\n"
    ),
}


@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_clean_result(data, tmp_path):
    assert list(read(tmp_path, data).lines) == EXPECTED


def test_what_is_left_out_is_named(tmp_path):
    rows = "Name,M,K,N,dtype,\n# old,16,512,256\n#2,8,8,8,fp32\nTotal,24,520,264\n"
    found = read(tmp_path, rows)
    assert list(found.lines) == [((8, 8, 8), (0, 1))]
    assert "columns are ignored: 1 ('Name'), 5 ('dtype');" in found.warnings[0]
    assert found.warnings[1].endswith("skipped as comments or totals: 2, 4")
    assert read(tmp_path, CLEAN).warnings == []


def test_the_header_says_which_operators(tmp_path):
    assert read(tmp_path, "n,d,s,b\n4,3,2,1E+00\n") == (
        ("B", "S", "D", "N"),
        {((1, 2, 3, 4), ()): 2},
        [],
    )
    assert list(read(tmp_path, "tokens,n,D\n16,4,4096\n").lines) == [((16, 4, 4096), ())]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("title\nM,K,N\n1,2,3\n\n4,x,6\n", "line 5, column 2 (K): 'x' is not a whole number"),
        ("M,K,N\n1,2\n", "line 2, column 3 (N): an empty cell"),
        ("M,K,N\n#REF!,2,3\n4,5,6\n", "line 2, column 1 (M): '#REF!'"),
        ("M,K,N\n#N/A,2,3\n4,5,6\n", "line 2, column 1 (M): '#N/A'"),
        ("M,K,N\n2E+03,2,3\n", "'2E+03' may have been rounded"),
        ("M,K,N\n0,2,3\n", "column 1 (M): '0'"),
        ("M,K,N\n1.5,2,3\n", "column 1 (M): '1.5'"),
        ("M,K,N\n1.02E+03,2,3\n", "column 1 (M): '1.02E+03'"),
        (f"M,K,N\n{'9' * 5000},2,3\n", "line 2, column 1"),
        ("M;K;N\n2.000;2;3\n", "'2.000' could be a fraction or a thousand"),
        ("M,K,N\n4,096,2,3\n", "line 2 has 4 cells, but the header has 3"),
        ("M,K,N,Transpose B\n1,2,3,2\n", "column 4 (Transpose B): '2' is not 0, 1"),
        ('M,K,N,note\n1,2,3,"open\n4,5,6,\n', "line 2 is not valid CSV"),
        ("M,K,N,n\n1,2,3,4\n", "two columns are called N"),
        ("1,2,3\n", "no header line that names the columns M,K,N"),
        ("", "no header line"),
        ("M,K,N\n", "no shapes"),
        (b"PK\3\4" + bytes(range(256)) * 4, "is not text"),
        ("M,K,N\n" + "".join(f"{m},1,1\n" for m in range(1, 10_002)), "limit of 10000 shapes"),
        (" " * (5 << 20), "limit of 4 MiB"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_fault_is_placed(data, words, tmp_path):
    with pytest.raises(ValueError, match=re.escape(words)):
        read(tmp_path, data)
