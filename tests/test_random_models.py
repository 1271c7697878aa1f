import pytest

from tests.random_models import judge


@pytest.mark.parametrize("seed", [15, 136, 183])
def test_a_random_model_agrees_with_a_thin_shell(seed):
    verdict, notes = judge(seed)
    assert verdict == "right", notes
    assert "R-hat" not in notes  # Seed 15 has a neck, which its first scouts slip through.
