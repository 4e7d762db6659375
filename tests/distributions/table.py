"""A batch of three of every distribution, as an expression that either engine can evaluate."""

import numpy as np

from tests.parity import to_numpy

EXPRESSIONS = [
    *(
        f"{name}({kind})"
        for name in ("Bernoulli", "Geometric", "ContinuousBernoulli")
        for kind in ("unit()", "logits=real()")
    ),
    *(f"{name}({kind})" for name in ("Categorical", "OneHotCategorical") for kind in ("unit(4)", "logits=real(4)")),
    *(f"{name}(real(), positive())" for name in ("Normal", "Cauchy", "Laplace", "Gumbel", "LogNormal", "VonMises")),
    *(f"{name}(positive(), positive())" for name in ("Beta", "Gamma", "InverseGamma", "Pareto")),
    *(f"{name}(positive())" for name in ("Chi2", "Exponential", "HalfCauchy", "HalfNormal", "Poisson")),
    "Weibull(positive(), 1 + positive())",
    "Kumaraswamy(positive(), positive())",
    "Uniform(unit() / 2, 0.5 + unit() / 2)",
    "Uniform(real(), 4 + positive())",
    "Binomial(6, unit())",
    "NegativeBinomial(positive(), logits=real())",
    "Multinomial(5, unit(4))",
    "OneHotCategoricalStraightThrough(unit(4))",
    "Dirichlet(positive(4))",
    "StudentT(positive(), real(), positive())",
    "FisherSnedecor(2 * positive(), 2 * positive())",
    "GeneralizedPareto(real(), positive(), unit() - 0.4)",
    "LogisticNormal(real(2), positive(2))",
    "RelaxedBernoulli(tensor(0.7), unit())",
    "RelaxedOneHotCategorical(tensor(0.7), logits=real(4))",
    "MultivariateNormal(real(4), gram(real(4, 6)))",
    "MultivariateNormal(real(4), precision_matrix=gram(real(4, 6))[0])",
    "MultivariateNormal(real(4)[0], scale_tril=positive(4, 4).tril())",
    "LowRankMultivariateNormal(real(4), real(4, 2), positive(4))",
    "Wishart(4 + positive(), gram(real(3, 6)))",
    "LKJCholesky(4, positive())",
    "Independent(Normal(real(2), positive(2)), 1)",
    "MixtureSameFamily(Categorical(unit(4)), Normal(real(4), positive(4)))",
    "MixtureSameFamily(Categorical(unit(4)), Independent(Laplace(real(4, 2), 1), 1))",
    "TransformedDistribution(Normal(real(), 1), [TanhTransform(), AffineTransform(1, -2)])",
    "TransformedDistribution(Normal(real(4), 1), [ReshapeTransform((4,), (2, 2)), ExpTransform()])",
]


def evaluate(engine, expression, seed=0, dtype="float64"):
    """The expression's value, and the leaves that went into it."""
    rng, leaves = np.random.default_rng(seed), []

    def tensor(values):
        return engine.tensor(values, dtype=getattr(engine, dtype))

    def between(low, high):
        def leaf(*shape):
            leaves.append(tensor(rng.uniform(low, high, (3, *shape))).requires_grad_())
            return leaves[-1]

        return leaf

    names = {"real": between(-2, 2), "positive": between(0.4, 4), "unit": between(0.05, 0.95), "tensor": tensor}
    return eval(expression, {**vars(engine.distributions), **names, "gram": lambda x: x @ x.mT}), leaves


def attempt(action):
    """The result, or None where it is not implemented."""
    try:
        return action()
    except NotImplementedError:
        return None


def assert_close(got, want, tolerance=1e-7, what=""):
    assert (str(got.dtype), tuple(got.shape)) == (str(want.dtype), tuple(want.shape)), what
    np.testing.assert_allclose(to_numpy(got), to_numpy(want), rtol=tolerance, atol=tolerance, err_msg=what)
