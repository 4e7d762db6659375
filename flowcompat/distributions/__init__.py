"""Probability distributions, with samples that gradients can flow through."""

from flowcompat._submodules import publish_submodules
from flowcompat.distributions import constraints, transforms
from flowcompat.distributions._combining import Independent, MixtureSameFamily, TransformedDistribution
from flowcompat.distributions._derived import (
    Gumbel,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    Kumaraswamy,
    LogisticNormal,
    LogNormal,
    Pareto,
    Weibull,
)
from flowcompat.distributions._discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    Geometric,
    Multinomial,
    NegativeBinomial,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    Poisson,
)
from flowcompat.distributions._gamma import Beta, Chi2, Dirichlet, FisherSnedecor, Gamma, StudentT
from flowcompat.distributions._location import (
    Cauchy,
    Exponential,
    GeneralizedPareto,
    Laplace,
    Normal,
    Uniform,
    VonMises,
)
from flowcompat.distributions._multivariate import LKJCholesky, LowRankMultivariateNormal, MultivariateNormal, Wishart
from flowcompat.distributions._relaxed import (
    ContinuousBernoulli,
    ExpRelaxedCategorical,
    LogitRelaxedBernoulli,
    RelaxedBernoulli,
    RelaxedOneHotCategorical,
)
from flowcompat.distributions.constraint_registry import biject_to, transform_to
from flowcompat.distributions.distribution import Distribution, ExponentialFamily
from flowcompat.distributions.kl import kl_divergence, register_kl
from flowcompat.distributions.transforms import *  # noqa: F403

_HOMES: dict[str, list[type]] = {
    "bernoulli": [Bernoulli],
    "beta": [Beta],
    "binomial": [Binomial],
    "categorical": [Categorical],
    "cauchy": [Cauchy],
    "chi2": [Chi2],
    "continuous_bernoulli": [ContinuousBernoulli],
    "dirichlet": [Dirichlet],
    "exp_family": [ExponentialFamily],
    "exponential": [Exponential],
    "fishersnedecor": [FisherSnedecor],
    "gamma": [Gamma],
    "generalized_pareto": [GeneralizedPareto],
    "geometric": [Geometric],
    "gumbel": [Gumbel],
    "half_cauchy": [HalfCauchy],
    "half_normal": [HalfNormal],
    "independent": [Independent],
    "inverse_gamma": [InverseGamma],
    "kumaraswamy": [Kumaraswamy],
    "laplace": [Laplace],
    "lkj_cholesky": [LKJCholesky],
    "log_normal": [LogNormal],
    "logistic_normal": [LogisticNormal],
    "lowrank_multivariate_normal": [LowRankMultivariateNormal],
    "mixture_same_family": [MixtureSameFamily],
    "multinomial": [Multinomial],
    "multivariate_normal": [MultivariateNormal],
    "negative_binomial": [NegativeBinomial],
    "normal": [Normal],
    "one_hot_categorical": [OneHotCategorical, OneHotCategoricalStraightThrough],
    "pareto": [Pareto],
    "poisson": [Poisson],
    "relaxed_bernoulli": [LogitRelaxedBernoulli, RelaxedBernoulli],
    "relaxed_categorical": [ExpRelaxedCategorical, RelaxedOneHotCategorical],
    "studentT": [StudentT],
    "transformed_distribution": [TransformedDistribution],
    "uniform": [Uniform],
    "von_mises": [VonMises],
    "weibull": [Weibull],
    "wishart": [Wishart],
}
publish_submodules(__name__, _HOMES)

__all__ = ["Distribution", "biject_to", "constraints", "kl_divergence", "register_kl", "transform_to"]
__all__ += [*transforms.__all__, *(cls.__name__ for classes in _HOMES.values() for cls in classes)]
