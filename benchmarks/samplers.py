"""Each sampler as a function from a problem to `run(seed, warmup, draws)`.

A run returns a function that gives the parameters' draws and the number of divergences, so that
reading a peer's output is not timed. All samplers keep their default target acceptance.
"""

import os
from dataclasses import replace
from functools import partial

import numpy as np

CHAINS = os.cpu_count()


def stacked(arrays):
    return np.concatenate([np.reshape(x, (*x.shape[:2], -1)) for x in arrays], axis=2)


def with_coarea(problem, method="auto"):
    import coarea

    def run(seed, warmup, draws):
        trace = coarea.sample(
            problem.model, draws=draws, warmup=warmup, chains=CHAINS, seed=seed, method=method
        )
        return lambda: (
            stacked(trace.posterior[x].values for x in problem.model.program.parameters),
            trace.sample_stats["diverging"].sum().item(),
        )

    return run


def with_numpyro(problem, dense_mass):
    import jax
    from numpyro.infer.hmc import hmc

    from benchmarks.problems import soft_log_density
    from coarea.target.density import Density

    model = problem.for_numpyro or problem.model
    log_density, size = soft_log_density(model)
    start, step = hmc(lambda q: -log_density(q))

    # NumPyro's own kernel in one loop, which spares it the compiling that `MCMC` repeats.
    @partial(jax.pmap, static_broadcasted_argnums=(2, 3))
    def chain(key, position, warmup, draws):
        def advance(state, _):
            state = step(state)
            return state, (state.z, state.diverging)

        state = start(position, warmup, dense_mass=dense_mass, rng_key=key)
        return jax.lax.scan(advance, state, length=warmup + draws)[1]

    def arguments(seed):
        positions = np.random.default_rng(seed).uniform(-2, 2, (CHAINS, size))
        return jax.random.split(jax.random.key(seed), CHAINS), positions

    executable = chain.lower(*arguments(0), 1000, problem.draws).compile()

    def run(seed, warmup, draws):
        if draws != problem.draws:
            return None
        positions, diverging = jax.block_until_ready(executable(*arguments(seed)))

        def read():
            values = jax.vmap(jax.vmap(Density.of(model).values))(np.array(positions)[:, warmup:])
            kept = stacked(np.asarray(values[x]) for x in problem.model.program.parameters)
            return kept, np.sum(np.array(diverging)[:, warmup:]).item()

        return read

    return run


def with_stan(problem, metric):
    import stanli

    model = stanli.Model(stan_code=problem.stan_code, data=problem.stan_data, fast_math=True)

    def run(seed, warmup, draws):
        fit = model.sample(
            chains=CHAINS, seed=seed, warmup=warmup, samples=draws, metric=metric, refresh=0
        )
        return lambda: (fit.draws(), fit.divergences.sum().item())

    return run


def with_nutpie(problem, low_rank):
    """On the Stan program, through the BridgeStan interface that stanli's library has."""
    import nutpie
    import stanli
    from nutpie.compile_stan import CompiledStanModel

    mir = stanli.stan_to_mir(problem.stan_code, fast_math=True)
    manifest = {"build_id": stanli.build_id(), "mir": mir, "name": "benchmark"}
    library = nutpie._lib.StanLibrary(stanli._runtime_lib_path())
    bare = CompiledStanModel(
        dims=None, _coords=None, code=problem.stan_code, data=None, library=library, model=None
    )
    model = replace(bare, data={"__stanli": manifest}).with_data(**problem.stan_data)

    def run(seed, warmup, draws):
        trace = nutpie.sample(
            model,
            draws=draws,
            tune=warmup,
            chains=CHAINS,
            seed=seed,
            progress_bar=False,
            save_warmup=False,
            low_rank_modified_mass_matrix=low_rank,
        )
        return lambda: (
            stacked(x.values for x in trace.posterior.data_vars.values() if x.size),
            trace.sample_stats["diverging"].sum().item(),
        )

    return run


PEERS = {
    "nutpie": partial(with_nutpie, low_rank=False),
    "nutpie, low rank": partial(with_nutpie, low_rank=True),
    "NumPyro": partial(with_numpyro, dense_mass=False),
    "NumPyro, dense": partial(with_numpyro, dense_mass=True),
    "Stan": partial(with_stan, metric="diag_e"),
    "Stan, dense": partial(with_stan, metric="dense_e"),
}
SAMPLERS = PEERS | {
    "coarea": with_coarea,
    "manifold": partial(with_coarea, method="manifold"),
    "penalty": partial(with_coarea, method="penalty"),
}
