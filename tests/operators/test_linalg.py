import math

import pytest

import flowcompat
from tests.parity import Case, Named, T, check, matches_torch

SINGULAR = T(values=[[1.0, 2.0, 3.0], [2.0, 4.0, 6.0], [0.0, 1.0, 5.0]], dtype="float64")
IDENTITY = T(values=[[1.0, 0.0], [0.0, 1.0]], dtype="float64")


def case(op, *args, skip=(), **kwargs):
    """Results built from several ops need not lie column after column, as torch's do."""
    return Case(op, *args, skip={"strides", *skip}, **kwargs)


def definite(t, A):
    return A @ A.mH + t.eye(A.shape[-1], dtype=A.dtype)


def cholesky_family(t, A, B, upper):
    factor = t.linalg.cholesky(definite(t, A), upper=upper)
    return factor, t.cholesky_solve(B, factor, upper), t.cholesky_inverse(factor, upper)


def lu_family(t, A, B, left, adjoint):
    return t.linalg.lu_solve(*t.linalg.lu_factor(A), B, left=left, adjoint=adjoint)


def ldl_family(t, A, B):
    LD, pivots = t.linalg.ldl_factor(A + A.mH, hermitian=True)
    return LD, pivots, t.linalg.ldl_solve(LD, pivots, B, hermitian=True)


def square_root(t, A):
    return t.linalg.matrix_sqrth(definite(t, A))


# Vectors are unique only up to a phase, so these return what does not depend on it.
def svd_without_phases(t, A, full):
    U, S, Vh = t.linalg.svd(A, full)
    return U[..., : S.shape[-1]].abs(), S, U[..., : S.shape[-1]] @ Vh[..., : S.shape[-1], :]


def old_svd(t, A):
    U, S, V = A.svd()
    return U @ V.mH, S, *A.svd(compute_uv=False)


def eigh_without_phases(t, A, UPLO):
    values, V = t.linalg.eigh(A + A.mH, UPLO)
    return values, V.abs(), (V * values.exp().unsqueeze(-2)) @ V.mH


def eig_without_order(t, A):
    values, V = t.linalg.eig(A)
    return (V * values.exp().unsqueeze(-2)) @ t.linalg.inv(V), V.abs().sum(-1), t.linalg.eigvals(A).exp().sum(-1)


def values_of_eigh(t, A):
    return t.linalg.eigh(A).eigenvalues.sum()


def _for_dtype(dtype):
    def M(*shape):
        return T(*shape, dtype=dtype)

    flags = [(a, b) for a in (False, True) for b in (False, True)]
    shapes = [(3, 3), (2, 5, 3), (2, 4)]
    return [
        *[case(f"linalg.{name}", M(2, 3, 3)) for name in ("inv", "det", "slogdet", "matrix_exp", "eigvalsh")],
        *[
            case(f"linalg.{name}", M(*shape))
            for name in ("qr", "lu", "lu_factor", "pinv", "svdvals")
            for shape in shapes
        ],
        *[case(svd_without_phases, M(*shape), full) for shape, full in zip(shapes, (False, True, False))],
        *[
            case("linalg.solve_triangular", M(3, 3), M(2, 3, 3), upper=a, left=b, unitriangular=a != b)
            for a, b in flags
        ],
        *[case(lu_family, M(2, 1, 3, 3), M(2, 3, 3), *pair) for pair in flags],
        *[case("ormqr", M(4, 3), M(3), M(4, 4), *pair) for pair in flags],
        *[case(cholesky_family, M(2, 3, 3), M(3, 2), upper) for upper in (False, True)],
        case("linalg.solve_triangular", M(20, 2, 2), M(20, 2, 3), upper=True, why="many small systems"),
        case("linalg.solve", M(2, 3, 3), M(2, 3)),
        case("linalg.solve", M(3, 3), M(4, 2, 3), left=False),
        case("linalg.householder_product", M(2, 4, 3), M(2, 2)),
        case("linalg.polar", M(4, 3)),
        case("linalg.lstsq", M(2, 5, 3), M(2, 5, 2), driver="gelsd"),
        case("geqrf", M(2, 4, 3)),
        case("logdet", M(4, 3, 3)),
        case(ldl_family, M(2, 4, 4), M(4, 2)),
        case(square_root, M(2, 3, 3)),
        case(old_svd, M(4, 3)),
        case(eigh_without_phases, M(2, 3, 3), "U"),
        case(eig_without_order, M(2, 3, 3)),
    ]


D = {"dtype": "float64"}
CASES = [
    *_for_dtype("float64"),
    *_for_dtype("complex128"),
    *[
        case(f"linalg.{name}", T(2, 0, 0))
        for name in ("inv", "det", "qr", "svd", "eigh", "eig", "lu", "cholesky", "pinv")
    ],
    *[case("linalg.matrix_norm", T(3, 2, 4), ord, (2, 0), True) for ord in ("fro", "nuc", 1, -1, 2, -2, math.inf)],
    *[case("linalg.cond", T(2, 3, 3, **D), p) for p in (None, -2, "fro", 1)],
    *[case("matrix_power", T(2, 3, 3, **D), n) for n in (-2, 0, 1, 5)],
    case("linalg.norm", T(2, 3, 4)),
    case("linalg.norm", T(2, 3), 1),
    case("linalg.norm", T(2, 3), 3, 1, dtype=Named("float64")),
    case("linalg.qr", T(4, 2), "complete"),
    case("linalg.qr", T(4, 2), mode="r"),
    case("inverse", T(3, 3), tolerance=1e-4),
    case("det", SINGULAR, skip=["grad"], why="torch's is zero, where the cofactors are not"),
    case("cholesky_solve", T(3, 2, **D), T(3, 3, **D), skip=["second"], why="the triangle that is not read is noise"),
    case(svd_without_phases, T(2, 5, 6, dtype="complex128"), True),
    case("linalg.cond", SINGULAR, 1, skip=["grad"], why="it is infinite"),
    case("linalg.matrix_rank", SINGULAR),
    case("linalg.matrix_rank", T(2, 4, 3), atol=1.0),
    case("linalg.pinv", SINGULAR, skip=["second"], why="the rank changes nearby"),
    case("linalg.lstsq", T(2, 4, **D), T(2, **D), driver="gels"),
    case(lambda t, A: (t.linalg.inv_ex(A).info, t.linalg.cholesky_ex(A).info), SINGULAR, why="codes of failure"),
    case(values_of_eigh, IDENTITY, skip=["second"], why="repeated eigenvalues"),
    case("linalg.tensorinv", T(2, 3, 6, **D)),
    case("linalg.tensorsolve", T(2, 6, 3, **D), T(6, **D), dims=(0, 2)),
    case("triangular_solve", T(2, 3, 2, **D), T(3, 3, **D), transpose=True),
    case("linalg.diagonal", T(2, 3, 4), offset=1),
    case("linalg.inv", T(2, 3), raises=RuntimeError),
    case("linalg.inv", T(2, 2, dtype="int64"), raises=RuntimeError),
    case("linalg.det", T(2, 2, dtype="float16"), raises=RuntimeError),
    case("linalg.svd", T(3), raises=RuntimeError),
    case("linalg.solve", T(3, 3), T(2, 2), raises=RuntimeError),
    case("linalg.matrix_norm", T(2, 2), 3, raises=RuntimeError),
    case("linalg.lu_solve", T(2, 2), T(values=[1, 7], dtype="int32"), T(2, 1), raises=RuntimeError),
]

test_matches_torch = matches_torch(CASES)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda A: flowcompat.linalg.inv(A), r"Batch element 1\): The diagonal element 2 is zero"),
        (lambda A: flowcompat.linalg.solve(A, A), "singular"),
        (lambda A: flowcompat.linalg.cholesky(A), "leading minor of order 2"),
        (lambda A: flowcompat.linalg.cholesky(A * math.nan), "leading minor of order 1"),
        (lambda A: flowcompat.linalg.svd(A / 0), "non-finite"),
    ],
)
def test_numerical_failures(call, words):
    with pytest.raises(flowcompat.linalg.LinAlgError, match=words):
        call(flowcompat.tensor([[[2.0, 0], [0, 2]], [[1, 1], [1, 1]]]))


def test_gradient_of_a_singular_determinant():
    assert flowcompat.autograd.gradcheck(flowcompat.det, SINGULAR.build(flowcompat, "cpu", 0).requires_grad_())


@pytest.mark.parametrize("pivots", [[1, 3], [0, 1], [-1, 2], [1, -2]])
def test_ldl_solve_checks_pivots(pivots):
    with pytest.raises(RuntimeError, match="pivots"):
        flowcompat.linalg.ldl_solve(flowcompat.eye(2), flowcompat.tensor(pivots), flowcompat.ones(2, 1))


@pytest.mark.parametrize("shape", [(2, 9, 6), (5, 8)])
@pytest.mark.parametrize("name", ["svd_lowrank", "pca_lowrank"])
def test_low_rank_follows_torchs_draws(name, shape):
    def seeded(t, A):
        t.manual_seed(0)
        U, S, V = getattr(t, name)(A, q=3)
        return S, (U * S.unsqueeze(-2)) @ V.mT

    check(case(seeded, T(*shape, **D)))
