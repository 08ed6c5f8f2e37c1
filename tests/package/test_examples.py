"""The examples of the tape and the bridge. The others are tested beside their features."""

import digits
import edge_weights
import flax_float16
import pytest
import sparse_solve


def test_the_hybrid_classifier_matches_pure_torch():
    hybrid, pure = digits.main(epochs=12)
    assert hybrid >= 0.95
    assert abs(hybrid - pure) <= 0.01


def test_the_adjoint_recovers_the_conductivity():
    assert sparse_solve.main() < 1e-3


def test_edge_weights_are_learned_through_a_sparse_solve():
    assert edge_weights.main() < 1e-2


@pytest.mark.usefixtures("optimized_xla")
def test_a_flax_model_trains_as_well_in_float16():
    (half, scaler), (full, _) = flax_float16.train("float16"), flax_float16.train("float32")
    assert half >= 0.95 and abs(half - full) <= 0.01
    assert scaler.value != 2**15


@pytest.mark.download  # it needs MuJoCo, and runs for over a minute
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torch_policy_learns_through_mjx():
    import mjx_policy

    misses = mjx_policy.main()
    assert misses[-1] < misses[0] / 3
