"""The stages that lead from a model to a plan, in their order and with every fall-back.

0. `Presolved`: linear constraints within limits, which `_reflected` plans for where it can.
1. `survey`: where the density has its mass, and what the constraints look like there.
2. `reduce`: starting points, and the target with its lifted rows and its solver.
3. `judge`: a refusal, if there is a witness that the target is improper.
4. `explore`: pilot chains, which find the components and modes.
5. `weigh`: the cheapest moves that are seen to link those, or else a warning.

The analyses call the stages that they need. Each stage strays into overflow and discards it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby

import numpy as np

from coarea.errors import CoareaError, ImproperError, InfeasibleError, ModelError
from coarea.mcmc.moves import Moves
from coarea.model.problem import Problem
from coarea.planning.atlas import MAX_JUMPED, can_chart, fit_atlas
from coarea.planning.census import NEGLIGIBLE, Census
from coarea.planning.components import Component, is_negligible
from coarea.planning.corners import Chords
from coarea.planning.crossing import bottleneck, cross, longer
from coarea.planning.gaussian import Gaussian
from coarea.planning.gaussian_block import GaussianBlock
from coarea.planning.landscape import Landscape
from coarea.planning.lifting import Method, dearness, may_be_tight
from coarea.planning.pilots import USUAL_RUN, Budget, Pilots
from coarea.planning.plan import Plan
from coarea.planning.presolve import Presolved, Substitution
from coarea.planning.reduction import Reduction, build_target, stiffened
from coarea.planning.reflection import Reflection
from coarea.planning.search import Search
from coarea.planning.starts import find_starts
from coarea.planning.stated import with_stated_bounds
from coarea.planning.symmetry import all_symmetries, mirror_images
from coarea.planning.tempering import tune_loosening
from coarea.progress import Report, silent
from coarea.target.normals import NormalTerm, normal_terms, restated
from coarea.target.slacks import with_slacks
from coarea.target.tied import exposed

# The least search takes some 400 iterations. A run that cannot afford twice that gets none.
_LEAST_ITERATIONS = 800
# More components than the first count are many, and more than the second are not listed.
_FEW, _LISTED = 8, 32
# Batches of fresh starts, once there are several components. Two in turn must find nothing new.
_BATCHES = 8
# In nats. A component with under 1% of the heaviest one's mass does not prolong the search.
_LIGHT = 4.6
# In a trajectory. Beside so many, a search for corners costs next to nothing.
_MANY_STEPS = 20


@dataclass(frozen=True)
class Options:
    method: Method = "auto"
    normals: Method | None = None
    """The method for the normal terms of the density, if it is not `method`."""
    init: np.ndarray | None = None
    """Coordinates to start from, with NaN for those that are left open."""
    search: bool = True
    allow_improper: bool = False
    may_drift: bool = False
    """Allows a level line, such as the position of a molecule, beside what is wanted."""
    either_measure: bool = False
    """The model under the other measure will then compile nothing."""
    iterations: int = USUAL_RUN
    """Of the whole run, which bounds the search."""
    presolve: bool = True
    """Without it, positions begin with the model's own coordinates."""
    report: Report = silent
    on_reduction: Callable[[Reduction], object] = lambda _: None
    """Is told of the target before the kernel compiles, so that other work can overlap."""


@dataclass(frozen=True)
class Exploration:
    search: Search
    pilots: Pilots
    census: Census


@np.errstate(all="ignore")
def make_plan(model: Problem, seed: np.random.SeedSequence, options: Options) -> Plan:
    """For a model whose `keep` is settled."""
    rng = np.random.default_rng(seed.spawn(1)[0])
    stated = with_stated_bounds(model) if options.presolve else model
    presolved = Presolved.of(exposed(stated)) if options.presolve else None
    usual = partial(_with_bijectors, stated, presolved, rng, seed, options)
    reflection = presolved and Reflection(presolved, rng)
    is_lifting = options.method == "manifold" and any(c.is_soft for c in model.constraints)
    if not (presolved and reflection and reflection.is_possible) or is_lifting:
        return replace(usual(), model=model)

    reflected = cache(partial(_reflected, model, presolved, reflection, seed, options))
    is_explicit = not stated.bounds and Substitution(presolved).is_whole
    if not is_explicit and reflection.is_promising:
        plan = reflected()
        if plan and plan.is_weighted and reflection.is_settled:
            return plan
        if not (plan or options.allow_improper) and (error := reflection.level_way_out()):
            raise error
    try:
        return replace(usual(), model=model)
    except ModelError, InfeasibleError:  # The polytope has points, so only this way has failed.
        if (plan := reflected()) is None:
            raise
        return plan


def _reflected(
    model: Problem,
    presolved: Presolved,
    reflection: Reflection,
    seed: np.random.SeedSequence,
    options: Options,
) -> Plan | None:
    """It has no moves, so it is not weighted if the search finds several modes."""
    init, warnings = presolved.coordinates(_padded(options.init, presolved.model)), list[str]()
    budget = Budget(options.iterations, 1.0, options.report)
    if not (reduction := reflection.reduction(seed.spawn(1)[0], budget, init)):
        return None
    reduction = replace(reduction, fixed=tuple(presolved.fixed))
    plan = Plan(model, reduction, options.method, options.init, gradients=budget.spent)
    options.on_reduction(reduction)
    if reflection.has_one_mode(reduction):
        return replace(plan, is_log_concave=True)
    is_closed = np.isfinite(presolved.polytope.upper - presolved.polytope.lower).all()
    is_cut_prior = not model.constraints and model.program.proper >= set(model.program.parameters)
    if not (is_closed or is_cut_prior):
        # Walls may leave a way out, and the witnesses of that are sought in the bijectors.
        with suppress(ModelError, InfeasibleError):
            rng = np.random.default_rng(seed.spawn(1)[0])
            _, warnings = _proper(
                presolved.model, presolved, rng, replace(options, method="penalty")
            )
    if not (found := explore(reduction, seed.spawn(1)[0], options)):
        return replace(plan, warnings=tuple(warnings))
    is_single, spent = found.census.is_single, plan.gradients + found.pilots.budget.spent
    warnings += [] if is_single else [_unweighted(reduction, found.census)]
    return replace(
        plan, census=found.census, is_weighted=is_single, gradients=spent, warnings=tuple(warnings)
    )


def _with_bijectors(
    model: Problem,
    presolved: Presolved | None,
    rng: np.random.Generator,
    seed: np.random.SeedSequence,
    options: Options,
) -> Plan:
    """The plan in unconstrained coordinates, where each bound has a slack."""

    def reduced(terms: list[NormalTerm]) -> tuple[Reduction, list[str]]:
        own = exposed(restated(model, terms) if terms else model)
        simpler = Presolved.of(own) if terms and presolved else presolved
        reduction, warnings = _proper(own, simpler, rng, options)
        if options.either_measure and not simpler:
            reduction = reduction.for_either_measure({c.name for c in model.constraints})
        return reduction, warnings

    @cache
    def explored(reduction: Reduction) -> Exploration | None:
        options.on_reduction(reduction)
        return explore(reduction, seed.spawn(1)[0], options)

    def seen() -> list[Component]:
        return found.census.components if (found := explored(reduction)) else []

    normals = options.normals or options.method
    terms = [] if normals == "penalty" else sorted(normal_terms(model), key=dearness)
    reduction, warnings = reduced([])
    lifted: list[NormalTerm] = []
    for _, tier in groupby(terms, dearness if normals == "auto" else lambda _: ()):
        suspects = [x for x in tier if normals != "auto" or may_be_tight(x, reduction.starts, seen)]
        # What rules out a restated model is no fault of the one that was written.
        with suppress(CoareaError):
            rival = reduced(lifted + suspects)[0] if suspects else reduction
            if rival.target.n_lifted > reduction.target.n_lifted:
                reduction, lifted = rival, lifted + suspects

    plan = Plan(model, reduction, options.method, options.init, warnings=tuple(warnings))
    return weigh(plan, found, seed.spawn(1)[0]) if (found := explored(reduction)) else plan


@np.errstate(all="ignore")
def survey(
    model: Problem,
    rng: np.random.Generator,
    init: np.ndarray | None = None,
    gaussian: Gaussian | None = None,
) -> Landscape:
    """In the model's own coordinates. A `gaussian` that fits the same density saves fitting one."""
    hint = None if init is None else np.nan_to_num(init)
    return Landscape(centred(model, rng), rng, hint, gaussian)


def centred(model: Problem, rng: np.random.Generator) -> Problem:
    """The model in the same parameters, with a term in place of each `keep`."""
    return GaussianBlock(model, rng).centred() if any(c.keep for c in model.constraints) else model


@np.errstate(all="ignore")
def reduce(landscape: Landscape, method: Method, init: np.ndarray | None = None) -> Reduction:
    """The target whose positions begin with the model's own coordinates, and starts on it."""
    starts = find_starts(landscape, init)
    if error := starts.degeneracy():
        raise error
    return Reduction(build_target(starts, method), starts)


@np.errstate(all="ignore")
def judge(reduction: Reduction, may_drift: bool = False) -> list[str]:
    """Raise an `ImproperError` if there is a witness, or warn of one that no chain would reach."""
    if (witness := reduction.propriety.witness(may_drift)) and witness.cause != "distant":
        raise witness.error
    return [str(witness.error)] if witness else []


@np.errstate(all="ignore")
def explore(
    reduction: Reduction, seed: np.random.SeedSequence, options: Options
) -> Exploration | None:
    """Run a pilot from each of the first starts. None if there is to be no search."""
    landscape, target = reduction.starts.landscape, reduction.target
    budget = Budget(options.iterations, reduction.work, options.report)
    if not options.search or budget.iterations < _LEAST_ITERATIONS:
        return None
    search = Search(reduction, options.may_drift or options.allow_improper)
    # Under several equations, mirror images may differ only in orientation, as the two halves of
    # the orthogonal group do. No statistic of the draws shows that, so those moves are always made.
    may_hide = len(np.setdiff1d(landscape.binding, landscape.linear)) > 1
    moves = Moves(mirror_images(landscape) if may_hide else None)
    pilots = Pilots(target, target.size, moves, seed, budget)
    # If the components are many, symmetries may call for a second search.
    census = search.explore(pilots, search.starts.first(), _FEW, reserve=0.6)
    if census.is_complete and len(starts := search.starts.variants(census)):
        census = search.explore(pilots, starts, _FEW, census)
    return Exploration(search, pilots, census)


@np.errstate(all="ignore")
def weigh(plan: Plan, found: Exploration, seed: np.random.SeedSequence) -> Plan:
    """The plan with the moves that its components need, or with a warning that none works."""
    reduction, search, pilots, census = plan.reduction, found.search, found.pilots, found.census
    budget, shown = pilots.budget, found.census

    def planned(moves: Moves, is_weighted: bool = True) -> Plan:
        warnings = plan.warnings + (() if is_weighted else (_unweighted(reduction, shown),))
        done = partial(replace, plan, moves=moves, census=shown, is_weighted=is_weighted)
        is_cornered = pilots.has_corners or _has_costly_corners(reduction, shown)
        return done(gradients=budget.spent, has_corners=is_cornered, warnings=warnings)

    def jumps(components: list[Component]) -> Moves:
        symmetries = pilots.moves.symmetries or mirror_images(reduction.starts.landscape)
        return Moves(symmetries, fit_atlas(reduction, components))

    # Where they are many or large, or meet in corners, symmetries may make them few.
    is_large = pilots.dimension > MAX_JUMPED and not census.is_single
    if (pilots.has_corners or is_large or not census.is_complete) and (
        symmetries := all_symmetries(reduction.starts.landscape, census.components[0].steps)
    ):
        pilots = pilots.with_moves(Moves(symmetries))
        starts = np.vstack([search.starts.fresh(census), census.ends[census.labels != NEGLIGIBLE]])
        census = search.explore(pilots, starts, _FEW)

    if found.census.is_single and census.is_single:
        if not (can_chart(reduction, 8) and (slow := bottleneck(pilots, reduction, census))):
            return planned(pilots.moves)
        return planned(jumps([slow]))

    census, is_listed = _listed(search, pilots, census)
    # Users are shown the components as trajectories see them, unless far heavier ones turned up.
    if not pilots.is_moving or is_negligible(shown.components[0].mass.high, census.components):
        shown = census
    if census.is_single:
        return planned(pilots.moves)

    # Jumps among a part of the components would make the chains agree, and hide the rest.
    jumping, is_linked = pilots, False
    if is_listed and can_chart(reduction, len(census.components)):
        jumping = pilots.with_moves(jumps(longer(pilots, census)))
        is_linked, is_quick = cross(jumping, census.components)
        if is_quick:
            return planned(jumping.moves)

    if excursions := tune_loosening(reduction, census, seed, pilots):
        loosening = pilots.with_moves(pilots.moves._replace(loosening=excursions))
        does_link, is_quick = cross(loosening, census.components[:_FEW])
        if is_quick or (does_link and not is_linked):
            return planned(loosening.moves)
    return planned(jumping.moves) if is_linked else planned(pilots.moves, is_weighted=False)


def _has_costly_corners(reduction: Reduction, census: Census) -> bool:
    """Whether trajectories are long, and chords of the set show corners that may be the cause."""
    rows, steps = reduction.starts.landscape.binding, max(x.steps for x in census.components)
    is_slow = len(rows) > 0 and not reduction.target.is_flat and steps > _MANY_STEPS
    return is_slow and Chords(reduction.starts, rows).cross_a_corner


def _listed(search: Search, pilots: Pilots, census: Census) -> tuple[Census, bool]:
    """With what fresh starts find, and whether they stopped finding more within the budget."""
    idle, rng = 0, search.reduction.starts.landscape.rng
    for _ in range(_BATCHES):
        if idle == 2 or not pilots.budget.has_left(0.5):
            break
        count, best = census.count_within(_LIGHT), census.components[0]
        chosen = rng.permutation(count)[: 1 + count // 3]
        varied = (search.starts.variants(census, x) for x in chosen)
        starts = np.vstack([search.starts.fresh(census), *varied])
        census = search.explore(pilots, starts, _LISTED - len(census.components), census)
        is_higher = census.components[0].log_mass > best.log_mass + _LIGHT
        idle = 0 if is_higher or census.count_within(_LIGHT) > count else idle + 1
        if not census.is_complete:
            return census, False
    # While a component has been reached only once, further starts would find others (Good 1953).
    reached = np.bincount(census.labels[census.labels >= 0])[: census.count_within(_LIGHT)]
    return census, census.is_complete and bool(reached.min() > 1)


def _padded(init: np.ndarray | None, model: Problem) -> np.ndarray | None:
    """With the coordinates that the model has gained left open."""
    if init is None:
        return None
    added = model.program.layout.size - init.shape[1]
    return np.pad(init, [(0, 0), (0, added)], constant_values=np.nan)


def simplified(
    model: Problem, init: np.ndarray | None = None, substitutes: bool = True
) -> tuple[Problem, np.ndarray | None]:
    """The model with slacks for its bounds and no fixed variables, and `init` to match."""
    model = with_slacks(with_stated_bounds(model))
    init = _padded(init, model)
    if (presolved := Presolved.of(model)) is None:
        return model, init
    substitution = Substitution(presolved, substitutes)
    return substitution.model, substitution.coordinates(init)


def _proper(
    model: Problem, presolved: Presolved | None, rng: np.random.Generator, options: Options
) -> tuple[Reduction, list[str]]:
    """The first three stages for an `exposed` model, in the coordinates that are best to sample."""
    init, method = _padded(options.init, model), options.method
    substitution, given = presolved and Substitution(presolved), model
    if substitution:
        model, init = substitution.model, substitution.coordinates(init)

    def solved(block: GaussianBlock) -> Reduction:
        own = None if init is None else block.standardise(init)
        reduction = reduce(survey(block.non_centred(), rng, own), method, own)
        return replace(reduction, target=replace(reduction.target, solved=block.constraints))

    keeps = any(c.keep for c in model.constraints)
    # A surface measure is defined in the declared parameters, which solving would replace.
    can_solve = not any(c.measure == "surface" and not c.keep for c in model.constraints)
    if keeps and can_solve:
        reduction = solved(GaussianBlock(model, rng))
    else:
        reduction = reduce(survey(model, rng, init), method, init)
        if stiffer := stiffened(reduction):
            reduction = reduce(survey(stiffer, rng, init), method, init)
    if presolved and substitution:
        target = replace(reduction.target, solved=substitution.solved)
        reduction = replace(reduction, target=target, fixed=tuple(presolved.fixed))
    try:
        warnings = judge(reduction, options.may_drift)
    except ImproperError as error:
        if not options.allow_improper:
            raise
        return reduction, [f"The draws describe no distribution, if this is so: {error}"]

    # With no data to hold it open, a hierarchical prior is a funnel.
    has_data = model.has_likelihood and model.program.likelihood
    is_bare = model is given and model.constraints and can_solve and not keeps and not has_data
    if is_bare and (scales := reduction.propriety.funnel_scales()):
        with suppress(ModelError):  # It is not linear and Gaussian.
            reduction = solved(GaussianBlock(model, rng, scales))
    return reduction, warnings


def _unweighted(reduction: Reduction, census: Census) -> str:
    names = dict.fromkeys(repr(c.name) for c in reduction.target.density.constraints)
    if len(census.components) == 1:
        return (
            "The weights of the components or modes are unknown. Pilot chains found one, but the "
            "search used up its budget while some had yet to join it. So the draws may miss "
            f"others. A longer run gets a longer search, up to {USUAL_RUN:,} iterations in all."
        )
    return (
        f"The weights of the components or modes are unknown. Pilot chains stayed apart in "
        f"at least {len(census.components)} of them"
        f"{' under ' * bool(names)}{', '.join(names)}, and no move was seen to reach them all. So "
        "the draws may misweight them, or miss some. Choose the one you mean with bounds or "
        "with one more constraint. If they are mirror images, any one may do."
    )
