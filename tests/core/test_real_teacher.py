"""Repeat the distillation in docs/results.md#distillation. test_teacher.py has the short case, on tiny models."""

import pytest

from tests import parts


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_smollm2_135m_comes_closer_to_360m_on_held_out_problems(real_135m, real_360m, tmp_path, seed):
    lines = ["experiment=distill", f"seed={seed}", "checkpoint.final=false", "wandb.mode=disabled"]
    lines += [f"model.name={real_135m}", f"teacher.name={real_360m}"]
    after = parts.results(parts.run_arguments(lines, tmp_path))
    assert after["teacher_kl_interval"][1] < after["baseline"]["teacher_kl"]
    assert after["teacher_kl"] < after["baseline"]["teacher_kl_interval"][0]
