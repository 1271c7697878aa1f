"""A traced function is what was written, and equals another only if they compute alike."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.scipy import special

import coarea
from coarea.compilation import compiled
from coarea.model.linearity import is_affine
from coarea.model.sparsity import sparsity
from coarea.model.traced import Traced, trace
from tests.support import assert_mean, posterior

X = np.array([0.5, 1.5])


def traced(function):
    return trace(function, X, "the function")


def is_same(first, second):
    return jax.tree.structure(first) == jax.tree.structure(second)


def run(task, function):
    return compiled(task, function, X)(function, X)


def slope(function, x):
    return jax.grad(lambda x: function(x).sum())(x)


def curvature(function, x):
    return jax.grad(lambda x: slope(function, x).sum())(x)


def with_jvp(value, derivative, **options):
    function = jax.custom_jvp(lambda x: value(x))
    function.defjvp(lambda x, dx: (function(*x), derivative(*x) * dx[0]), **options)
    return function


def with_vjp(value, derivative):
    function = jax.custom_vjp(lambda x: value(x))
    function.defvjp(lambda x: (value(x), x), lambda x, weight: (derivative(x) * weight,))
    return function


def outside(function):
    return lambda x: jax.pure_callback(function, jax.typeof(x), x, vmap_method="sequential")


def in_scan(function):
    return lambda x: jax.lax.map(lambda _: function(x), np.arange(1))[0]


def ruled(a):
    return with_jvp(lambda x: a * x**2, lambda x: 2 * a * x)


# Each is a x², with `a` where a printed program does not show it.
HIDDEN = {
    "jit": lambda a: jax.jit(lambda x: a * x**2),
    "scalar": lambda a: lambda x: a[0, ...] * x**2,
    "jvp": ruled,
    "vjp": lambda a: with_vjp(lambda x: a * x**2, lambda x: 2 * a * x),
    "second rule": lambda a: with_jvp(
        lambda x: a * x**2, with_jvp(lambda x: 2 * a * x, lambda _: 2 * a)
    ),
    "rule in jit": lambda a: jax.jit(ruled(a)),
    "rule in scan": lambda a: in_scan(ruled(a)),
    "rule in remat": lambda a: jax.checkpoint(ruled(a)),
    "rule in cond": lambda a: lambda x: jax.lax.cond(x[0] > 0, ruled(a), jnp.sin, x),
}
# These cannot be copied, only told apart.
LIVE = {
    "callback": lambda a: with_jvp(
        outside(lambda x: a * x**2), with_jvp(outside(lambda x: 2 * a * x), lambda _: 2 * a)
    ),
    "symbolic zeros": lambda a: with_jvp(
        lambda x: a * x**2, lambda x: 2 * a * x, symbolic_zeros=True
    ),
}


def derivatives(function, x):
    return function(x), slope(function, x), curvature(function, x)


@pytest.mark.parametrize("kind", HIDDEN | LIVE)
def test_hidden_data_give_their_own_values_and_derivatives(kind):
    for a in (2.0, 3.0):
        data = np.full(2, a)
        function = traced((HIDDEN | LIVE)[kind](data))
        data[:] = a if kind in LIVE else np.nan
        np.testing.assert_allclose(run(derivatives, function), [a * X**2, 2 * a * X, [2 * a] * 2])


@given(st.sampled_from(sorted(HIDDEN)), *[st.sampled_from([0.0, -0.0, 1.0, 1 + 2e-16])] * 2)
def test_hidden_data_are_the_same_only_bit_for_bit(kind, first, second):
    functions = [traced(HIDDEN[kind](np.full(2, a))) for a in (first, second)]
    assert is_same(*functions) == (first.hex() == second.hex())


def test_a_rule_keeps_the_value_that_its_variable_had():
    functions = []
    for a in (2.0, 3.0):
        functions.append(traced(with_jvp(lambda x: a * x, lambda _: a)))  # noqa: B023
    np.testing.assert_array_equal([run(slope, x) for x in functions], [[2, 2], [3, 3]])


def test_rules_that_go_on_for_ever_are_told_apart_at_any_depth():
    def tower(depth, last):
        if not depth:
            return lambda x: last * x
        return with_jvp(lambda x: depth * x, lambda x: tower(depth - 1, last)(x))

    assert is_same(traced(tower(3, 1.0)), traced(tower(3, 1.0)))
    for depth in (3, 20):
        assert not is_same(traced(tower(depth, 1.0)), traced(tower(depth, 2.0)))


def test_a_primitive_of_another_library_is_taken_to_differ():
    primitive, state = Primitive("mul"), {}
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: state["a"] * x, False))
    for state["a"] in (2.0, 3.0):
        np.testing.assert_array_equal(run(Traced.__call__, traced(primitive.bind)), state["a"] * X)


def test_callbacks_that_only_claim_to_be_equal_differ():
    class Shift(float):
        def __call__(self, x):
            return x + self.by

    for by in (1.0, 2.0):
        shift = Shift()
        shift.by = by
        np.testing.assert_array_equal(run(Traced.__call__, traced(outside(shift))), X + by)


def library(data):
    def function(x):
        matrix = jnp.outer(x, x) + jnp.diag(data)
        return [
            *(f(data * x) for f in (jax.nn.relu, jax.nn.softplus, special.log_ndtr, special.logit)),
            *(f(data, x) for f in (special.xlogy, special.xlog1py, special.gammainc, jnp.hypot)),
            *(f(matrix) for f in (jnp.linalg.cholesky, jnp.linalg.slogdet, jnp.linalg.eigh)),
            jnp.linalg.solve(matrix, x),
            jnp.interp(x, data, data),
            jax.lax.scan(lambda a, b: (jnp.logaddexp(a, b), a), 0.0, x),
            jnp.sort(x).at[0].add(1.0),
            outside(np.sin)(x),
        ]

    return function


def test_library_functions_with_new_data_are_the_same():
    assert is_same(traced(library(X)), traced(library(X + 1)))


@pytest.mark.parametrize("kind", ["jvp", *LIVE])
def test_a_function_that_is_traced_again_stays_itself(kind):
    function = traced((HIDDEN | LIVE)[kind](X))
    assert is_same(traced(function), traced(function))


def test_what_is_not_proved_the_same_shares_machine_code_if_it_lowers_alike():
    first, second = (traced(LIVE["symbolic zeros"](2.0)) for _ in range(2))
    assert not is_same(first, second)
    assert compiled(slope, first, X)._compiled is compiled(slope, second, X)._compiled


def accumulate(x):
    total = jax.new_ref(jnp.zeros(2))
    total[0] = x[1]

    def step(i, _):
        total[i] += x[i] ** 3

    jax.lax.fori_loop(0, 2, step, None)
    return total[...]


def branch_and_wait(x):
    total, count = jax.new_ref(x**3), jax.new_ref(0)

    def count_up(_):
        count[...] += 1

    def shift():
        jax.ref.addupdate(total, slice(0, 1), x[1:] * count[...] / 3)

    jax.lax.while_loop(lambda _: count[...] < 3, count_up, None)
    jax.lax.cond(x[0] > 0, jax.jit(shift), lambda: None)
    return jax.freeze(total)


def through_an_outer_ref():
    scratch = jax.new_ref(jnp.array([1.0, 0.0]))

    def function(x):
        scratch[...] = scratch[...] * x[1] + x**3
        return scratch[...]

    return function


@pytest.mark.parametrize(
    "make",
    [
        lambda: accumulate,
        lambda: jax.jit(accumulate),
        lambda: branch_and_wait,
        through_an_outer_ref,
    ],
)
def test_writes_to_a_ref_count(make):
    function = traced(make()).select(lambda x: x).folded()
    expected = [X**3 + [X[1], 0], 3 * X**2 + [0, 1], 6 * X]
    np.testing.assert_allclose(run(derivatives, function), expected)
    assert not is_affine(function)
    assert sparsity(function).toarray()[[0, 0, 1], [0, 1, 1]].all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_random_keys_are_data(wrap):
    for key in map(jax.random.key, (1, 2)):
        function = traced(wrap(lambda x, key=key: x + jax.random.normal(key)))
        np.testing.assert_allclose(run(Traced.__call__, function), X + jax.random.normal(key))


@pytest.mark.slow
def test_each_model_is_sampled_as_written(tmp_path):
    def build(centre):
        def model():
            x = numpyro.sample("x", dist.Normal())
            total = jax.new_ref(0.0 * x)
            total[...] -= with_jvp(outside(lambda x: x - centre), jnp.ones_like)(x) ** 2 / 2
            numpyro.factor("pull", total[...])

        return coarea.from_numpyro(numpyro.handlers.seed(model, 0))

    for centre in (-2.0, 6.0):
        x = posterior(build(centre), 1500, warmup=200, chains=2, checkpoint=tmp_path / str(centre))
        assert_mean(x["x"], centre / 2, 0.0)
    with pytest.raises(coarea.ModelError, match="another model"):
        posterior(build(1.0), 1500, warmup=200, chains=2, checkpoint=tmp_path / "6.0")
