"""The examples of the tape and the bridge. The others are tested beside their features."""

import digits
import sparse_solve


def test_the_hybrid_classifier_matches_pure_torch():
    hybrid, pure = digits.main()
    assert hybrid >= 0.95
    assert abs(hybrid - pure) <= 0.01


def test_the_adjoint_recovers_the_conductivity():
    assert sparse_solve.main() < 1e-3
