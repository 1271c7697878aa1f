"""Files as people save them, and the errors that bad ones get."""

import json
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coarea
from coarea import ModelError
from coarea.frontends import stan
from coarea.frontends.stan import agreement
from coarea.frontends.stan.library import scalars
from coarea.frontends.stan.runtime import statements
from coarea.frontends.stan.translation import Translation

EXAMPLE = Path(__file__).parents[3] / "examples" / "stan" / "ellipse.stan"
PRIOR = "parameters { vector[2] x; }\nmodel {\n"
REFUSED = {
    "x ~ normal(0, 1)\n}": r"model.stan:4: syntax error",
    "x ~ normal(0, s); }": r'model.stan:3: semantic error. Identifier "s" not in scope',
    "for (i in 1:3)\n x[i] ~ normal(0, 1); }": r"model.stan:4: index 3 of 'x' is out of range",
    "x[{1, 0}] ~ normal(0, 1); }": r":3: index 0 of 'x' .* between 1 and 2",
    "vector[9] z; z[1] = x[1]; for (i in 2:10) z[i] = z[i - 1] * x[2]; }": "index 10 of 'z'",
    "x ~ normal([1, 2, 3]', 1); }": r":3: the sizes \[2\] and \[3\] do not match",
    "x ~ normal([1]', 1); }": r"sizes \[2\] and \[1\]",
    "vector[3] z = x; }": r"sizes \[3\] and \[2\]",
    "target += bessel_first_kind(1, x[1]); }": r":3: .* support the function 'bessel_first_kind'",
    "x[1] ~ wiener(1, 1, 0.5, 0); }": r":3: .* support the distribution 'wiener'",
    "tuple(real, real) t; }": r":3: .* tuples or complex numbers",
    "real z = x[1]; while (z < 3) z += 1; }": r":3: .* `while` condition that depends on param",
    "target += x[1 + (x[1] > 0)]; }": r":3: .* index that depends on parameters",
    'reject("no ", 3); }': r":3: the program rejects its input: no 3",
    "x ~ normal(0, -1); }": r"model.stan:3: the log density .* not finite",
    "target += 1 %/% 0; }": "divided by zero",
    "vector[2000000000] z; }": "limit of 200,000,000 elements",
    "for (i in 1:2000000000) target += x; }": "more than 20,000,000 iterations",
    f"target += {'(' * 50_000}1{')' * 50_000}; }}": ":3: the code is nested more than 100",
    f"target += {'-' * 20_000}1; }}": ":3: the code is nested more than 100",
    f"{'if (1) ' * 5000}; }}": ":3: the code is nested more than 100",
    " " * 1_000_001: "more than 1,000,000 characters",
    '#include "model.stan"': ":3: 'model.stan' includes itself",
    "#include absent.stan": ":3: the included file 'absent.stan' is not in",
}


@pytest.mark.parametrize("body", REFUSED, ids=lambda body: body[:30])
def test_a_bad_program_is_refused_quickly_at_its_line(body, load):
    start = time.process_time()
    with pytest.raises(ModelError, match=REFUSED[body]):
        load(PRIOR + body)
    assert time.process_time() - start < 5


def test_endless_loops_and_recursions_are_refused(load, monkeypatch):
    monkeypatch.setattr(statements, "MAX_ITERATIONS", 100)
    with pytest.raises(ModelError, match=r":3: this loop can only run one iteration at a time"):
        load(PRIOR + "while (1) { } }")
    with pytest.raises(ModelError, match="nested too deeply"):
        load("functions { real f(real x) { return f(x); } }" + PRIOR + "target += f(x[1]); }")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [(scalars.xp.sin, "slope in x"), (lambda x: scalars.xp.cos(x) + (x > 0), "changes differ")],
)
def test_a_faulty_translation_is_refused(wrong, message, load, monkeypatch):
    monkeypatch.setitem(scalars._ON_REALS, "cos", wrong)
    with pytest.raises(ModelError, match=f"does not match Stan's.*{message}"):
        load(PRIOR + "target += cos(x); }")


DECLARED = """data {
  int<lower=0> N; vector[N] y; matrix[2, 3] m; array[0, 2] int none; array[0] real absent;
} parameters { real x; } model { x ~ normal(m[1, 3], 1); }"""
GOOD = {"N": 3, "y": [1, 2.5, 3], "m": [[1, 2, 3], [4, 5, 6]], "none": []}
BAD_DATA = [
    ({"N": None}, "'N' must hold numbers, but it has null"),
    ({"N": 2.5}, "'N' must hold integers"),
    ({"N": -1}, "N is not within its lower bound: it is -1"),
    ({"N": [3]}, r"'N' is declared as a single number, but the data give it with the size \[1\]"),
    ({"y": [1, 2]}, r"model.stan:2: 'y' is declared with the size \[3\], .* size \[2\]"),
    ({"y": [1, "2,5", 3]}, "'y' must hold numbers, but it has '2,5'"),
    ({"y": np.ma.masked_equal([1, 2, 3], 2)}, "'y' has masked values"),
    ({"m": [[1, 2], [3, 4], [5, 6]]}, r"'m' is declared with the size \[2, 3\]"),
    ({"m": np.full((2, 3), np.nan)}, "model.stan:3: .* NaN or infinite values in 'm'"),
    ({"m": [[1, 2, 3], [4]]}, "'m' is not rectangular"),
    ('{"n": 3}', "no variable 'N'. They do have 'n'"),
    ('{"N": 3,\n}', r"data.json:\d: this is not valid JSON"),
    ('{"N": 3, "N": 4}', "defines 'N' twice"),
    ("[1]", "one JSON object"),
    ('{"N": ' + "[" * 100_000, "nested too deeply"),
    ('{"N": 1' + "0" * 400 + "}", "'N' has a number that is too large"),
    ("{}".encode("utf-16").decode("latin-1"), "save it as UTF-8"),
]


@pytest.mark.parametrize(("data", "message"), BAD_DATA, ids=range(len(BAD_DATA)))
def test_bad_data_are_named(data, message, load, tmp_path):
    if isinstance(data, str):
        (tmp_path / "data.json").write_text(data, encoding="latin-1")
    with pytest.raises(ModelError, match=message):
        load(DECLARED, tmp_path / "data.json" if isinstance(data, str) else GOOD | data)


def test_data_follow_cmdstans_rules(tmp_path):
    (tmp_path / "model.stan").write_text(DECLARED)
    text = json.dumps(GOOD | {"N": 5, "y": ["Inf", "-infinity", "NaN", np.inf, 1], "note": "é"})
    (tmp_path / "data.json").write_text(text, encoding="utf-8-sig")
    data = Translation(tmp_path / "model.stan", str(tmp_path / "data.json")).blocks.data
    np.testing.assert_array_equal(data["y"], [np.inf, -np.inf, np.nan, np.inf, 1])
    assert (data["m"].dtype, data["none"].shape, data["absent"].shape) == (float, (0, 2), (0,))
    frames = GOOD | {"y": pd.Series([1, 2, 3], [7, 8, 9]), "m": pd.DataFrame(GOOD["m"]), "N": 3.0}
    assert Translation(tmp_path / "model.stan", frames).blocks.data["m"][0, 2] == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_windows_files_with_includes_keep_their_lines(encoding, tmp_path, capfd):
    files = {
        "model.stan": '// Café\nparameters { real x; }\nmodel {\n#include "my parts/prior.stan"\n'
        "/* #include nothing\n à */ exp(x) ~ gamma(2, 1); }",
        "my parts/prior.stan": "// Señal\n\n#include <inner.stan>",
        "my parts/inner.stan": '\nx ~ normal(0, 1); print("// #include x");',
    }
    (tmp_path / "my parts").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    sources = coarea.from_stan(tmp_path / "model.stan").program.sources
    assert sources == {"x": "my parts/inner.stan:2", "exp(x)": "model.stan:6"}
    assert capfd.readouterr().out == ""


def test_missing_files_and_packages_are_named(tmp_path, monkeypatch):
    with pytest.raises(ModelError, match=r"Cannot read the Stan program .*absent.stan"):
        coarea.from_stan(tmp_path / "absent.stan")
    with pytest.raises(ModelError, match=r"Cannot read the data file .*absent.json"):
        coarea.from_stan(EXAMPLE, tmp_path / "absent.json")
    monkeypatch.setattr(stan, "find_spec", lambda name: None)
    with pytest.raises(coarea.CoareaError, match=r'pip install "coarea\[stan\]"'):
        coarea.from_stan(EXAMPLE)


PIECES = [*"(){}[]<>,;:|'\"~=+-*/^?!#.\\\n é0", "/*", "1e999", "T", "for", "real", "x", "tuple", ""]
MUTATION = st.tuples(st.integers(0, 400), st.integers(0, 6), st.sampled_from(PIECES))


@settings(max_examples=150)
@given(st.lists(MUTATION, min_size=1, max_size=3))
def test_a_mutated_program_loads_or_gets_an_error_with_its_place(load, mutations):
    text = EXAMPLE.read_text()
    for start, length, piece in mutations:
        text = text[:start] + piece + text[start + length :]
    with pytest.MonkeyPatch.context() as patch, suppress(_LoadedError):
        # The comparison compiles, and it is the reading that is under test.
        patch.setattr(agreement.Comparison, "__init__", _loaded)
        with pytest.raises(ModelError, match=r"model\.stan") as caught:
            load(text, {"width": 3, "measured": 1.5})
        assert "cannot evaluate" not in str(caught.value)
        assert "cannot read this syntax" not in str(caught.value)


class _LoadedError(BaseException):
    pass


def _loaded(*arguments):
    raise _LoadedError
