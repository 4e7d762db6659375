import importlib
import inspect
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

import flowcompat as flow
from tests.distributions.table import EXPRESSIONS, assert_close, attempt, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:Singular sample")
every_distribution = pytest.mark.parametrize("expression", EXPRESSIONS)
# torch approximates these functions with polynomials, or holds a constant in float32.
TOLERANCES = {"VonMises": 1e-6, "Multinomial": 1e-6, "Wishart": 1e-6, "GeneralizedPareto": 2e-5}
FLOAT32_ONLY = ("GeneralizedPareto",)  # torch's fails on float64
OWN_STREAM = ("Binomial", "LKJCholesky", "Wishart")


def family(expression):
    return expression.partition("(")[0]


def gradients(engine, result, leaves):
    found = engine.autograd.grad(result.sum(), leaves, allow_unused=True, retain_graph=True)
    return [engine.zeros_like(leaf) if grad is None else grad for grad, leaf in zip(found, leaves)]


@every_distribution
@pytest.mark.parametrize("expanded", [False, True])
def test_statistics_and_densities(expression, expanded):
    dtype = "float32" if family(expression) in FLOAT32_ONLY else "float64"
    (ours, our_leaves), (theirs, their_leaves) = (evaluate(each, expression, dtype=dtype) for each in (flow, torch))
    if expanded:
        ours, theirs = ours.expand((2, 3)), theirs.expand((2, 3))
    for name in ("batch_shape", "event_shape", "has_rsample", "has_enumerate_support"):
        assert getattr(ours, name) == getattr(theirs, name), name
    torch.manual_seed(0)
    points = theirs.sample((5,)).detach().numpy()
    queries = [f"it.{name}" for name in ("mean", "mode", "variance", "stddev", *theirs.arg_constraints)]
    queries += ["it.entropy()", "it.enumerate_support()", "it.enumerate_support(False)"]
    queries += ["it.log_prob(x)", "it.cdf(x)", "it.icdf(it.cdf(x) * 0.9 + 0.01)", "it.support.check(x)"]
    tolerance = TOLERANCES.get(family(expression), 1e-7)
    if expanded and family(expression) == "Multinomial":
        queries.remove("it.entropy()")  # torch's fails once expanded
    for query in queries:
        want = attempt(lambda query=query: eval(query, {"it": theirs, "x": torch.tensor(points)}))
        if want is None or (query == "it.mode" and family(expression) == "Kumaraswamy"):  # torch's is not the peak
            continue
        got = eval(query, {"it": ours, "x": flow.tensor(points)})
        assert_close(got, want, tolerance, query)
        if query in ("it.log_prob(x)", "it.entropy()"):
            for pair in zip(gradients(flow, got, our_leaves), gradients(torch, want, their_leaves)):
                assert_close(*pair, 10 * tolerance, f"gradient of {query}")


@pytest.mark.parametrize("expression", [each for each in EXPRESSIONS if family(each) not in OWN_STREAM])
def test_seeded_samples_and_their_gradients(expression):
    def run(engine):
        distribution, leaves = evaluate(engine, expression, dtype="float32")
        engine.manual_seed(1)
        if not distribution.has_rsample:
            return [distribution.sample((2,))]
        sample = distribution.rsample((2,))
        return [sample, *gradients(engine, sample.sin(), leaves)]

    (got, *our_gradients), (want, *their_gradients) = run(flow), run(torch)
    assert_close(got, want, 1e-4)
    for pair in zip(our_gradients, their_gradients):
        assert_close(*pair, 5e-3)  # torch's gradients of gamma samples are fitted curves


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("Gamma(0.3, 2.0)", stats.gamma(0.3, scale=0.5)),
        ("Beta(2.0, 0.5)", stats.beta(2, 0.5)),
        ("Chi2(9.0)", stats.chi2(9)),
    ],
)
def test_large_samples_follow_their_law(expression, reference):
    flow.manual_seed(0)
    assert stats.kstest(evaluate(flow, expression)[0].sample((20_000,)).numpy(), reference.cdf).pvalue > 0.01


@pytest.mark.parametrize(("count", "chance"), [(7, 0.2), (1000, 0.9), (5, 1.0), (0, 0.5)])
def test_binomial_samples(count, chance):
    def draw():
        flow.manual_seed(0)
        return flow.distributions.Binomial(count, chance).sample((20_000,)).numpy()

    law = stats.binom(count, chance)
    assert abs(draw().mean() - law.mean()) <= 4 * law.std() / math.sqrt(20_000)
    assert draw().var() == pytest.approx(law.var(), rel=0.05)
    assert np.array_equal(draw(), draw())


def test_every_lkj_correlation_has_the_known_marginal():
    flow.manual_seed(0)
    factors = flow.distributions.LKJCholesky(4, 1.5).sample((5000,))
    for row, column in zip(*np.tril_indices(4, -1)):
        correlations = (factors @ factors.mT)[:, row, column].numpy()
        assert stats.kstest(correlations, stats.beta(2.5, 2.5, loc=-1, scale=2).cdf).pvalue > 0.001


def test_wishart_samples_have_its_moments():
    flow.manual_seed(0)
    wishart = evaluate(flow, "Wishart(4 + positive(), gram(real(3, 6)))")[0]
    samples = wishart.sample((4000,))
    assert ((samples.mean(0) - wishart.mean).abs() < 4 * wishart.stddev / math.sqrt(4000)).all()
    assert flow.allclose(samples.var(0), wishart.variance, rtol=0.15)


def test_kumaraswamy_mode_is_the_peak():
    distribution, grid = flow.distributions.Kumaraswamy(2.0, 3.0), flow.linspace(0.001, 0.999, 999)
    assert distribution.mode.item() == pytest.approx(grid[distribution.log_prob(grid).argmax()].item(), abs=1e-3)


def test_wishart_divergence_is_the_mean_log_ratio():  # torch's is not
    flow.manual_seed(0)
    p, q = (evaluate(flow, "Wishart(4 + positive(), gram(real(3, 6)))", seed)[0] for seed in (0, 1))
    samples = p.sample((4000,))
    ratios = p.log_prob(samples) - q.log_prob(samples)
    assert ((ratios.mean(0) - flow.distributions.kl_divergence(p, q)).abs() < 4 * ratios.std(0) / math.sqrt(4000)).all()


@pytest.mark.parametrize("expression", [each for each in EXPRESSIONS if family(each) != "Wishart"])
def test_divergences(expression):
    ours, theirs = evaluate(flow, expression)[0], evaluate(torch, expression)[0]
    for other in EXPRESSIONS:
        target = evaluate(torch, other, seed=1)[0]
        if target.event_shape != theirs.event_shape:
            continue
        want = attempt(lambda target=target: torch.distributions.kl_divergence(theirs, target))
        if want is not None:
            assert_close(flow.distributions.kl_divergence(ours, evaluate(flow, other, seed=1)[0]), want, 1e-6, other)


def test_a_users_exponential_family_gets_entropy_and_divergence():
    class Wait(flow.distributions.ExponentialFamily):
        arg_constraints, _mean_carrier_measure = {}, 0

        def __init__(self, rate):
            self.rate = rate
            super().__init__(rate.shape)

        _natural_params = property(lambda self: (-self.rate,))

        def _log_normalizer(self, x):
            return -(-x).log()

    rates, module = flow.tensor([[0.5, 2.0], [3.0, 1.0]]), flow.distributions
    assert flow.allclose(Wait(rates[0]).entropy(), module.Exponential(rates[0]).entropy())
    assert flow.allclose(module.kl_divergence(*map(Wait, rates)), module.kl_divergence(*map(module.Exponential, rates)))


def test_register_kl():
    class Mine(flow.distributions.Normal):
        pass

    assert flow.distributions.kl_divergence(Mine(0, 1), Mine(0, 1)) == 0
    flow.distributions.register_kl(Mine, Mine)(lambda p, q: "mine")
    assert flow.distributions.kl_divergence(Mine(0, 1), Mine(0, 1)) == "mine"


@pytest.mark.parametrize(
    "expression",
    [
        "Categorical(logits=tensor([0, -1e400, 1])).entropy()",
        "kl_divergence(Categorical(tensor([0, 0.5, 0.5])), Categorical(tensor([[0, 0.2, 0.8], [0.5, 0, 0.5]])))",
        "Bernoulli(tensor([0, 1.0])).log_prob(tensor([[0], [1.0]]))",
        "Geometric(tensor(1.0)).log_prob(tensor(0.0))",
        "ContinuousBernoulli(tensor([0.5, 0.5005])).log_prob(tensor(0.2))",
        "GeneralizedPareto(0, 1, 0).log_prob(tensor(2.0).float())",
        "Multinomial(2, logits=tensor([0, -1e400])).log_prob(tensor([2, 0]))",
    ],
)
def test_edges(expression):
    assert_close(evaluate(flow, expression)[0], evaluate(torch, expression)[0])


@pytest.mark.parametrize(
    "expression",
    [
        "Normal(0, -1)", "Normal('a', 1)", "Normal(0, 1).log_prob(0.5)", "Normal(real(), 1).log_prob(real(2))",
        "Uniform(2, 1)", "Bernoulli()", "Bernoulli(0.5).log_prob(tensor(0.5))", "Categorical(tensor([-1, 2]))",
        "Categorical(tensor([1, 2])).log_prob(tensor(2))", "Geometric(0.0)", "Dirichlet(tensor(1))",
        "MultivariateNormal(tensor([0, 0]), tensor([[1, 2], [2, 1]]))", "Independent(Normal(0, 1), 1)",
    ],
)  # fmt: skip
def test_bad_arguments(expression):
    for engine in (torch, flow):
        with pytest.raises(ValueError):
            evaluate(engine, expression)


def test_every_class_has_torchs_signature_and_module():
    for name in torch.distributions.__all__:
        ours, theirs = getattr(flow.distributions, name), getattr(torch.distributions, name)
        assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters), name
        if isinstance(theirs, type):
            assert getattr(importlib.import_module(theirs.__module__.replace("torch", "flowcompat")), name) is ours


@pytest.mark.parametrize("expression", ["Normal(0.5, 2)", "Categorical(tensor([1, 3]))", "Gumbel(0, 1)"])
def test_repr_and_pickle(expression):
    assert repr(pickle.loads(pickle.dumps(evaluate(flow, expression)[0]))) == repr(evaluate(torch, expression)[0])
