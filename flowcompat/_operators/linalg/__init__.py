"""Factorisations of matrices, and what is built on them."""

from flowcompat._operators.linalg import cholesky, functions, lowrank, lu, norms, qr, spectral, triangular
