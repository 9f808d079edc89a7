"""The three Sinkhorn solvers against POT. With no GPU, the Triton kernel runs in Triton's interpreter."""

import numpy as np
import ot
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import cosine_similarity

from mpd.kernels import sinkhorn_numpy, sinkhorn_torch, sinkhorn_triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore:Sinkhorn did not converge")


def with_torch(views, prototypes, reg, rounds):
    return sinkhorn_torch.transport_scores(torch.tensor(views), torch.tensor(prototypes), reg, rounds).numpy()


def with_triton(views, prototypes, reg, rounds):
    views, prototypes = torch.tensor(views, device=DEVICE), torch.tensor(prototypes, device=DEVICE)
    return sinkhorn_triton.transport_scores(views, prototypes, reg, rounds).cpu().numpy()


SCORERS = {"numpy": sinkhorn_numpy.transport_scores, "torch": with_torch, "triton": with_triton}
SOLVERS = {
    "numpy": sinkhorn_numpy.solve,
    "torch": lambda similarity, *rest: sinkhorn_torch.solve(torch.tensor(similarity), *rest).numpy(),
}
each_scorer = pytest.mark.parametrize(
    "scores",
    [pytest.param(f, id=name, marks=[pytest.mark.slow] * (name == "triton")) for name, f in SCORERS.items()],
)
each_solver = pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)
seeds, sides = st.integers(0, 2**32), st.integers(1, 16)
regs = st.sampled_from([0.002, 0.02, 0.049, 0.05, 0.1, 1.0])


def vectors(seed, texts, classes, p, q, width):
    """Views and prototypes near a plane, so that their cosines fill [-1, 1] at any width."""
    rng = np.random.default_rng(seed)
    plane = rng.normal(size=(2, width))
    return [
        (rng.normal(size=(*shape, 2)) @ plane + 0.3 * rng.normal(size=(*shape, width))).astype(np.float32)
        for shape in [(texts, p), (classes, q)]
    ]


def pot_plan(similarity, reg, rounds):
    # POT scales columns first and we scale rows first, so it gets the transposed problem.
    cost = 1 - similarity.T.astype(np.float64)
    return ot.sinkhorn(*map(ot.unif, cost.shape), cost, reg, "sinkhorn_log", rounds, stopThr=0).T


def pot_scores(views, prototypes, reg, rounds):
    cosines = [[cosine_similarity(view, own) for own in prototypes] for view in views.astype(np.float64)]
    return np.array([[(pot_plan(each, reg, rounds) * each).sum() for each in row] for row in cosines])


@each_scorer
@pytest.mark.parametrize(
    "shape, reg, rounds",
    [
        ((5, 3, 3, 3, 128), 0.1, 20),
        ((1, 2, 1, 1, 1), 0.1, 20),
        ((3, 2, 1, 5, 7), 0.1, 20),
        ((3, 2, 4, 1, 33), 0.1, 20),
        ((2, 3, 2, 3, 1023), 0.05, 20),
        ((3, 5, 5, 7, 37), 0.05, 20),
        ((3, 3, 16, 16, 20), 0.1, 20),
        ((3, 2, 3, 3, 5), 0.1, 1),
        ((3, 2, 7, 3, 5), 0.1, 1),
        ((3, 2, 3, 2, 5), 0.01, 1),
        ((4, 3, 3, 3, 16), 0.01, 20),
        ((2, 2, 13, 2, 3), 0.001, 50),
    ],
)
def test_scores_match_pot(scores, shape, reg, rounds):
    views, prototypes = vectors(0, *shape)
    got = scores(views, prototypes, reg, rounds)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, pot_scores(views, prototypes, reg, rounds), atol=2e-5)


@each_scorer
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(seed=seeds, p=sides, q=sides, width=st.integers(1, 40), reg=regs, rounds=st.integers(1, 8))
def test_random_shapes_match_pot_whatever_the_order_and_length_of_vectors(
    scores, seed, p, q, width, reg, rounds
):
    views, prototypes = vectors(seed, 2, 2, p, q, width)
    rng = np.random.default_rng(seed)
    changed = [
        rng.permutation(each, axis=1) * rng.uniform(1e-3, 1e3, (*each.shape[:2], 1)).astype(np.float32)
        for each in (views, prototypes)
    ]
    np.testing.assert_allclose(
        scores(*changed, reg, rounds), pot_scores(views, prototypes, reg, rounds), atol=5e-5
    )


@each_solver
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(seed=seeds, p=sides, q=sides, reg=regs, rounds=st.integers(1, 30), extreme=st.booleans())
def test_plans_match_pot(solve, seed, p, q, reg, rounds, extreme):
    similarity = np.random.default_rng(seed).uniform(-1, 1, (p, q)).astype(np.float32)
    similarity = np.sign(similarity) if extreme else similarity
    plan = solve(similarity, reg, rounds)
    np.testing.assert_allclose(plan, pot_plan(similarity, reg, rounds), atol=1e-4)
    np.testing.assert_allclose(plan.sum(0), 1 / q, rtol=1e-4)


@each_solver
def test_small_reg_approaches_the_exact_plan(solve):
    similarity = np.array([[0.9, 0.8, -0.5], [0.7, -0.2, 0.1], [-0.9, 0.0, 0.6]], np.float32)
    exact = ot.emd(ot.unif(3), ot.unif(3), 1.0 - similarity.astype(np.float64))
    np.testing.assert_allclose(solve(similarity, 0.01, 500), exact, atol=2e-3)


@each_scorer
@pytest.mark.parametrize("p, q", [(3, 3), (2, 4), (16, 5)])
@pytest.mark.slow
def test_opposite_vectors_do_not_overflow_at_the_smallest_reg_without_logarithms(scores, p, q):
    rng = np.random.default_rng(1)
    views = rng.choice([-1, 1], (4, p, 1)).astype(np.float32)
    prototypes = rng.choice([-1, 1], (4, q, 1)).astype(np.float32)
    reg = sinkhorn_numpy.LOG_DOMAIN_BELOW
    np.testing.assert_allclose(
        scores(views, prototypes, reg, 60), pot_scores(views, prototypes, reg, 60), atol=2e-5
    )


@pytest.mark.parametrize("name", ["numpy", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("p, q, reg", [(3, 3, 0.1), (9, 2, 0.1), (3, 3, 0.01)])
def test_a_text_scores_the_same_bits_alone_and_in_a_batch(name, p, q, reg):
    views, prototypes = vectors(2, 19, 3, p, q, 24)
    together = SCORERS[name](views, prototypes, reg, 5)
    for row in (0, 7, 18):
        assert np.array_equal(SCORERS[name](views[row : row + 1], prototypes, reg, 5)[0], together[row])


def test_numpy_gives_the_same_bits_across_its_chunks():
    views, prototypes = vectors(3, 30, 1000, 3, 3, 16)
    together = sinkhorn_numpy.transport_scores(views, prototypes, 0.1, 20)
    alone = [sinkhorn_numpy.transport_scores(view[None], prototypes, 0.1, 20)[0] for view in views]
    assert np.array_equal(together, alone)
    similarity = sinkhorn_numpy.cosines(views, prototypes)
    weighted = sinkhorn_numpy.solve(similarity, 0.1, 20) * similarity
    np.testing.assert_allclose(weighted.sum((2, 3)), with_torch(views, prototypes, 0.1, 20), atol=1e-5)


@each_scorer
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("p, reg", [(3, 0.1), (7, 0.1), (3, 0.01)])
def test_zero_scores_zero_and_nan_stays_in_its_row(scores, p, reg):
    views, prototypes = vectors(4, 4, 2, p, 3, 8)
    views[0], views[1, -1, 0], views[2, 0, 3] = 0, np.nan, np.inf
    got = scores(views, prototypes, reg, 3)
    assert (got[0] == 0).all() and np.isnan(got[1:3]).all()
    np.testing.assert_allclose(got[3:], pot_scores(views[3:], prototypes, reg, 3), atol=2e-5)


@each_scorer
def test_no_texts(scores):
    assert scores(*vectors(5, 0, 4, 3, 3, 8), 0.1, 20).shape == (0, 4)


def test_no_gradient_flows_through_the_plan():
    views, prototypes = (torch.tensor(each, requires_grad=True) for each in vectors(6, 1, 1, 3, 2, 8))
    got = torch.autograd.grad(
        sinkhorn_torch.transport_scores(views, prototypes, 0.1, 20), [views, prototypes]
    )
    similarity = torch.cosine_similarity(views[0, :, None], prototypes[0], dim=-1)
    plan = torch.tensor(pot_plan(similarity.detach().numpy(), 0.1, 20))
    torch.testing.assert_close(got, torch.autograd.grad((plan * similarity).sum(), [views, prototypes]))
